"""From data as users hold it to the arguments of their programs."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import array_api_compat
import numpy as np

from ppl_vae.backends import Array, Batch
from ppl_vae.data.arrays import Columns, descends_from, is_frame, require_examples, to_host
from ppl_vae.data.datasets import Enough, Indexed, Stream, parts_of
from ppl_vae.data.frames import Names, in_order
from ppl_vae.data.images import laid_out, same_image
from ppl_vae.data.sources import Converted, Stored, sample_rows, source_of, take
from ppl_vae.errors import DataError

MOST_VALUES_CONVERTED_AT_ONCE = 2**26


@dataclass(frozen=True)
class Intake:
    """What happens to data before the programs see it."""

    shape: tuple[int, ...] | None = None
    """The shape of one example of the first argument, where it is fixed."""
    binarize: str | None = None
    as_float: tuple[int, ...] = ()
    """Arguments that are kept in their compact dtype, and cast a batch at a time."""
    clean: Callable[[Columns], Columns] = tuple
    adapt: Callable[[Any], Any] | None = None
    arguments: int | None = None
    """How many items of a dataset's examples the programs take. A label after them is dropped."""
    missing: bool = False
    """Whether NaN in the first argument stands for a missing value."""

    def read(self, data: Any) -> Columns:
        return self.conform(self.open(data))

    def open(self, data: Any, names: Names | None = None, enough: Enough | None = None) -> Columns:
        """The data as it is given. A DataFrame's columns are put in the order of `names`."""
        names = {} if names is None else names
        if descends_from(data, "torch", "TensorDataset") and type(data).__name__ == "TensorDataset":
            data = tuple(data.tensors[: self.arguments])

        def to_arrays(batch: Any) -> Columns:
            kept = self._arguments_in(batch)
            adapted = self.adapt(kept if len(kept) > 1 else kept[0]) if self.adapt else kept
            arrays = self._columns(adapted, names, lazily=False)
            return require_examples(arrays) if len(arrays[0]) else arrays

        kind = self._kind(data)
        if kind == "batch":
            data = self._arguments_in(data)
        if kind == "dataset":
            return Indexed(data, to_arrays).columns()
        if kind == "stream":
            return Stream(data, to_arrays, enough).columns()
        if _is_stored(data):
            return Stored(data, lambda rows: to_arrays(rows)[0]).columns()
        data = self.adapt(data) if self.adapt else data
        return require_examples(self._columns(data, names, lazily=True))

    def _arguments_in(self, batch: Any) -> tuple[Any, ...]:
        parts = parts_of(batch)
        kept, shapes = parts[: self.arguments], {getattr(x, "shape", None) for x in parts}
        if type(batch) is list and len(shapes) == 1 and None not in shapes:
            shape = tuple(parts[0].shape)
            if same_image(shape, self.shape) if self.shape else len(parts) > len(kept) + 1:
                return ([to_host(x, "An example", self.missing) for x in batch],)
        if isinstance(batch, Mapping) and len(kept) < len(parts):
            keys = list(batch)
            warnings.warn(
                f"The programs take {keys[: len(kept)]} from the data, by their order, and "
                f"{keys[len(kept) :]} are dropped. To choose, yield a tuple.",
                stacklevel=2,
            )
        return kept

    def _kind(self, data: Any) -> str:
        if type(data) is list and data and self.shape is not None:
            first = parts_of(data[0])
            shape = tuple(getattr(first[0], "shape", ()))
            if shape and same_image(shape, self.shape):
                return "dataset" if len(first) > 1 else "arrays"
            if len(shape) > 1 and same_image(shape[1:], self.shape):
                lengths = {len(parts_of(batch)[0]) for batch in data}
                if len(self.shape) == 2 and len(first) == 1 and lengths == {3}:
                    raise DataError(
                        f"The list holds arrays of shape {shape}: color images, or batches of 3? "
                        f"This VAE takes {self.shape}. Convert the images, or join the batches."
                    )
                ranks = {np.ndim(parts_of(batch)[0]) for batch in data}
                return "batch" if len(lengths) == 1 and len(ranks) > 1 else "stream"
        plain = str | bytes | tuple | list | range | Mapping
        if descends_from(data, "torch", "IterableDataset"):
            return "stream"
        if isinstance(data, plain) or hasattr(data, "__array__") or hasattr(data, "dtype"):
            return "arrays"
        if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            return "dataset"
        return "stream" if isinstance(data, Iterable) or callable(data) else "arrays"

    def _columns(self, data: Any, names: Names, lazily: bool) -> Columns:
        parts = data if isinstance(data, tuple) else (data,)
        columns: list[Any] = []
        for index, part in enumerate(parts):
            what = f"Argument {index} of the data" if len(parts) > 1 else "The data"
            to_array = functools.partial(to_host, what=what, holes=self.missing and index == 0)
            if is_frame(part):
                part = in_order(part, names, index)
            if lazily and _is_stored(part):
                columns += Stored(part, to_array).columns()
            else:
                columns.append(to_array(part))
        return tuple(columns)

    def conform(self, columns: Columns) -> Columns:
        """Checked, and in the layout that the programs take."""
        shape = columns[0].shape
        if self.shape is not None and not same_image(shape[1:], self.shape):
            raise DataError(
                f"The data has shape {shape}, and this VAE takes (examples, "
                f"{', '.join(map(str, self.shape))}). Reshape the data, or change shape=. A "
                "dataset whose items are batches needs DataLoader(dataset, batch_size=None)."
            )
        lazy = source_of(columns) is not None
        grey = False
        if self.binarize and columns[0].dtype.kind in "iu":
            grey = (take(columns, sample_rows(columns)) if lazy else columns)[0].max() > 1

        def convert(rows: Columns) -> Columns:
            first = rows[0] if self.shape is None else laid_out(rows[0], self.shape)
            first = self._intensities(first, grey) if self.binarize else first
            return self.clean((first, *rows[1:]))

        return Converted(columns, convert).columns() if lazy else convert(columns)

    def _intensities(self, pixels: np.ndarray, grey: bool) -> np.ndarray:
        """Bits as bool, whole numbers up to 255 as uint8, and fractions as they are."""
        whole = pixels.dtype.kind != "f"
        if self.missing and not whole:
            low, high = (f.reduce(pixels, axis=None, initial=0) for f in (np.fmin, np.fmax))
        else:
            low, high = pixels.min(), pixels.max()
        if not (low >= 0 and high <= (255 if grey else 1)):
            fault = "NaN" if np.isnan(low) else f"values from {low} to {high}"
            raise DataError(
                f"binarize= takes floats from 0 to 1 or whole numbers from 0 to 255, and the data "
                f"holds {fault}. Remove NaN and inf, and divide 0-255 values by 255."
            )
        return pixels.astype(np.uint8 if grey else bool, copy=False) if whole else pixels

    def prepare(
        self, xp: Any, batch: Batch, uniform: Callable[[Array], Array], floats: Any
    ) -> Batch:
        first, *rest = (
            xp.astype(x, floats)
            if i in self.as_float or (i == 0 and self.binarize) or x.dtype == xp.float16
            else x
            for i, x in enumerate(batch)
        )
        if self.binarize:
            white = 255.0 if batch[0].dtype == xp.uint8 else 1.0
            cut = uniform(first) if self.binarize == "dynamic" else 0.5
            bits = xp.astype(first > cut * white, floats)
            first = xp.where(xp.isnan(first), first, bits) if self.missing else bits
        return (first, *rest)


def _is_stored(array: Any) -> bool:
    """Whether it is sparse, on disk (`chunks` is HDF5's and Zarr's), or too large to copy."""
    shape = getattr(array, "shape", ())
    if not shape or 0 in shape or descends_from(array, "pandas", "DataFrame", "Series"):
        return False
    if array_api_compat.is_torch_array(array) and "strided" not in str(array.layout):
        return False
    on_disk = isinstance(array, np.memmap) or hasattr(type(array), "chunks")
    return on_disk or hasattr(array, "tocsr") or math.prod(shape) > MOST_VALUES_CONVERTED_AT_ONCE
