"""Data that is read some rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_vae.data.arrays import Columns, matching, signature_of

SAMPLE_ROWS = 64
SAMPLE_VALUES = 2**22


class Source(ABC):
    length: int
    in_order = False
    """It is cheap to read only from front to back."""
    runs_code = False
    """Reading it runs the user's code, which may draw from global random generators."""
    compressed = False
    """It is smaller than its rows would be."""
    whole = True
    """`length` counts all of it."""
    batch_size: int | None = None

    @abstractmethod
    def read(self, rows: np.ndarray, seed: int) -> Columns:
        """Rows in rising order. `seed` names the epoch, and is 0 outside training."""

    def columns(self) -> Columns:
        first = self.read(np.arange(1), 0)
        self.signature = signature_of(first)
        return tuple(Lazy(self, index, x.shape[1:], x.dtype) for index, x in enumerate(first))


class Lazy:
    """One argument of a source. Indexing it by rows gives an array."""

    def __init__(self, source: Source, index: int, example: tuple[int, ...], dtype: Any) -> None:
        self.source, self.index, self.dtype = source, index, dtype
        self.shape = (source.length, *example)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return take((self,), rows)[0] if np.ndim(rows) or type(rows) is slice else self[[rows]][0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def source_of(columns: Columns) -> Source | None:
    return next((column.source for column in columns if isinstance(column, Lazy)), None)


def take(columns: Columns, rows: Any, seed: int = 0) -> Columns:
    """The rows as arrays. Each source is read once, from front to back."""
    sources = dict.fromkeys(column.source for column in columns if isinstance(column, Lazy))
    if not sources:
        return tuple(column[rows] for column in columns)
    rows = np.arange(*rows.indices(len(columns[0]))) if type(rows) is slice else np.asarray(rows)
    order: Any = slice(None)
    rising = rows
    if (np.diff(rows) <= 0).any():
        rising, order = np.unique(rows, return_inverse=True)
    read = {source: matching(source.read(rising, seed), source.signature) for source in sources}
    return tuple(
        read[x.source][x.index][order] if isinstance(x, Lazy) else x[rows] for x in columns
    )


def spread(columns: Columns, rows: int) -> np.ndarray:
    """Rows from all over the data, or from the front where the rest is dear to reach."""
    source = source_of(columns)
    if source and source.in_order:
        return np.arange(rows) % source.length
    return np.linspace(0, len(columns[0]) - 1, rows).round().astype(int)


def sample_rows(columns: Columns) -> np.ndarray:
    """A few rows that stand for the data."""
    fitting = SAMPLE_VALUES // math.prod(columns[0].shape[1:])
    return spread(columns, max(1, min(SAMPLE_ROWS, fitting, len(columns[0]))))


class Stored(Source):
    """An array that is large, sparse or on disk."""

    def __init__(self, array: Any, to_array: Callable[[Any], np.ndarray]) -> None:
        self.compressed = hasattr(array, "tocsr")
        self.array = array.tocsr() if self.compressed else array
        self.to_array, self.length = to_array, array.shape[0]

    def read(self, rows: np.ndarray, seed: int) -> Columns:
        unbroken = rows[-1] - rows[0] == len(rows) - 1
        return (self.to_array(self.array[slice(rows[0], rows[-1] + 1) if unbroken else rows]),)


class Converted(Source):
    """A function of other columns, row by row."""

    def __init__(self, inner: Columns, convert: Callable[[Columns], Columns]) -> None:
        self.inner, self.convert, self.length = inner, convert, len(inner[0])
        for source in (column.source for column in inner if isinstance(column, Lazy)):
            self.in_order |= source.in_order
            self.runs_code |= source.runs_code
            self.compressed |= source.compressed
            self.whole, self.batch_size = source.whole, source.batch_size

    def read(self, rows: np.ndarray, seed: int) -> Columns:
        return self.convert(take(self.inner, rows, seed))
