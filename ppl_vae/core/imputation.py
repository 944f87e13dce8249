"""Missing values given the observed ones, by importance sampling (Mattei and Frellsen 2019).

Half of the latents come from the prior (Hesterberg 1995), since the encoder may never have seen a
row's pattern of holes. Each weight is then at most twice the likelihood.
"""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.backends.site import Site, counted_values, move_axis, pad_right
from ppl_vae.core import sampling
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.enumeration import logsumexp
from ppl_vae.core.feeds import feeds_of, rows_first
from ppl_vae.core.programs import Programs, Run
from ppl_vae.core.runtime import derive_seed
from ppl_vae.core.table import row_sum
from ppl_vae.data import Columns, take
from ppl_vae.errors import ProgramError
from ppl_vae.nets.arithmetic import gumbel

FEWEST_EFFECTIVE_DRAWS = 2
ROWS_A_BLOCK = 8


def _is_categorical(site: Site) -> bool:
    return type(site.base).__name__.startswith("Categorical")


def _observed(programs: Programs, sites: dict[str, Site]) -> Iterable[Site]:
    local = (site for site in sites.values() if site.plate(programs.plate))
    return (site for site in local if site.kind == "observed" and not site.training_only)


def _guess(programs: Programs, site: Site, mean: bool) -> Array:
    """A draw, or a mean; for classes, their probabilities along a last axis."""
    ppl, axis = programs.ppl, site.row_axis(programs.plate)
    if not mean:
        value = ppl.calculus.draw(site.distribution)
    elif _is_categorical(site):
        chances = ppl.xp.exp(ppl.nn.log_softmax(getattr(site.base, "density", site.base).logits))
        value, axis = ppl.xp.broadcast_to(chances, (*site.shape, chances.shape[-1])), axis - 1
    else:
        try:
            value = ppl.point_estimate(site.distribution)
        except NotImplementedError as error:
            raise ProgramError(f"Site {site.name!r} has no known mean. Pass mean=False.") from error
    return move_axis(ppl.xp, value * 1.0, axis, 0)


def _log_weight(programs: Programs, run: Run, from_prior_too: bool) -> Array:
    xp, plate = programs.ppl.xp, programs.plate

    latents = run.model.of_kind("latent")
    unguided = (site for name, site in latents.items() if name not in run.guide.sites)
    proposal = row_sum(xp, [*run.guide.of_kind("latent").values(), *unguided], plate)
    if from_prior_too:
        proposal = xp.logaddexp(proposal, row_sum(xp, latents.values(), plate)) - math.log(2)
    return row_sum(xp, run.model.scored.values(), plate) - proposal


def _block(
    programs: Programs, particles: int, mean: bool, from_prior_too: bool, batch: Batch, _: Arrays
) -> Arrays:
    """Each site's estimate from some particles, and the log sums of their weights and squares."""
    ppl, xp = programs.ppl, programs.ppl.xp

    def one(_: object) -> list[Any]:
        runs = [programs.run(batch)]
        if from_prior_too:
            drawn = programs.trace(programs.model, batch, score=False).values("latent")
            runs.append(programs.run(batch, drawn))
        return [
            (
                _log_weight(programs, run, from_prior_too),
                {s.name: _guess(programs, s, mean) for s in _observed(programs, run.model.sites)},
            )
            for run in runs
        ]

    halves = ppl.vectorize(one, {}, particles, "different")
    log_weight = xp.concat([half[0] for half in halves])
    log_sum = logsumexp(ppl, log_weight, 0)
    if mean:
        weights = xp.exp(log_weight - log_sum)
    else:
        chosen = xp.argmax(log_weight + gumbel(ppl, log_weight), axis=0)
        weights = programs.constant(np.arange(len(log_weight))[:, None], chosen.dtype) == chosen
    found = {"log sum": log_sum[0], "log squares": logsumexp(ppl, 2 * log_weight, 0)[0]}
    for name in halves[0][1]:
        guesses = xp.concat([half[1][name] for half in halves])
        found[name] = xp.sum(pad_right(weights, guesses.ndim - 2) * guesses, axis=0)
    return found


