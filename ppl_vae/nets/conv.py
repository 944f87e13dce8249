"""A convolutional encoder and decoder for images of any size."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.nets.layers import Conv, Layer, Linear


def image_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """(height, width, channels)"""
    if len(shape) not in (2, 3):
        raise ValueError(
            f"Convolutions take (height, width) or (height, width, channels), not {shape}. "
            "Use network='mlp'."
        )
    return shape[0], shape[1], math.prod(shape[2:])


def _halved(side: int, times: int) -> int:
    return -(-side // 2**times)


def unfolded(xp: Any, x: Array, patch: tuple[int, int]) -> Array:
    """Images whose positions each hold a patch's values, as images of those patches."""
    rows, height, width, _ = x.shape
    x = xp.permute_dims(x.reshape(rows, height, width, *patch, -1), (0, 1, 3, 2, 4, 5))
    return x.reshape(rows, patch[0] * height, patch[1] * width, -1)


class ConvEncoder(Layer):
    """Halves the image once for each entry of `channels`, then maps it to a vector."""

    def __init__(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        channels: Sequence[int],
        outputs: int,
        activation: str,
    ) -> None:
        self.shape, self.activation = shape, activation
        height, width, colors = image_shape(shape)
        widths = [colors, *channels]
        self.convs = [Conv(rng, *pair, stride=2) for pair in itertools.pairwise(widths)]
        cells = _halved(height, len(channels)) * _halved(width, len(channels))
        self.head = Linear(rng, cells * widths[-1], outputs)

    def __call__(self, x: Array) -> Array:
        batch = x.shape[: x.ndim - len(self.shape)]
        x = x.reshape(*batch, *image_shape(self.shape))
        for conv in self.convs:
            x = self.ppl.nn.activation(self.activation, conv(x))
        return self.head(x.reshape(*batch, -1))


class ConvDecoder(Layer):
    """The encoder's mirror. It doubles the image by sub-pixel convolutions (Shi et al. 2016)."""

    def __init__(
        self,
        rng: np.random.Generator,
        inputs: int,
        channels: Sequence[int],
        shape: tuple[int, ...],
        activation: str,
    ) -> None:
        self.shape, self.activation = shape, activation
        height, width, *colors = shape
        widths = [*reversed(channels), math.prod(colors)]
        self.grid = (_halved(height, len(channels)), _halved(width, len(channels)), widths[0])
        self.stem = Linear(rng, inputs, math.prod(self.grid))
        self.convs = [Conv(rng, wide, 4 * narrow) for wide, narrow in itertools.pairwise(widths)]

    def __call__(self, z: Array) -> Array:
        x = self.stem(z).reshape(-1, *self.grid)
        for conv in self.convs:
            x = unfolded(self.ppl.xp, conv(self.ppl.nn.activation(self.activation, x)), (2, 2))
        return x[:, : self.shape[0], : self.shape[1]].reshape(*z.shape[:-1], *self.shape)
