"""Reading users' data into arrays, and turning rows of them into a program's arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import array_api_compat
import numpy as np

from ppl_vae.backends import Array, Batch
from ppl_vae.errors import DataError

Columns = tuple[np.ndarray, ...]
"""The data on the host: one array for each argument, with the examples on the first axis."""
Signature = tuple[tuple[tuple[int, ...], str], ...]
"""The shape of one example, and the dtype, of each argument."""

MOST_SUSPECTS = 2048
VALUES_A_PASS = 2**20


def signature_of(columns: Columns) -> Signature:
    return tuple((column.shape[1:], column.dtype.name) for column in columns)


def blank(signature: Signature, rows: int = 1) -> Columns:
    return tuple(np.zeros((rows, *shape), dtype) for shape, dtype in signature)


def to_host(array: Any, what: str) -> np.ndarray:
    if array_api_compat.is_torch_array(array):
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() and array.itemsize < 4 else array
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        raise DataError(f"{what} is a masked array. Pass its values and its mask as two arrays.")
    try:
        result = np.asarray(array)
        if result.dtype.kind in "OV" and result.ndim:
            result = result.astype(np.float32)
    except (ValueError, TypeError) as error:
        raise DataError(
            f"{what} is not an array of numbers ({error}). Pass rows of equal shape, and several "
            "arguments as a tuple of arrays."
        ) from error
    if result.dtype.kind not in "biuf" or result.ndim == 0:
        raise DataError(
            f"{what} must be a numeric array with one example a row, not {type(array).__name__} "
            f"of dtype {result.dtype} and shape {result.shape}."
        )
    return result.astype(result.dtype.newbyteorder("="), copy=False)


def read(data: Any) -> Columns:
    """An array, or a tuple of arrays for a program with several arguments."""
    parts = data if isinstance(data, tuple) else (data,)
    columns = tuple(
        to_host(part, f"Argument {i} of the data" if len(parts) > 1 else "The data")
        for i, part in enumerate(parts)
    )
    if not columns or any(column.size == 0 for column in columns):
        shapes = [column.shape for column in columns]
        raise DataError(f"The data is empty (shapes {shapes}). Pass at least one example.")
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise DataError(f"The arguments have {lengths} rows. Each needs one row for each example.")
    return columns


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

    def read(self, data: Any) -> Columns:
        first, *rest = read(self.adapt(data) if self.adapt else data)
        if self.shape is not None and first.shape[1:] != self.shape:
            raise DataError(
                f"The data has shape {first.shape}, and this VAE takes (examples, "
                f"{', '.join(map(str, self.shape))}). Reshape the data, or change shape=."
            )
        return self.clean((_intensities(first) if self.binarize else first, *rest))

    def prepare(
        self, xp: Any, batch: Batch, uniform: Callable[[Array], Array], floats: Any
    ) -> Batch:
        first, *rest = (
            xp.astype(x, floats) if i in self.as_float or (i == 0 and self.binarize) else x
            for i, x in enumerate(batch)
        )
        if self.binarize:
            white = 255.0 if batch[0].dtype == xp.uint8 else 1.0
            cut = uniform(first) if self.binarize == "dynamic" else 0.5
            first = xp.astype(first > cut * white, floats)
        return (first, *rest)


def _intensities(pixels: np.ndarray) -> np.ndarray:
    """Bits as bool, whole numbers up to 255 as uint8, and fractions as they are."""
    low, high = pixels.min(), pixels.max()
    whole = pixels.dtype.kind != "f"
    if not (low >= 0 and high <= (255 if whole else 1)):
        fault = "NaN" if np.isnan(low) else f"values from {low} to {high}"
        raise DataError(
            f"binarize= takes floats from 0 to 1 or whole numbers from 0 to 255, and the data "
            f"holds {fault}. Remove NaN and inf, and divide 0-255 floats by 255."
        )
    return pixels.astype(np.uint8 if high > 1 else bool, copy=False) if whole else pixels


def perturbed(array: np.ndarray) -> np.ndarray:
    """Other values, which are still valid as indices, counts or probabilities."""
    if array.dtype.kind == "f" and not np.array_equal(array, array.round()):
        return (array * np.random.default_rng(0).uniform(0.3, 0.7, array.shape)).astype(array.dtype)
    return (array != 1).astype(array.dtype)


def suspect_rows(columns: Columns) -> np.ndarray:
    """The rows with each feature's least and greatest value, first NaN and first fraction.

    If any row lies outside an interval or off the integers, one of these does. The values of an
    image or other grid count as one feature.
    """
    found: list[np.ndarray] = []
    for column in columns:
        features = column.shape[1] if column.ndim == 2 and column.shape[1] <= 1024 else 1
        per_row = column[0].size // features
        worst = np.full((4, features), -np.inf)
        where = np.zeros((4, features), dtype=int)
        stride = max(1, VALUES_A_PASS // column[0].size)
        for start in range(0, len(column), stride):
            block = column[start : start + stride].reshape(-1, features)
            if block.dtype.kind == "f":
                measures = [block, -block, np.isnan(block), block > np.floor(block)]
            else:
                measures = [block, ~block]  # ~ reverses the order of integers, unsigned ones too
            for kind, measure in enumerate(measures):
                top = np.fmax.reduce(measure, axis=0)
                worse = np.flatnonzero(top > worst[kind])
                worst[kind, worse] = top[worse]
                at = np.argmax(measure[:, worse] == top[worse], axis=0)
                where[kind, worse] = start + at // per_row
        found.append(where[::-1].ravel())
    rows = np.concatenate(found)
    return np.array(list(dict.fromkeys(rows.tolist()))[:MOST_SUSPECTS])