def observed_masks(programs: Programs, batch: Batch, _: Arrays) -> Arrays:
    xp, masks = programs.ppl.xp, {}
    for site in _observed(programs, programs.trace(programs.model, batch, score=False).sites):
        seen = counted_values(xp, site)
        masks[site.name] = rows_first(xp, replace(site, value=seen), programs.plate)
    return masks


def _estimates(data: Admitted, draws: int, mean: bool, seed: int) -> dict[str, np.ndarray]:
    layout, rng = data.layout, np.random.default_rng(seed)
    guide = layout.run.guide.of_kind("latent").values()
    both = bool(guide) and not any(s.point_mass or s.auxiliary for s in guide)
    both = both and not data.unreplayable()
    runs = math.ceil(draws / (1 + both))
    room = sampling.chunk_room(data) // (layout.values_per_example * ROWS_A_BLOCK)
    rounds = math.ceil(runs / max(1, room))
    settings = (math.ceil(runs / rounds), mean, both)
    merged: dict[str, np.ndarray] = {}
    log_sum = log_squares = np.full(len(data), -np.inf)
    for done in range(rounds):
        block = sampling.over_rows(data, _block, settings, {}, derive_seed(seed, done), settings[0])
        own = block.pop("log sum")
        log_sum = np.logaddexp(log_sum, own)
        log_squares = np.logaddexp(log_squares, block.pop("log squares"))
        share = np.exp(own - log_sum)
        share = share if mean else 1.0 * (rng.random(len(data)) < share)
        for name, x in block.items():
            part = pad_right(share, x.ndim - 1)
            merged[name] = (1 - part) * merged.get(name, 0) + part * x
    if not np.isfinite(log_sum).all():
        raise FloatingPointError(
            "A row with holes has importance weights that are not finite. Look for an overflow or "
            "a zero scale; pv.log_densities shows the site."
        )
    thin = np.mean(2 * log_sum - log_squares < math.log(FEWEST_EFFECTIVE_DRAWS))
    if thin > 0.5 and draws > FEWEST_EFFECTIVE_DRAWS:
        warnings.warn(
            f"In {thin:.0%} of the rows one draw outweighs the rest, so the result is nearer to a "
            "single draw of z than to the posterior. Raise draws=, or train by pv.IWAE.",
            stacklevel=4,
        )
    classes = [name for name, site in layout.observed.items() if mean and _is_categorical(site)]
    return merged | {name: merged[name].argmax(-1) for name in classes}


def impute(data: Admitted, draws: int, mean: bool, seed: int) -> Columns:
    """The arguments that the model observes, with their holes filled."""
    data.layout.require_per_example("impute")
    sampling.refuse_leaks(data, "impute")
    feeds, observed = feeds_of(data).whole, data.layout.observed
    if not observed or feeds_of(data).placed != set(observed):
        raise ProgramError(
            "impute needs a model that observes its arguments as they are, reshaped or sliced."
        )
    data = replace(data, columns=take(data.columns, slice(None)))
    if data.intake.missing:
        holes = {index: np.isnan(data.columns[index]) for index in feeds}
    elif any(site.mask is not None for site in observed.values()):
        masks = sampling.over_rows(data, observed_masks, (), {}, seed)
        holes = {index: ~feed.assemble(np, masks) for index, feed in feeds.items()}
    else:
        raise ProgramError(
            "This VAE takes no missing values. Construct the family with missing=True, or mask "
            "the observed site of your own model."
        )
    filled = {i: data.columns[i].astype(np.result_type(data.columns[i], np.float32)) for i in feeds}
    rows = np.flatnonzero(sum(x.reshape(len(x), -1).any(axis=1) for x in holes.values()))
    if len(rows):
        # Binarized once, so that all rounds weigh their draws by the same observations.
        intake = replace(data.intake, binarize=None)
        fixed = replace(data, columns=data.batch(rows, seed), intake=intake)
        estimates = _estimates(fixed, draws, mean, seed)
        for index, feed in feeds.items():
            filled[index][holes[index]] = feed.assemble(np, estimates)[holes[index][rows]]
    return tuple(filled.values())
