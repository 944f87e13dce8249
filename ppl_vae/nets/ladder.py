"""The two towers of a top-down hierarchy. Groups are in the order in which they are drawn."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.nets.arithmetic import bounded
from ppl_vae.nets.cells import Canvas, Cell, Grid, Upsample, downsample
from ppl_vae.nets.layers import Layer, Linear

# Vahdat and Kautz's soft clamp, which keeps a deep stack of Normals finite.
LARGEST_OUTPUT = 5.0
HEAD_GAIN = 0.1


class Scale(NamedTuple):
    grid: Grid
    finer: Grid
    """The grid of the next scale, or of the data."""
    channels: int
    groups: int


def _gain(scales: Sequence[Scale]) -> float:
    """Residual branches start smaller in a deeper tower (Child 2021)."""
    return 1 / math.sqrt(sum(scale.groups for scale in scales))


def _halves(xp: Any, output: Array) -> tuple[Array, Array]:
    output, size = bounded(xp, output, -LARGEST_OUTPUT, LARGEST_OUTPUT), output.shape[-1] // 2
    return output[..., :size], output[..., size:]


class Correction(Layer):
    """How one group's posterior departs from its prior: a shift of loc and of ln scale."""

    def __init__(self, rng: np.random.Generator, channels: int, latent: int) -> None:
        self.below, self.above = (Linear(rng, channels, channels) for _ in range(2))
        self.head = Linear(rng, channels, 2 * latent, HEAD_GAIN)

    def __call__(self, below: Array, above: Array) -> tuple[Array, Array]:
        return _halves(self.ppl.xp, self.head(self.silu(self.below(below) + self.above(above))))


class BottomUp(Layer):
    def __init__(
        self, rng: np.random.Generator, colors: int, scales: Sequence[Scale], latent: int
    ) -> None:
        inputs, gain = [*(scale.channels for scale in scales[1:]), colors], _gain(scales)
        self.shrink = [
            downsample(rng, s.finer, n, s.channels) for s, n in zip(scales, inputs, strict=True)
        ]
        self.cells = [
            [Cell(rng, s.grid, s.channels, gain) for _ in range(s.groups)] for s in scales
        ]
        self.corrections = [
            Correction(rng, s.channels, latent) for s in scales for _ in range(s.groups)
        ]

    def __call__(self, x: Array) -> list[Array]:
        """Each group's features of the data."""
        features = []
        for shrink, cells in zip(self.shrink[::-1], self.cells[::-1], strict=True):
            x = shrink(x)
            for cell in cells[::-1]:
                x = cell(x)
                features.append(x)
        return features[::-1]


class Group(Layer):
    def __init__(self, rng: np.random.Generator, scale: Scale, latent: int, gain: float) -> None:
        self.prior = Linear(rng, scale.channels, 2 * latent, HEAD_GAIN)
        self.take = Linear(rng, latent, scale.channels, gain)
        self.cell = Cell(rng, scale.grid, scale.channels, gain)


class TopDown(Layer):
    def __init__(
        self, rng: np.random.Generator, scales: Sequence[Scale], latent: int, outputs: int
    ) -> None:
        top, last = scales[0], scales[-1]
        self.start = np.zeros((*top.grid, top.channels), np.float32)
        self.groups = [
            [Group(rng, s, latent, _gain(scales)) for _ in range(s.groups)] for s in scales
        ]
        self.grow = [
            Upsample(rng, s.finer, s.channels, finer.channels)
            for s, finer in itertools.pairwise(scales)
        ]
        self.finish = Cell(rng, last.grid, last.channels, _gain(scales))
        self.canvas = Canvas(rng, last.finer, last.channels, outputs)

    def descend(self, draw: Callable[[int, Array, Array, Array], Array]) -> Array:
        """The last state, given `draw(group, state, prior's loc, prior's ln scale)`."""
        state, index = self.start, 0
        for scale, groups in enumerate(self.groups):
            state = self.grow[scale - 1](state) if scale else state
            for group in groups:
                z = draw(index, state, *_halves(self.ppl.xp, group.prior(self.silu(state))))
                state, index = group.cell(state + group.take(z)), index + 1
        return state

    def output(self, state: Array) -> Array:
        return self.canvas(self.finish(state))
