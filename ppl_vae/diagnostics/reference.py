"""Draws from the true posterior of each example, to hold the encoder against."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.diagnostics import chains as markov
from ppl_vae.diagnostics import convergence, listing, weights
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Block, Subject, Unavailable, joined
from ppl_vae.diagnostics.target import Target
from ppl_vae.errors import ProgramError, require_count
from ppl_vae.vae import VAE

CHAINS, FEWEST_DRAWS = 8, 40
MISSED_SHARE = 0.1


@dataclass(frozen=True, repr=False)
class Reference:
    """Arrays are (chains, draws, examples, ...), (chains, examples) or (examples,)."""

    method: str
    examples: np.ndarray
    """The rows of the data that it covers."""
    latents: dict[str, np.ndarray]
    """The draws of all chains, also of those that failed; `usable` leaves them out."""
    log_likelihood: np.ndarray
    stats: dict[str, np.ndarray]
    """lp and, for Markov chains, acceptance_rate, diverging and step_size."""
    from_prior: np.ndarray
    """(chains,): which started at the prior, and not at the encoder."""
    status: np.ndarray
    """Each chain is "ok", "stuck", or "stranded" in a mode of negligible mass."""
    r_hat: np.ndarray
    """The worst over an example's latents, among its chains that are ok."""
    ess: np.ndarray
    """The least, likewise."""
    converged: np.ndarray
    missed_mode: np.ndarray
    """Whether the posterior has real mass where the encoder has next to none."""

    def usable(self, index: int) -> dict[str, np.ndarray]:
        """The pooled draws of the sound chains for `examples[index]`, if they agree."""
        if not self.converged[index]:
            raise ValueError(
                f"The chains of example {self.examples[index]} did not converge (R-hat "
                f"{self.r_hat[index]:.2f}, ESS {self.ess[index]:.0f}), and are not its posterior. "
                "Take more draws; chains in separate modes will never agree."
            )
        sound = self.status[:, index] == "ok"
        return {name: np.concatenate(z[sound, :, index]) for name, z in self.latents.items()}

    def __repr__(self) -> str:
        return (
            f"Reference posterior by {self.method}: {self.converged.sum()} of {len(self.examples)} "
            f"examples converged, and {(self.status != 'ok').sum()} of {self.status.size} chains "
            "were set aside"
        )


