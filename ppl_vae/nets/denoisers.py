"""Networks from a noisy example and its log signal-to-noise ratio to an array of its shape."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array
from ppl_vae.errors import require_choice, require_count
from ppl_vae.nets.arguments import read_sizes, require_axes, seeded
from ppl_vae.nets.attention import Attention
from ppl_vae.nets.cells import Grid, Upsample, as_image, downsample
from ppl_vae.nets.layers import Conv, Embedding, Layer, Linear, Norm
from ppl_vae.nets.schedules import signal_and_noise

WAVES, CONTEXT = 12, 64
EDGE_FEATURES = 5
BRANCH_GAIN = 0.2
HEAD_WIDTH = 32
ATTENDED_SIDE = 8


class Steering(NamedTuple):
    """What a denoiser gets beside the noise level: one of some classes, a vector, or nothing."""

    classes: int | None = None
    width: int = 0


class Context(Layer):
    """A vector for the noise level and the class. Class -1 is none."""

    def __init__(self, rng: np.random.Generator, steering: Steering) -> None:
        self.first, self.second = Linear(rng, 2 * WAVES, CONTEXT), Linear(rng, CONTEXT, CONTEXT)
        classes, width = steering
        self.classes = classes and Embedding(rng, classes + 1, CONTEXT, scale=0.5)
        self.condition = width and Linear(rng, width, CONTEXT, gain=3.0)

    def __call__(self, log_snr: Array, labels: Array) -> Array:
        xp = self.ppl.xp
        rates = 0.05 * 1.5 ** xp.arange(WAVES, dtype=log_snr.dtype, device=device(log_snr))
        angles = log_snr[:, None] * rates
        x = self.second(self.silu(self.first(xp.concat([xp.sin(angles), xp.cos(angles)], axis=-1))))
        x = x + self.condition(labels) if self.condition else x
        return self.silu(x + self.classes(labels + 1) if self.classes else x)


class Denoiser(Layer):
    bounded: bool

    def features(self, z: Array, log_snr: Array) -> Array:
        """z; for data within [-1, 1], also its distance from each end in units of the noise.

        Real pictures hold many values at the ends, and no network sees that in z at low noise.
        """
        if not self.bounded:
            return z
        xp = self.ppl.xp
        signal, noise = signal_and_noise(self.ppl, log_snr, z)
        parts = [z]
        for distance in ((z + signal) / noise, (z - signal) / noise):
            near = 1 / (1 + distance * distance / 9)
            parts += [near, near * distance]
        return xp.concat(parts, axis=-1)


class Block(Layer):
    """A residual pair of convolutions, whose middle the context scales and shifts."""

    def __init__(self, rng: np.random.Generator, grid: Grid, channels: int) -> None:
        self.norm, self.steer = Norm(channels), Linear(rng, CONTEXT, 2 * channels, BRANCH_GAIN)
        self.first = Conv(rng, channels, channels, window=grid.window)
        self.second = Conv(rng, channels, channels, window=grid.window, gain=BRANCH_GAIN)

    def __call__(self, x: Array, context: Array) -> Array:
        steer, channels = self.steer(context)[:, None, None], x.shape[-1]
        h = self.first(self.silu(self.norm(x)))
        h = h * (1 + steer[..., :channels]) + steer[..., channels:]
        return x + self.second(self.silu(h))


class UNet(Denoiser):
    """Ronneberger et al.'s U, with a scale for each width and attention at the coarsest."""

    def __init__(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        widths: Sequence[int],
        blocks: int,
        steering: Steering,
        bounded: bool,
    ) -> None:
        grid, colors = as_image(shape)
        self.image, self.bounded = (*grid, colors), bounded
        scales = [(grid.halved(times), width) for times, width in enumerate(widths)]
        self.context = Context(rng, steering)
        inputs = colors * (EDGE_FEATURES if bounded else 1)
        self.stem = Conv(rng, inputs, widths[0], window=grid.window)
        self.down, self.up = (
            [[Block(rng, *scale) for _ in range(blocks)] for scale in scales] for _ in range(2)
        )
        steps = [(*fine, coarse[1]) for fine, coarse in itertools.pairwise(scales)]
        self.shrink = [downsample(rng, grid, narrow, wide) for grid, narrow, wide in steps]
        self.grow = [Upsample(rng, grid, wide, narrow) for grid, narrow, wide in steps]
        heads = widths[-1] // HEAD_WIDTH if widths[-1] % HEAD_WIDTH == 0 else 1
        self.attend = Attention(rng, widths[-1], heads, BRANCH_GAIN)
        self.norm = Norm(widths[0])  # without it, one large step can silence every unit for good
        self.head = Conv(rng, widths[0], colors, window=grid.window, gain=BRANCH_GAIN)

    def __call__(self, z: Array, log_snr: Array, labels: Array | None = None) -> Array:
        context, skips = self.context(log_snr, labels), []
        x = self.stem(self.features(z.reshape(-1, *self.image), log_snr))
        for scale, blocks in enumerate(self.down):
            x = self.shrink[scale - 1](x) if scale else x
            for block in blocks:
                x = block(x, context)
            skips.append(x)
        x = x + self.attend(x.reshape(x.shape[0], -1, x.shape[-1])).reshape(x.shape)
        for scale in reversed(range(len(self.up))):
            x = skips[scale] + self.grow[scale](x) if scale < len(self.grow) else x
            for block in self.up[scale]:
                x = block(x, context)
        return self.head(self.silu(self.norm(x))).reshape(z.shape)


