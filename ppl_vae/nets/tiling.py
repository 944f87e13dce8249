"""How an example is laid out in positions that each take a code, and the networks between."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.errors import require_choice, require_count
from ppl_vae.nets.arguments import read_sizes, require_axes
from ppl_vae.nets.cells import Canvas, Cell, Grid, Upsample, downsample
from ppl_vae.nets.layers import Conv, Layer, Linear, Norm
from ppl_vae.nets.mlp import MLP
from ppl_vae.nets.pairs import DEFAULT_HIDDEN

CELLS, CELL_GAIN = 2, 0.5
DEFAULT_PATCH, DEFAULT_POSITIONS = 4, 4


def convolved_axes(shape: tuple[int, ...], network: str | None, positions: int | None) -> int:
    require_choice("network", network, [None, "conv", "conv1d", "mlp"])
    network = network or ("conv" if len(shape) in (2, 3) and positions is None else "mlp")
    return {"mlp": 0, "conv1d": 1, "conv": 2}[network]


class Tiling:
    """`tokens` is the shape of an example's codes, and `unit` that of what one decoder call makes.

    A `local` decoder makes each position's own patch; otherwise the unit is the example.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        network: str | None,
        patch: int | None,
        positions: int | None,
        local: bool,
    ) -> None:
        require_axes(shape)
        self.shape, self.unit, self.local = shape, shape, local
        self.axes = convolved_axes(shape, network, positions)
        if (positions is not None) if self.axes else (patch is not None or local):
            raise ValueError(
                "positions= goes with network='mlp', and patch= and local= with others."
            )
        if not self.axes:
            self.positions = require_count("positions", positions or DEFAULT_POSITIONS)
            self.tokens: tuple[int, ...] = (self.positions,)
            return
        self.patch = require_count("patch", DEFAULT_PATCH if patch is None else patch, least=2)
        self.halvings = self.patch.bit_length() - 1
        if self.patch != 2**self.halvings:
            raise ValueError(f"patch must be a power of 2, not {patch}.")
        if len(shape) - self.axes not in (0, 1):
            raise ValueError(
                f"The network takes {self.axes} axes and perhaps channels, not {shape}."
            )
        sides, channels = shape[: self.axes], shape[self.axes :]
        self.grid = Grid(*sides) if self.axes == 2 else Grid(1, *sides)
        self.tokens = tuple(self.grid.halved(self.halvings))[-self.axes :]
        self.positions = math.prod(self.tokens)
        if local and any(side % self.patch for side in sides):
            raise ValueError(
                f"With local=True, patch={self.patch} must divide {sides}. Pad the data."
            )
        self.unit = (*[self.patch] * self.axes, *channels) if local else shape

    def cut(self, xp: Any, y: Array) -> Array:
        """(rows, positions, *unit) for a local decoder, and otherwise the examples themselves."""
        if not self.local:
            return y
        (height, width), tall = self.grid.halved(self.halvings), self.patch ** (self.axes - 1)
        blocks = y.reshape(len(y), height, tall, width, -1)
        return xp.permute_dims(blocks, (0, 1, 3, 2, 4)).reshape(len(y), -1, *self.unit)

    def joined(self, xp: Any, units: Array) -> Array:
        """The inverse of `cut`."""
        if not self.local:
            return units
        (height, width), tall = self.grid.halved(self.halvings), self.patch ** (self.axes - 1)
        blocks = units.reshape(len(units), height, width, tall, -1)
        return xp.permute_dims(blocks, (0, 1, 3, 2, 4)).reshape(len(units), *self.shape)

    def widths(self, hidden: int | Sequence[int] | None) -> tuple[int, ...]:
        if hidden is None and self.axes:
            return tuple(32 * min(n + 1, 2) for n in range(self.halvings))
        widths = read_sizes("hidden", DEFAULT_HIDDEN["mlp"] if hidden is None else hidden)
        if self.axes and len(widths) not in (1, self.halvings):
            raise ValueError(
                f"hidden takes one width, or one for each of {self.halvings} halvings."
            )
        return widths * self.halvings if self.axes and len(widths) == 1 else widths

    def encoder(
        self, rng: np.random.Generator, inputs: tuple[int, ...], widths: tuple[int, ...], size: int
    ) -> Layer:
        if self.axes:
            return GridEncoder(rng, self.grid, math.prod(inputs[self.axes :]), widths, size)
        return MLP(rng, inputs, widths, (*self.tokens, size), "silu")

    def decoder(
        self, rng: np.random.Generator, widths: tuple[int, ...], size: int, outputs: int
    ) -> Layer:
        if self.local:
            return MLP(rng, (size,), (2 * widths[-1],) * 2, (outputs,), "silu")
        if self.axes:
            return GridDecoder(rng, self.grid, widths, size, outputs)
        return MLP(rng, (*self.tokens, size), widths[::-1], (outputs,), "silu")


class GridEncoder(Layer):
    def __init__(
        self, rng: np.random.Generator, grid: Grid, colors: int, widths: Sequence[int], size: int
    ) -> None:
        self.image, steps = (*grid, colors), enumerate(zip([colors, *widths], widths, strict=False))
        self.shrink = [downsample(rng, grid.halved(times), *pair) for times, pair in steps]
        self.cell = Cell(rng, grid.halved(len(widths)), widths[-1], CELL_GAIN)
        self.norm, self.head = Norm(widths[-1]), Linear(rng, widths[-1], size, gain=0.5)

    def __call__(self, y: Array) -> Array:
        x = y.reshape(-1, *self.image)
        for index, shrink in enumerate(self.shrink):
            x = shrink(self.silu(x) if index else x)
        return self.head(self.norm(self.cell(x)))


class GridDecoder(Layer):
    def __init__(
        self, rng: np.random.Generator, grid: Grid, widths: Sequence[int], size: int, outputs: int
    ) -> None:
        self.coarse = grid.halved(len(widths))
        self.stem = Conv(rng, size, widths[-1], window=self.coarse.window)
        self.cells = [Cell(rng, self.coarse, widths[-1], CELL_GAIN) for _ in range(CELLS)]
        self.grow = [
            Upsample(rng, grid.halved(times), widths[times], widths[times - 1])
            for times in range(len(widths) - 1, 0, -1)
        ]
        self.canvas = Canvas(rng, grid, widths[0], outputs)

    def __call__(self, vectors: Array) -> Array:
        x = self.stem(vectors.reshape(len(vectors), *self.coarse, -1))
        for cell in self.cells:
            x = cell(x)
        for grow in self.grow:
            x = self.silu(grow(x))
        return self.canvas(x)
