"""Multi-head self-attention (Vaswani et al. 2017)."""

import math
from collections.abc import Callable

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.nets.layers import Layer, Linear, Norm

Cache = tuple[Array, Array]
"""The keys and the values of all positions, each as (rows, heads, positions, width)."""


class Attention(Layer):
    """The residual branch of (rows, positions, width). `turn` marks positions in q and k."""

    def __init__(self, rng: np.random.Generator, width: int, heads: int, gain: float) -> None:
        self.norm, self.heads = Norm(width), heads
        self.project, self.out = Linear(rng, width, 3 * width), Linear(rng, width, width, gain)

    def __call__(self, x: Array, turn: Callable[[Array], Array] | None = None) -> Array:
        """With `turn`, the positions are in order, and none sees a later one."""
        q, k, v = self.split(x)
        q, k = (turn(q), turn(k)) if turn else (q, k)
        return self.merge(self.ppl.nn.attention(q, k, v, turn is not None))

    def step(
        self, x: Array, turn: Callable[[Array], Array], cache: Cache, position: Array, seen: Array
    ) -> tuple[Array, Cache]:
        """The same for one position; `seen` marks it and those before it."""
        xp, nn = self.ppl.xp, self.ppl.nn
        q, k, v = self.split(x)
        keys, values = nn.written(cache[0], position, turn(k)), nn.written(cache[1], position, v)
        scores = turn(q) @ xp.matrix_transpose(keys) / math.sqrt(q.shape[-1])
        weights = xp.exp(nn.log_softmax(xp.where(seen, scores, -math.inf)))
        return self.merge(weights @ values), (keys, values)

    def split(self, x: Array) -> tuple[Array, ...]:
        parts = self.project(self.norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        return tuple(self.ppl.xp.permute_dims(parts, (2, 0, 3, 1, 4)))

    def merge(self, heads: Array) -> Array:
        x = self.ppl.xp.permute_dims(heads, (0, 2, 1, 3))
        return self.out(x.reshape(*x.shape[:2], -1))