class ResidualMLP(Denoiser):
    """The same blocks for examples with no grid. A gated path lets each value reach its output."""

    def __init__(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        widths: Sequence[int],
        blocks: int,
        steering: Steering,
        bounded: bool,
    ) -> None:
        size, parts = math.prod(shape), EDGE_FEATURES if bounded else 1
        self.bounded, self.context = bounded, Context(rng, steering)
        self.enter = [Linear(rng, *pair) for pair in itertools.pairwise([size * parts, *widths])]
        self.blocks = [[Block(rng, Grid(1, 1), width) for _ in range(blocks)] for width in widths]
        self.norm, self.head = Norm(widths[-1]), Linear(rng, widths[-1], size, BRANCH_GAIN)
        self.direct = Linear(rng, CONTEXT, parts, BRANCH_GAIN)

    def __call__(self, z: Array, log_snr: Array, labels: Array | None = None) -> Array:
        context, rows = self.context(log_snr, labels), z.shape[0]
        features = self.features(z.reshape(rows, -1, 1), log_snr)
        x = features.reshape(rows, 1, 1, -1)
        for enter, blocks in zip(self.enter, self.blocks, strict=True):
            x = enter(x)
            for block in blocks:
                x = block(x, context)
        direct = self.ppl.xp.sum(features * self.direct(context)[:, None], axis=-1)
        return (self.head(self.silu(self.norm(x[:, 0, 0]))) + direct).reshape(z.shape)


def make_denoiser(
    shape: tuple[int, ...],
    network: str | None,
    hidden: int | Sequence[int] | None,
    blocks: int,
    steering: Steering,
    bounded: bool,
    seed: int,
) -> tuple[Callable[[], Denoiser], int]:
    """A constructor of the network that the arguments name, and its values for one example."""
    require_choice("network", network, [None, "unet", "mlp"])
    require_axes(shape)
    convolves = network == "unet" or (network is None and len(shape) in (2, 3))
    if hidden is None and convolves:
        halvings = max(0, math.ceil(math.log2(max(shape[:2]) / ATTENDED_SIDE)))
        hidden = [32, *(64 * min(times, 1 + times // 3) for times in range(1, halvings + 1))]
    widths = read_sizes("hidden", (256, 256) if hidden is None else hidden, empty=False)
    rng, blocks = seeded(seed), require_count("blocks", blocks)
    kind = UNet if convolves else ResidualMLP
    footprint = math.prod(shape[:2]) * widths[0] if convolves else max(widths)
    return lambda: kind(rng, shape, widths, blocks, steering, bounded), footprint
