"""Parts of convolutional networks, for channels-last images and for signals of height 1."""

import math
from typing import NamedTuple

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.nets.conv import image_shape, unfolded
from ppl_vae.nets.layers import Conv, Depthwise, Layer, Linear, Norm

EXPANSION = 3


class Grid(NamedTuple):
    height: int
    width: int

    @property
    def window(self) -> tuple[int, int]:
        """A convolution's size: it does not reach along an axis of length 1."""
        return 3 if self.height > 1 else 1, 3 if self.width > 1 else 1

    @property
    def size(self) -> int:
        return self.height * self.width

    def halved(self, times: int = 1) -> "Grid":
        return Grid(*(-(-side // 2**times) for side in self))


def as_image(shape: tuple[int, ...]) -> tuple[Grid, int]:
    """The grid and the channels of an example. What is no image is one position."""
    if len(shape) not in (2, 3):
        return Grid(1, 1), math.prod(shape)
    height, width, channels = image_shape(shape)
    return Grid(height, width), channels


class Cell(Layer):
    """x + excite(narrow(silu(depthwise(silu(widen(norm(x))))))), after Vahdat and Kautz (2020).

    `excite` scales each channel by a gate on all channels' means (Hu, Shen and Sun 2018).
    """

    def __init__(self, rng: np.random.Generator, grid: Grid, channels: int, gain: float) -> None:
        wide, squeezed = EXPANSION * channels, max(4, channels // 8)
        self.norm, self.widen = Norm(channels), Linear(rng, channels, wide)
        self.mix, self.narrow = Depthwise(rng, wide, grid.window), Linear(rng, wide, channels, gain)
        self.squeeze, self.excite = Linear(rng, channels, squeezed), Linear(rng, squeezed, channels)

    def __call__(self, x: Array) -> Array:
        h = self.narrow(self.silu(self.mix(self.silu(self.widen(self.norm(x))))))
        means = self.ppl.xp.mean(h, axis=(-3, -2), keepdims=True)
        gate = self.ppl.nn.activation("sigmoid", self.excite(self.silu(self.squeeze(means))))
        return x + h * (2 * gate)


def downsample(rng: np.random.Generator, grid: Grid, inputs: int, outputs: int) -> Conv:
    """From `grid` to its half."""
    return Conv(rng, inputs, outputs, stride=2, window=grid.window)


class Upsample(Layer):
    """From the half of `grid` to `grid`: each position gives the values of its patch."""

    def __init__(self, rng: np.random.Generator, grid: Grid, inputs: int, outputs: int) -> None:
        self.grid, self.patch = grid, (min(2, grid.height), min(2, grid.width))
        self.spread = Linear(rng, inputs, math.prod(self.patch) * outputs)

    def __call__(self, x: Array) -> Array:
        patches = self.spread(x.reshape(-1, *x.shape[-3:]))
        out = unfolded(self.ppl.xp, patches, self.patch)[:, : self.grid.height, : self.grid.width]
        return out.reshape(*x.shape[:-3], *out.shape[1:])


class Canvas(Layer):
    """From features on the half of `grid` to a decoder's flat output of `size` values."""

    def __init__(self, rng: np.random.Generator, grid: Grid, inputs: int, size: int) -> None:
        channels = size // grid.size
        hidden = max(inputs // 2, min(inputs, channels), 1)
        self.upsample = Upsample(rng, grid, inputs, hidden)
        self.paint = Conv(rng, hidden, channels, window=grid.window)

    def __call__(self, x: Array) -> Array:
        return self.paint(self.silu(self.upsample(x))).reshape(*x.shape[:-3], -1)
