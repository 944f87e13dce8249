"""Learned priors P_pri(z): mixtures of diagonal Normals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Backend
from ppl_vae.errors import require_choice, require_count
from ppl_vae.nets.arithmetic import positive
from ppl_vae.nets.layers import MOST_WEIGHTS, Layer

# Adam moves a weight by about its rate each step; without a gain a prior lags the networks.
GAIN = 10.0


def _start(rng: np.random.Generator, shape: tuple[int, ...], mean: float, sd: float) -> np.ndarray:
    if math.prod(shape) > MOST_WEIGHTS:
        raise ValueError(f"A prior of shape {shape} has over 2^30 weights. Use fewer components.")
    return (mean + sd * rng.standard_normal(shape, dtype=np.float32)) / GAIN


def _mixture(ppl: Backend, logits: Array, loc: Array, scale: Array) -> Any:
    components = ppl.dist.Normal(loc, scale).to_event(1)
    return ppl.dist.MixtureSameFamily(ppl.dist.Categorical(logits=logits), components)


class MixturePrior(Layer):
    """sum_k softmax(logits)_k N(loc_k, scale_k^2)"""

    def __init__(self, rng: np.random.Generator, size: int, components: int) -> None:
        self.loc = _start(rng, (components, size), 0.0, 0.5)
        self.raw_scale = _start(rng, (components, size), 0.4, 0.0)
        self.logits = np.zeros(components, np.float32)

    def __call__(self) -> Any:
        scale = positive(self.ppl, GAIN * self.raw_scale)
        return _mixture(self.ppl, self.logits, GAIN * self.loc, scale)


class VampPrior(Layer):
    """mean_k P_enc(z | u_k), for learned pseudo-inputs u_k (Tomczak and Welling 2018)."""

    def __init__(
        self, rng: np.random.Generator, shape: tuple[int, ...], components: int, bounded: bool
    ) -> None:
        self.bounded = bounded
        self.inputs = _start(rng, (components, *shape), -2.0 if bounded else 0.0, 1.0)

    def __call__(self, encode: Callable[[Array], tuple[Array, Array]]) -> Any:
        inputs = GAIN * self.inputs
        loc, scale = encode(self.ppl.nn.activation("sigmoid", inputs) if self.bounded else inputs)
        return _mixture(self.ppl, self.ppl.xp.zeros_like(loc[:, 0]), loc, scale)


def make_prior(
    name: str,
    rng: np.random.Generator,
    size: int,
    components: int,
    shape: tuple[int, ...],
    bounded: bool,
) -> MixturePrior | VampPrior | None:
    """The prior that a family's `prior=` names; None for N(0, I). `bounded` data is in [0, 1]."""
    require_choice("prior", name, ["normal", "mixture", "vamp"])
    components = require_count("components", components)
    if name == "vamp":
        return VampPrior(rng, shape, components, bounded)
    return MixturePrior(rng, size, components) if name == "mixture" else None