def _describe(subject: Subject, target: Target, block: Block, position: np.ndarray) -> Any:
    """Latents, ln P_dec(y | z) and log weights of positions, as (chains, draws, examples, ...)."""
    flat = position.reshape(-1, *position.shape[2:])
    size = math.ceil(len(flat) / math.ceil(len(flat) / max(1, subject.room // flat.shape[1])))
    latents, scores = [], []
    for start in range(0, len(flat), size):
        chunk = target.place(flat[np.arange(start, start + size) % len(flat)])
        values, *others = target.ppl.to_numpy(target.describe(0, block.inputs, chunk))
        latents.append(values)
        scores.append(dict(zip(("likelihood", "joint", "weight"), others, strict=True)))
    return [
        {
            name: x[: len(flat), : block.length].reshape(*position.shape[:2], -1, *x.shape[2:])
            for name, x in joined(parts, 0).items()
        }
        for parts in (latents, scores)
    ]


def _sample(
    subject: Subject, block: Block, chains: int, warmup: int, draws: int, bar: Any
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    run = markov.Chains(subject, block, chains, bar)
    run.warm_up(warmup)
    position, lp, acceptance, diverging = (x.swapaxes(0, 1) for x in run.sample(draws))
    step_size = np.broadcast_to(np.exp(run.log_step)[:, None], lp.shape)
    stats = {"acceptance_rate": acceptance, "diverging": diverging, "step_size": step_size}
    return position, {name: x[..., : block.length] for name, x in stats.items()}


def require_room(space: Space, examples: int, chains: int, draws: int) -> None:
    if examples * chains * draws * space.size > weights.MOST_HELD_VALUES:
        raise Unavailable(
            f"{chains} chains of {draws} draws for {examples} examples with {space.size} latents "
            "each exceed 2^27 values; take fewer examples or draws"
        )


def sample_reference(
    subject: Subject, rows: np.ndarray, chains: int, warmup: int, draws: int, listed: bool
) -> Reference:
    space: Space = subject.kernels(Space)
    require_room(space, len(rows), chains, max(draws, warmup))
    subject = subject.take(rows)
    target: Target = subject.kernels(Target, space, "guide")
    size, parts = subject.block_size(chains), []
    stats: dict[str, np.ndarray] = {}
    if listed:
        exact, evidence = listing.posterior_draws(subject, chains * draws)
    with subject.bar("reference posterior", warmup + draws, size) as bar:
        for block in subject.blocks(size):
            if listed:
                position = exact[:, block.padded].reshape(chains, draws, size, -1)
            else:
                position, stats = _sample(subject, block, chains, warmup, draws, bar)
            described = _describe(subject, target, block, position)
            parts.append(({"": position[:, :, : block.length]}, stats, *described))
    positions, stats, latents, scores = (joined(list(x), 2) for x in zip(*parts, strict=True))
    position, stats = positions[""], {"lp": scores["joint"], **stats}
    from_prior = np.zeros(chains, bool) if listed else markov.starts_from_prior(chains)

    status, missed = np.full((chains, len(rows)), "ok", "U8"), np.zeros(len(rows), bool)
    r_hat, ess = np.empty((2, len(rows)))
    for i in range(len(rows)):
        z, lp, log_weights = position[:, :, i], stats["lp"][..., i], scores["weight"][..., i]
        if listed:
            missed[i] = np.mean(log_weights - evidence[i] > convergence.NEGLIGIBLE) > MISSED_SHARE
        else:
            faults = (stats[name][..., i] for name in ("acceptance_rate", "diverging"))
            status[:, i] = convergence.chain_status(z[..., space.continuous], lp, *faults)
            missed[i] = convergence.misses_a_mode(log_weights, status[:, i], from_prior)
        r_hat[i], ess[i] = convergence.mixing(z[status[:, i] == "ok"], lp[status[:, i] == "ok"])
    converged = listed | ((r_hat <= convergence.WORST_R_HAT) & (ess >= convergence.LEAST_ESS))
    return Reference(
        "exact draws" if listed else markov_name(space),
        rows,
        {slot.name: latents[slot.name] for slot in space.slots},
        scores["likelihood"],
        stats,
        from_prior,
        status,
        r_hat,
        ess,
        converged,
        missed,
    )


def markov_name(space: Space) -> str:
    kinds = {"HMC": space.continuous.any(), "Gibbs moves": not space.continuous.all()}
    return " and ".join(name for name, used in kinds.items() if used)


def reference_posterior(
    vae: VAE,
    data: Any,
    *,
    chains: int = CHAINS,
    warmup: int = 200,
    draws: int = 200,
    seed: int = 0,
    progress: bool = True,
) -> Reference:
    """Sample P_gen(z | y) for all examples and chains at once, by HMC and Gibbs moves.

    Half of the chains start from the encoder and half from the prior. Read `converged` before
    taking an example's draws for its posterior, or get them through `usable`.
    """
    chains = require_count("chains", chains, least=2)
    warmup = require_count("warmup", warmup, FEWEST_DRAWS)
    draws, seed = require_count("draws", draws, FEWEST_DRAWS), require_count("seed", seed, least=0)
    admitted = weights.admit_for_scoring(vae, data, "reference_posterior", "full", whole=True)
    subject = Subject.of(admitted, seed, progress)
    try:
        return sample_reference(subject, np.arange(len(subject)), chains, warmup, draws, False)
    except Unavailable as error:
        raise ProgramError(f"There can be no reference posterior, because {error}.") from error
