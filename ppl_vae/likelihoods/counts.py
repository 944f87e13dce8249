"""Counts: Poisson, and negative binomial, plain or with extra zeros."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from array_api_compat import array_namespace

from ppl_vae.backends import Array, Backend
from ppl_vae.backends.density import Density
from ppl_vae.likelihoods.base import GAIN, Likelihood
from ppl_vae.likelihoods.stirling import HALF_LOG_TAU, deviance, stirling_error
from ppl_vae.nets.arithmetic import bounded, clipped

LARGEST_LOG = 80.0
LARGEST_DRAWN_RATE = 1e9  # jax draws 32-bit counts
LOG_DISPERSION_RANGE = (-20.0, 20.0)


class PoissonCounts(Density):
    def __init__(self, ppl: Backend, log_mean: Array) -> None:
        self.ppl, self.log_mean, self.batch_shape = ppl, log_mean, tuple(log_mean.shape)

    def support(self, constraints: Any) -> Any:
        return constraints.nonnegative_integer

    def log_prob(self, value: Array) -> Array:
        xp = self.ppl.xp
        k = xp.where(value == 0, 1.0, xp.astype(value, self.log_mean.dtype))
        shared = stirling_error(self.ppl, k) + xp.log(k) / 2 + HALF_LOG_TAU
        return xp.where(value == 0, self.at_zero(), self.above_zero(k) - shared)

    def at_zero(self) -> Array:
        return -self.ppl.xp.exp(self.log_mean)

    def above_zero(self, k: Array) -> Array:
        """ln P(k) + ln k! - k ln k + k"""
        return -deviance(self.ppl, k, self.log_mean - self.ppl.xp.log(k))

    def rate(self, shape: tuple[int, ...]) -> Array:
        return self.ppl.xp.broadcast_to(self.ppl.xp.exp(self.log_mean), shape)

    def draw(self, shape: tuple[int, ...]) -> Array:
        ppl, rate = self.ppl, clipped(self.ppl.xp, self.rate(shape), 0.0, LARGEST_DRAWN_RATE)
        return ppl.xp.astype(ppl.calculus.draw(ppl.dist.Poisson(rate)), rate.dtype)

    def mean(self) -> Array:
        return self.ppl.xp.exp(self.log_mean)


class NegativeBinomialCounts(PoissonCounts):
    def __init__(self, ppl: Backend, log_mean: Array, log_dispersion: Array) -> None:
        super().__init__(ppl, log_mean)
        self.log_r, self.r = log_dispersion, ppl.xp.exp(log_dispersion)
        self.excess = ppl.nn.activation("softplus", log_mean - log_dispersion)  # ln(1 + mean / r)

    def at_zero(self) -> Array:
        return -self.r * self.excess

    def above_zero(self, k: Array) -> Array:
        ppl, xp, r = self.ppl, self.ppl.xp, self.r
        mean = xp.exp(clipped(xp, self.log_mean, -LARGEST_LOG, LARGEST_LOG))
        growth = xp.log1p(k / r)
        change = (k - mean) / (r + mean)
        near = change > -0.5
        # ln((r + k) / (r + mean))
        log_ratio = xp.where(near, xp.log1p(xp.where(near, change, 0.0)), growth - self.excess)
        return (
            stirling_error(ppl, r + k)
            - stirling_error(ppl, r)
            - deviance(ppl, r, log_ratio)
            - deviance(ppl, k, log_ratio + (self.log_mean - xp.log(k)))
            - growth / 2
        )

    def rate(self, shape: tuple[int, ...]) -> Array:
        r = self.ppl.xp.broadcast_to(self.r, shape)
        return super().rate(shape) * self.ppl.calculus.draw(self.ppl.dist.Gamma(r, r))


class ZeroInflatedCounts(Density):
    def __init__(self, counts: PoissonCounts, logits: Array) -> None:
        self.ppl, self.counts, self.batch_shape = counts.ppl, counts, counts.batch_shape
        self.log_zero, self.log_kept = (
            -self.ppl.nn.activation("softplus", x) for x in (-logits, logits)
        )

    def support(self, constraints: Any) -> Any:
        return constraints.nonnegative_integer

    def log_prob(self, value: Array) -> Array:
        xp, counted = self.ppl.xp, self.log_kept + self.counts.log_prob(value)
        return xp.where(value == 0, xp.logaddexp(self.log_zero, counted), counted)

    def draw(self, shape: tuple[int, ...]) -> Array:
        xp, counts = self.ppl.xp, self.counts.draw(shape)
        return xp.where(self.ppl.uniform(counts) < xp.exp(self.log_zero), 0.0, counts)

    def mean(self) -> Array:
        return self.ppl.xp.exp(self.log_kept + self.counts.log_mean)


@dataclass
class Poisson(Likelihood, name="poisson"):
    """P(y) = m^y e^-m / y!, with mean m = s exp(output + b).

    b is learned, and starts from the data's mean: one for each feature, or one for an image.

    Args:
        size_factor: s is the data's last argument; otherwise it is 1.
    """

    size_factor: bool = False
    if TYPE_CHECKING:
        log_rate: Array = field(init=False)

    def sized(self, shape: tuple[int, ...]) -> Self:
        sized = super().sized(shape)
        sized.log_rate = sized.for_each_feature()
        return sized

    def start(self, y: np.ndarray, size: np.ndarray | None) -> dict[str, np.ndarray]:
        exposure = ~np.isnan(y) * (1 if size is None else size.reshape(-1, *[1] * len(self.shape)))
        axes = 0 if len(self.shape) == 1 else None
        rate = (np.nansum(y, axes) + 0.5) / (exposure.sum(axes) + exposure.mean() + 1e-30)
        return {"log_rate": np.atleast_1d(np.log(rate)).astype(np.float32)}

    def features(self, y: Array) -> Array:
        return array_namespace(y).log1p(y * 1.0)

    def log_mean(self, output: Array) -> Array:
        output = output + self.log_rate
        return output if self.log_size is None else output + self.log_size

    def elementwise(self, output: Array) -> Any:
        return self.ppl.distribution(PoissonCounts(self.ppl, self.log_mean(output)))


@dataclass
class NegativeBinomial(Poisson, name="negative_binomial"):
    """P(y) = Gamma(y + r) / (Gamma(r) y!) (r / (r + m))^r (m / (r + m))^y

    The mean m is as for `Poisson`, and the variance is m + m^2 / r. The dispersion r is learned:
    one for each feature, or one for an image.
    """

    if TYPE_CHECKING:
        raw_dispersion: Array = field(init=False)

    def sized(self, shape: tuple[int, ...]) -> Self:
        sized = super().sized(shape)
        sized.raw_dispersion = sized.for_each_feature()
        return sized

    def counts(self, output: Array) -> NegativeBinomialCounts:
        log_r = bounded(self.ppl.xp, GAIN * self.raw_dispersion, *LOG_DISPERSION_RANGE)
        return NegativeBinomialCounts(self.ppl, self.log_mean(output), log_r)

    def elementwise(self, output: Array) -> Any:
        return self.ppl.distribution(self.counts(output))


@dataclass
class ZeroInflatedNegativeBinomial(NegativeBinomial, name="zero_inflated_negative_binomial"):
    """P(y) = q [y = 0] + (1 - q) NegativeBinomial(y)

    The decoder gives two outputs for each value: the negative binomial's, and the logit of q.
    """

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2)

    def elementwise(self, output: Array) -> Any:
        counts = ZeroInflatedCounts(self.counts(output[..., 0]), output[..., 1])
        return self.ppl.distribution(counts)
