"""The ELBO and the importance-sampled log evidence of each example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl_vae.backends import Arrays, Batch
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.imputation import observed_masks
from ppl_vae.core.programs import Programs
from ppl_vae.core.sampling import over_rows
from ppl_vae.core.table import total
from ppl_vae.diagnostics import weights
from ppl_vae.errors import require_count
from ppl_vae.vae import VAE

DRAWS, DRAWS_OF_A_BOUND = 1000, 20


def mean_and_error(values: np.ndarray) -> str:
    """The mean over examples, with its standard error."""
    if len(values) < 2 or not np.isfinite(values).all():
        return f"{values.mean():9.2f}"
    return f"{values.mean():9.2f} ± {values.std(ddof=1) / math.sqrt(len(values)):.2f}"


@dataclass(frozen=True, repr=False)
class Score:
    """One value for each example, in nats; higher is better."""

    elbo: np.ndarray
    """mean(log w), for w = P_gen(y, z) / P_enc(z | y); exact in the enumerated sites"""
    log_evidence: np.ndarray
    """log mean(w), whose expectation is at most log p(y) and rises to it with the draws"""
    elbo_error: np.ndarray
    """The Monte Carlo standard error of `elbo`; NaN for one draw."""
    ess: np.ndarray
    """(sum w)^2 / sum w^2, the effective number of draws"""
    dimensions: int | np.ndarray
    """The observed values of an example; one count for each, where some are masked."""
    draws: int
    method: str
    """Where `log_evidence` comes from."""
    notes: tuple[str, ...] = ()
    kl: dict[str, np.ndarray] = field(default_factory=dict)
    """mean(ln P_enc - ln P_gen) of each latent site"""

    @property
    def bits_per_dim(self) -> np.ndarray:
        """-log_evidence / (dimensions ln 2); lower is better."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return -self.log_evidence / (self.dimensions * math.log(2))

    def __repr__(self) -> str:
        bits = -self.log_evidence.mean() / (np.mean(self.dimensions) * math.log(2))
        error = math.sqrt(np.sum(self.elbo_error**2)) / len(self.elbo)
        remark = f", Monte Carlo error {error:.2f}" if error >= 0.005 else ""
        lines = [
            f"{len(self.elbo)} examples, mean ± standard error",
            f"  ELBO         {mean_and_error(self.elbo)} nats{remark}",
            f"  log evidence {mean_and_error(self.log_evidence)} nats, {self.method}",
            f"  bits per dim {bits:11.4f}",
        ]
        return "\n".join([*lines, *self.notes])


class Moments:
    """Running sums over draws for each example, so that no draw needs to be kept."""

    def __init__(self, examples: int, sites: Sequence[str] = ()) -> None:
        self.sites = sites
        self.kl_sums = np.zeros((len(self.sites), examples))
        self.count, self.mean, self.squares = (np.zeros(examples) for _ in range(3))
        self.log_sum, self.log_sum_squares = (np.full(examples, -np.inf) for _ in range(2))

    def add(self, rows: slice, block: np.ndarray) -> None:
        terms, log_weights = block[:2]
        self.kl_sums[:, rows] += block[2:].sum(axis=1)
        before, added = self.count[rows].copy(), len(terms)
        self.count[rows] += added
        share = added / self.count[rows]
        with np.errstate(invalid="ignore", divide="ignore"):  # a weight of zero is legal
            mean = terms.mean(axis=0)
            # Chan, Golub and LeVeque's merge of two sums of squares.
            self.squares[rows] += added * terms.var(axis=0)
            self.squares[rows] += (mean - self.mean[rows]) ** 2 * before * share
            self.mean[rows] = (1 - share) * self.mean[rows] + share * mean
            top = np.nan_to_num(log_weights.max(axis=0), neginf=0.0)
            scaled = np.exp(log_weights - top)
            for sums, power in ((self.log_sum, 1), (self.log_sum_squares, 2)):
                logged = power * top + np.log((scaled**power).sum(axis=0))
                sums[rows] = np.logaddexp(sums[rows], logged)

    def score(self, vae: VAE, data: Admitted) -> Score:
        draws, bound = int(self.count[0]), vae.bound()
        log_evidence = self.log_sum - math.log(draws)
        method = f"a lower estimate by importance sampling with {draws} draws"
        if data.role == "bound" and bound:
            quality = "exact" if vae.exact_encoder else "a lower bound"
            log_evidence, method = self.mean, f"{quality}: {bound.label}"
        elif vae.exact_encoder or not data.layout.latents(local=True):
            method = "exact, as the encoder is"
        elif weights.all_summed(data.layout):
            method = "exact, as every latent is enumerated"
        elif weights.deterministic_latents(data.layout):
            method = "only a lower bound, as the encoder is deterministic"
        with np.errstate(invalid="ignore", divide="ignore"):
            error = np.sqrt(self.squares / (draws - 1) / draws)
            ess = np.exp(2 * self.log_sum - self.log_sum_squares)
        if weights.nothing_drawn(vae, data):
            error = np.zeros(len(error))
        kl = dict(zip(self.sites, self.kl_sums / draws, strict=True))
        notes = (_UNTRAINED,) if data.runtime.store.untouched and type(vae) is VAE else ()
        return Score(
            self.mean, log_evidence, error, ess, dimensions(data), draws, method, notes, kl
        )


def _unmasked(programs: Programs, batch: Batch, latents: Arrays) -> Arrays:
    xp, masks = programs.ppl.xp, observed_masks(programs, batch, latents).values()
    return {"count": total(xp.sum(xp.reshape(x, (len(x), -1)), axis=1) for x in masks)}


def dimensions(data: Admitted) -> int | np.ndarray:
    sites = data.layout.observed.values()
    if any(site.mask is not None for site in sites):
        return over_rows(data, _unmasked, (), {}, 0)["count"].astype(int)
    return sum(math.prod(s.shape) for s in sites) // data.layout.rows or data.columns[0][0].size


_UNTRAINED = "The weights are at their initial values. For trained ones, pass params= to pv.VAE."


def evaluate(
    vae: VAE, data: Any, *, draws: int | None = None, seed: int = 0, progress: bool = True
) -> Score:
    """Score each example from `draws` draws of the encoder, in evaluation mode.

    By default there are 1,000, or 20 for a family's own bound, which more draws do not raise.

    Working memory grows with neither the data nor the draws. Training weights, such as `scale`
    handlers and subsampling, and training-only sites are left out. Where nothing is random, one
    draw is taken.
    """
    draws = None if draws is None else require_count("draws", draws)
    seed = require_count("seed", seed, least=0)
    admitted = weights.admit_for_scoring(vae, data, "evaluate", "bound")
    weights.require_density(admitted.layout, "evaluate")
    return score_admitted(vae, admitted, draws, seed, progress)


def score_admitted(vae: VAE, data: Admitted, draws: int | None, seed: int, progress: bool) -> Score:
    draws = draws or (DRAWS_OF_A_BOUND if data.role == "bound" else DRAWS)
    moments = Moments(len(data), weights.kl_sites(data.layout))
    draws = 1 if weights.nothing_drawn(vae, data) else draws
    for rows, block in weights.blocks(data, draws, seed, progress):
        moments.add(rows, block)
    return moments.score(vae, data)
