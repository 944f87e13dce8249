"""Values from 0 to 1, under the density of Loaiza-Ganem and Cunningham (2019)."""

from dataclasses import dataclass
from typing import Any

from ppl_vae.backends import Array, Backend
from ppl_vae.backends.density import Density
from ppl_vae.likelihoods.base import Likelihood

SERIES_BELOW = 0.25


class UnitExponential(Density):
    """An exponential of rate |logits|, cut off at 1, in the distance from the likelier end."""

    def __init__(self, ppl: Backend, logits: Array) -> None:
        xp = ppl.xp
        self.ppl, self.logits, self.batch_shape = ppl, logits, tuple(logits.shape)
        self.flat = xp.abs(logits) < SERIES_BELOW
        self.small = xp.where(self.flat, logits, 0.0)
        self.rate = xp.where(self.flat, 1.0, xp.abs(logits))

    def support(self, constraints: Any) -> Any:
        return constraints.unit_interval

    def mirrored(self, x: Array) -> Array:
        return self.ppl.xp.where(self.logits > 0, 1 - x, x)

    def log_prob(self, value: Array) -> Array:
        xp, small, rate = self.ppl.xp, self.small, self.rate
        series = small * (value - 0.5) - small**2 / 24 + small**4 / 2880
        exact = xp.log(rate / -xp.expm1(-rate)) - rate * self.mirrored(value)
        return xp.where(self.flat, series, exact)

    def draw(self, shape: tuple[int, ...]) -> Array:
        xp = self.ppl.xp
        rate = xp.broadcast_to(xp.abs(self.logits) + 1e-12, shape)
        distance = -xp.log1p(self.ppl.uniform(rate) * xp.expm1(-rate)) / rate
        return self.mirrored(xp.where(distance > 1, 1.0, distance))

    def mean(self) -> Array:
        xp, small, rate = self.ppl.xp, self.small, self.rate
        exact = self.mirrored(1 / rate + xp.exp(-rate) / xp.expm1(-rate))
        return xp.where(self.flat, 0.5 + small / 12 - small**3 / 720, exact)


@dataclass
class ContinuousBernoulli(Likelihood, name="continuous_bernoulli"):
    """p(y) = output e^(output y) / (e^output - 1), for y from 0 to 1"""

    def elementwise(self, output: Array) -> Any:
        return self.ppl.distribution(UnitExponential(self.ppl, output))
