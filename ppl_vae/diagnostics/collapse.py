"""Posterior collapse: how much each latent says about the data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from ppl_vae.backends import Array, Arrays
from ppl_vae.core.admitted import Admitted
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Inputs, Kernels, Subject, Unavailable
from ppl_vae.diagnostics.survey import Draws, Surveyor
from ppl_vae.diagnostics.target import Target

SILENT = 0.01
"""A unit is inactive if the data explains less than this share of its variance."""
NO_KL, LITTLE_KL = 0.005, 0.05
MOST_MIXED, MIXED_DRAWS = 256, 8
MOST_TESTED, PERMUTATIONS = 500, 499


@dataclass(frozen=True)
class Level:
    """One latent site. Its arrays have one value for each unit."""

    kl: float
    """KL(P_enc, P_pri) of the site, given earlier sites, as a mean over examples."""
    unit_kl: np.ndarray
    by_moments: bool
    """Whether the site has no density by unit, so that `unit_kl` compares matched Normals."""
    activity: np.ndarray
    """Var_y E[z | y] / Var z: Burda et al.'s (2016) measure, freed from the latent's scale."""
    aggregate_mean: np.ndarray
    aggregate_sd: np.ndarray
    prior_mean: np.ndarray
    prior_sd: np.ndarray
    examples: np.ndarray
    """How many examples the arrays are measured on: those in which the unit is not padding."""

    @property
    def active(self) -> np.ndarray:
        return self.activity > SILENT

    @property
    def collapsed(self) -> np.ndarray:
        """Inactive and near the prior; or at the prior, and active only through earlier sites."""
        near = self.unit_kl < np.where(self.active, NO_KL, LITTLE_KL)
        return (self.examples > 1) & (~self.active if self.by_moments else near)


@dataclass(frozen=True)
class Collapse:
    levels: dict[str, Level]
    mutual_information: float
    """I(y; z) under the encoder (Hoffman and Johnson 2016); NaN if it cannot score other draws."""
    information_limit: float
    """ln(examples mixed), which the estimate cannot exceed."""
    aggregate_kl: float
    """KL(mean_y P_enc(z | y), P_pri(z)), overstated by what the limit cuts off the information."""
    aggregate_p: float
    """The p-value of an energy test that the aggregate posterior is the prior."""

    def count(self, flag: str) -> int:
        return sum(int(getattr(level, flag).sum()) for level in self.levels.values())

    @property
    def units(self) -> int:
        return sum(level.unit_kl.size for level in self.levels.values())


def _level(draws: Draws, name: str, classes: Any) -> Level:
    z, prior, present = draws.latents[name], draws.prior[name], draws.present(name)
    if classes and classes.one_hot:
        z, prior, present = z.argmax(axis=-1), prior.argmax(axis=-1), present[..., 0]
    z, prior, divergence = (x.astype(np.float64) for x in (z, prior, draws.divergence[name]))
    examples = present.sum(axis=0)

    def mean(x: np.ndarray) -> np.ndarray:
        """Over the examples that have each unit."""
        return np.where(present, x, 0).sum(axis=0) / np.maximum(examples, 1)

    def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        center = mean(x.mean(axis=0))
        return center, np.sqrt(mean(((x - center) ** 2).mean(axis=0)))

    # Classes have no order, so their variance is that of their indicators.
    between = within = np.zeros(z.shape[2:])
    for feature in ((z == k) for k in np.unique(z)) if classes else [z]:
        noise, means = mean(feature.var(axis=0, ddof=1)), feature.mean(axis=0)
        spread = mean((means - mean(means)) ** 2) * examples / np.maximum(examples - 1, 1)
        between, within = between + spread - noise / len(z), within + noise
    between, (prior_mean, prior_sd) = np.maximum(between, 0), moments(prior)
    by_moments, kl = divergence.shape != z.shape, float(divergence.mean(axis=(0, 1)).sum())
    with np.errstate(divide="ignore", invalid="ignore"):
        activity = np.nan_to_num(between / (between + within))
        if by_moments:
            standard = (z - prior_mean) / prior_sd
            squares = (standard**2).mean(axis=0)
            unit_kl = mean(squares - 1 - np.log(standard.var(axis=0, ddof=1))) / 2
        else:
            unit_kl = mean(divergence.mean(axis=0))
    return Level(kl, unit_kl, by_moments, activity, *moments(z), prior_mean, prior_sd, examples)


def energy_test(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> float:
    """Székely and Rizzo's (2004) permutation test, for two samples of equal size."""
    pooled = np.concatenate([first, second])
    standard = pooled / np.maximum(pooled.std(axis=0), 1e-12)
    distances = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(standard))
    signs = np.tile(np.repeat([1.0, -1.0], len(first)), (PERMUTATIONS + 1, 1))
    signs[1:] = rng.permuted(signs[1:], axis=1)
    energies = -((signs @ distances) * signs).sum(axis=1)
    return float(np.mean(energies >= energies[0] - 1e-9 * abs(energies[0])))


class Mixer(Kernels):
    def __init__(self, data: Admitted, target: Target) -> None:
        super().__init__(data)
        self.target, self.cross = target, self.compile(self.stage(self._cross))

    def _cross(self, inputs: Inputs) -> tuple[Array, Array]:
        """ln P_enc(z_i | y_j) for one draw z_i of each example, and ln P_pri(z_i)."""
        own = self.target.encoded(inputs)

        def everywhere(position: Array) -> Array:
            return self.target.log_source(
                inputs, self.xp.broadcast_to(position, own.shape), "guide"
            )

        crossed = self.ppl.vectorize(everywhere, own, len(own), "different")
        return crossed, self.target.log_source(inputs, own, "prior")


def _information(subject: Subject) -> tuple[float, float, float]:
    count = min(len(subject), MOST_MIXED, math.isqrt(32 * subject.room))
    try:
        mixer: Mixer = subject.kernels(
            Mixer, subject.kernels(Target, subject.kernels(Space), "guide")
        )
    except Unavailable:
        return math.nan, math.log(count), math.nan
    block = next(subject.take(subject.rng.permutation(len(subject))[:count]).blocks(count))
    terms = []
    for _ in range(MIXED_DRAWS):
        crossed, prior = mixer.ppl.to_numpy(mixer.cross(subject.seed(), block.inputs))
        mixed = scipy.special.logsumexp(crossed.astype(np.float64), axis=1) - math.log(count)
        terms.append([np.mean(np.diag(crossed) - mixed), np.mean(mixed - prior)])
    information, aggregate = np.mean(terms, axis=0)
    return float(information), math.log(count), float(aggregate)


def measure_collapse(subject: Subject, draws: Draws) -> Collapse:
    if len(subject) < 2:
        raise Unavailable("it compares examples, and there is only one")
    for site in subject.data.layout.run.guide.of_kind("latent").values():
        if site.auxiliary:
            raise Unavailable(f"the guide's site {site.name!r} has no twin in the model")
    surveyor: Surveyor = subject.kernels(Surveyor)
    sites = surveyor.layout.run.model.sites
    levels = {
        name: _level(draws, name, surveyor.calculus.classes(sites[name].base))
        for name in draws.latents
        if name in draws.divergence
    }
    rows = subject.rng.permutation(len(subject))[:MOST_TESTED]

    def sample(part: Arrays) -> np.ndarray:
        units = (np.where(draws.present(name), z[0], 0)[rows] for name, z in part.items())
        return np.concatenate([z.reshape(len(rows), -1) for z in units], axis=1)

    encoded, prior = sample(draws.latents), sample(draws.prior)
    return Collapse(levels, *_information(subject), energy_test(encoded, prior, subject.rng))
