"""The examples under diagnosis, and the means to run compiled code on blocks of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ppl_vae.backends import Array, Arrays, Backend, Batch
from ppl_vae.backends.calculus import Calculus
from ppl_vae.backends.site import Site, move_axis
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.programs import Programs
from ppl_vae.core.sampling import chunk_room
from ppl_vae.data import Columns, Intake, signature_of
from ppl_vae.diagnostics import weights

MOST_ROWS_A_BLOCK = 2**15


class Unavailable(Exception):
    """A check does not apply to these programs. The message completes "..., because"."""


class Inputs(NamedTuple):
    """What compiled code reads besides latents."""

    weights: Arrays
    buffers: Arrays
    batch: Batch


class Kernels:
    """Base of the objects that hold compiled code for one pair of programs, and no data."""

    def __init__(self, data: Admitted) -> None:
        self.runtime, self.role, self.layout = data.runtime, data.role, data.layout
        self.ppl: Backend = data.runtime.ppl
        self.calculus: Calculus = self.ppl.calculus
        self.xp = self.ppl.xp

    def programs(self, inputs: Inputs) -> Programs:
        structure = self.layout.plate, self.layout.marked
        return self.runtime.programs(self.role, inputs.weights, inputs.buffers, False, *structure)

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`call(seed, *arrays)`, whose result stays on the device."""
        return self.ppl.compile(fn, self.runtime.store.device)

    def stage(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self.calculus.staged(fn, self.runtime.sources, self.runtime.store.device)

    def by_row(self, site: Site) -> Array:
        """A site's value with the examples first."""
        return move_axis(self.xp, site.value, site.row_axis(self.layout.plate), 0)

    def place(self, array: np.ndarray) -> Array:
        return self.runtime.place((array,))[0]


class Block(NamedTuple):
    rows: slice
    padded: np.ndarray
    """The rows, repeated to the length that all blocks share."""
    inputs: Inputs

    @property
    def length(self) -> int:
        return self.rows.stop - self.rows.start


@dataclass(frozen=True)
class Subject:
    """Examples that are already binarized, so that every check sees the same ones."""

    data: Admitted
    rng: np.random.Generator
    progress: bool

    @classmethod
    def of(cls, data: Admitted, seed: int, progress: bool) -> Subject:
        fixed = replace(data, columns=data.batch(slice(None), seed), intake=Intake())
        return cls(fixed, np.random.default_rng(seed), progress)

    def __len__(self) -> int:
        return len(self.data)

    def with_columns(self, columns: Columns) -> Subject:
        return replace(self, data=replace(self.data, columns=columns))

    def take(self, rows: Any) -> Subject:
        return self.with_columns(tuple(column[rows] for column in self.data.columns))

    def seed(self) -> int:
        return int(self.rng.integers(2**32))

    def kernels(self, kind: Callable[..., Any], *settings: Hashable) -> Any:
        """`kind(data, *settings)`, kept with the VAE so that a second call compiles nothing."""
        key = (kind, settings, self.data.role, signature_of(self.data.columns))
        return self.data.runtime.cached(key, lambda: kind(self.data, *settings))

    @property
    def room(self) -> int:
        """How many runs of one example fit into a block."""
        summed = math.prod(len(m.states) for m in self.data.layout.marked if not m.in_guide)
        work = max(self.data.layout.drawn_per_example * summed, self.data.layout.footprint)
        room = chunk_room(self.data) // work
        return min(max(room, 1), MOST_ROWS_A_BLOCK)

    def block_size(self, copies: int) -> int:
        """The rows of equal blocks, with little padding, when each row is run `copies` times."""
        return math.ceil(len(self) / math.ceil(len(self) / max(1, self.room // copies)))

    def blocks(self, size: int) -> Iterator[Block]:
        runtime = self.data.runtime
        for start in range(0, len(self), size):
            rows = slice(start, min(start + size, len(self)))
            padded = np.resize(np.arange(rows.start, rows.stop), size)
            batch = runtime.place(tuple(column[padded] for column in self.data.columns))
            yield Block(rows, padded, Inputs(runtime.store.weights, runtime.store.buffers, batch))

    def bar(self, what: str, steps: int, size: int) -> tqdm[Any]:
        """Progress through `steps` for each block of `size` rows."""
        return tqdm(
            total=steps * math.ceil(len(self) / size),
            desc=what,
            unit="step",
            delay=weights.SECONDS_BEFORE_A_BAR,
            disable=not self.progress,
            leave=False,
        )


def joined(parts: Sequence[Mapping[str, np.ndarray]], axis: int) -> dict[str, np.ndarray]:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}
