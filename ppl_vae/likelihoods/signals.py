"""Data as a diffusion's signal x, and P_dec(y | an estimate of x that is off by about `spread`)."""

import math
from typing import Any, Protocol

from ppl_vae.backends import Array, Backend
from ppl_vae.likelihoods.logistic import MIDDLE, DiscretizedLogistic


class Signal(Protocol):
    bounded: bool
    """Whether x lies in [-1, 1]."""
    cleanest: float
    """The log-SNR above which a level tells next to nothing new."""

    def of(self, y: Array) -> Array: ...

    def decoder(self, ppl: Backend, estimate: Array, spread: float) -> Any: ...


class Reals:
    bounded, cleanest = False, 10.0

    def of(self, y: Array) -> Array:
        return y

    def decoder(self, ppl: Backend, estimate: Array, spread: float) -> Any:
        return ppl.dist.Normal(estimate, ppl.xp.full_like(estimate, spread))


class Bits:
    """The decoder is Bayes' rule for x = -1 or 1 under Normal noise."""

    bounded, cleanest = True, 3.0

    def of(self, y: Array) -> Array:
        return 2.0 * y - 1

    def decoder(self, ppl: Backend, estimate: Array, spread: float) -> Any:
        return ppl.dist.Bernoulli(logits=2 * estimate / spread**2)


class Bytes:
    """The cleanest noise is a third of a grey level.

    For noise of s levels, the decoder's logistic has Bayes' slope 1 / s^2 between two neighbors
    where s is small, and variance s^2 where it is large.
    """

    bounded, cleanest = True, 11.8

    def of(self, y: Array) -> Array:
        return y / MIDDLE - 1

    def decoder(self, ppl: Backend, estimate: Array, spread: float) -> Any:
        levels, loc = spread * MIDDLE, (MIDDLE * (estimate + 1))[..., None]
        log_scale = -math.log(math.hypot(1 / levels**2, math.pi / math.sqrt(3) / levels))
        zeros = ppl.xp.zeros_like(loc)
        return ppl.distribution(DiscretizedLogistic(ppl, zeros, loc, zeros + log_scale))


SIGNALS: dict[str, Signal] = {"bernoulli": Bits(), "logistic_mixture": Bytes(), "normal": Reals()}
