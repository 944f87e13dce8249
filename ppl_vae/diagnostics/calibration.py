"""Simulation-based calibration of the encoder (Talts et al. 2018).

For (y, z) from the model, an exact encoder makes the rank of any f(z, y) among its own draws
uniform. An encoder that returns the prior passes for every f(z), so ln P_dec(y | z) is ranked too
(Modrák et al. 2023). The band is that of Säilynoja, Bürkner and Vehtari (2022).
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use, so importing ppl_vae stays quick

from ppl_vae.diagnostics import survey
from ppl_vae.diagnostics.simulation import Simulation

DRAWS = 99
GRID = np.arange(1, 20) / 20
LEVEL = 0.01
"""The chance that an exact encoder leaves a band: half for the likelihood, half for all units."""
MOST_SIMULATIONS = 10_000


def coverage(count: int, lower: np.ndarray, upper: np.ndarray) -> float:
    """The chance that, of `count` uniform values, lower to upper lie below each point of `GRID`."""
    counts, chances, before = np.zeros(1, int), np.ones(1), 0.0
    for point, low, high in zip(GRID, lower, upper, strict=True):
        reached = np.arange(low, high + 1)
        steps = scipy.stats.binom.pmf(
            reached[:, None] - counts, count - counts, (point - before) / (1 - before)
        )
        counts, chances, before = reached, steps @ chances, point
    return float(chances.sum())


@functools.cache
def band(count: int, level: float) -> np.ndarray:
    """Limits (2, grid) on the empirical CDF that hold at all points with chance 1 - level."""

    def limits(pointwise: float) -> np.ndarray:
        lower = scipy.stats.binom.ppf(pointwise / 2, count, GRID)
        return np.stack([lower, scipy.stats.binom.isf(pointwise / 2, count, GRID)]).astype(int)

    safe, tight = level / len(GRID), level  # Bonferroni's level is safe
    for _ in range(10):
        middle = (safe * tight) ** 0.5
        safe, tight = (
            (middle, tight) if coverage(count, *limits(middle)) >= 1 - level else (safe, middle)
        )
    return limits(safe) / count


def fractional_ranks(draws: np.ndarray, truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Ranks along the first axis, with ties broken at random, spread evenly over (0, 1)."""
    below, equal = (draws < truth).sum(axis=0), (draws == truth).sum(axis=0)
    return (below + rng.random(truth.shape) * (equal + 1)) / (len(draws) + 1)


def ecdf(ranks: np.ndarray) -> np.ndarray:
    """(simulations, ...) to (..., grid)"""
    return np.stack([(ranks <= point).mean(axis=0) for point in GRID], axis=-1)


@dataclass(frozen=True)
class Calibration:
    """Ranks of the true values among the encoder's draws, scaled to (0, 1)."""

    latents: dict[str, np.ndarray]
    """(simulations, ...) for each site"""
    likelihood: np.ndarray
    """(simulations,), for ln P_dec(y | z)"""

    @functools.cached_property
    def units(self) -> np.ndarray:
        """The empirical CDF of each unit of each site, as (units, grid)."""
        return np.concatenate([ecdf(x).reshape(-1, len(GRID)) for x in self.latents.values()])

    @property
    def unit_band(self) -> np.ndarray:
        return band(len(self.likelihood), LEVEL / 2 / len(self.units))

    @property
    def likelihood_band(self) -> np.ndarray:
        return band(len(self.likelihood), LEVEL / 2)

    @property
    def unit_fails(self) -> np.ndarray:
        return _outside(self.units, self.unit_band)

    @property
    def likelihood_fails(self) -> bool:
        return bool(_outside(ecdf(self.likelihood), self.likelihood_band))

    @property
    def passes(self) -> bool:
        return not (self.likelihood_fails or self.unit_fails.any())


def _outside(curves: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return ((curves < limits[0] - 1e-9) | (curves > limits[1] + 1e-9)).any(axis=-1)


def calibrate(simulation: Simulation) -> Calibration:
    subject, likelihood = simulation.subject, []
    latents: dict[str, list[np.ndarray]] = {}
    for block, draws in survey.survey(subject, DRAWS, "calibrating"):
        truth = {name: simulation.latents[name][block.rows] for name in draws.latents}
        for name, z in truth.items():
            # Padding says nothing about the encoder. As a tie, it gets a uniform rank.
            drawn = np.where(draws.present(name), draws.latents[name], z)
            latents.setdefault(name, []).append(fractional_ranks(drawn, z, subject.rng))
        # Two compiled programs round differently, and would break the ties of equal draws.
        true_likelihood = survey.score_at(subject, block, truth)[0]
        tied = np.isclose(draws.likelihood, true_likelihood, rtol=2e-6, atol=2e-6)
        drawn = np.where(tied, true_likelihood, draws.likelihood)
        likelihood.append(fractional_ranks(drawn, true_likelihood, subject.rng))
    return Calibration(
        {n: np.concatenate(x) for n, x in latents.items()}, np.concatenate(likelihood)
    )
