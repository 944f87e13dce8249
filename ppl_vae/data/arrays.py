"""Data in memory, as NumPy arrays of dtypes that both back ends have."""

from typing import Any

import array_api_compat
import numpy as np

from ppl_vae.errors import DataError

Columns = tuple[Any, ...]
"""The data on the host: for each argument an array, or a `sources.Lazy`, of examples."""
Signature = tuple[tuple[tuple[int, ...], str], ...]
"""The shape of one example, and the dtype, of each argument."""

WIDER = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


def signature_of(columns: Columns) -> Signature:
    return tuple((column.shape[1:], column.dtype.name) for column in columns)


def blank(signature: Signature, rows: int = 1) -> Columns:
    return tuple(np.zeros((rows, *shape), dtype) for shape, dtype in signature)


def descends_from(thing: Any, package: str, *names: str) -> bool:
    """`isinstance`, for a package that may never be imported."""
    return any(
        cls.__name__ in names and cls.__module__.partition(".")[0] == package
        for cls in type(thing).__mro__
    )


def is_frame(thing: Any) -> bool:
    return descends_from(thing, "pandas", "DataFrame")


def _from_pandas(table: Any, what: str) -> np.ndarray:
    frame = (table if is_frame(table) else table.to_frame()).infer_objects()
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes):
        values = frame.to_numpy(np.result_type(bool, *frame.dtypes))
    else:
        for name, dtype in frame.dtypes.items():
            if getattr(getattr(dtype, "categories", None), "dtype", dtype).kind not in "biuf":
                raise DataError(
                    f"{what} has the column {name!r} of dtype {dtype}, which is not numeric. Drop "
                    "or encode it, or model the table by TabularVAE.from_frame."
                )
        values = frame.astype("Float64").to_numpy(np.float64, na_value=np.nan)
    return values.reshape(table.shape)


def to_host(array: Any, what: str, holes: bool = False) -> np.ndarray:
    """With `holes`, the masked entries of a masked array become NaN."""
    if type(array) is list and any(isinstance(row, np.ma.MaskedArray) for row in array):
        array = np.ma.array(array)  # np.asarray would drop the masks
    if array_api_compat.is_torch_array(array):
        array = array.detach().cpu().to_dense()
        if str(array.dtype).startswith(("torch.bf", "torch.float8")):
            array = array.float()
    elif descends_from(array, "pandas", "DataFrame", "Series"):
        array = _from_pandas(array, what)
    elif hasattr(array, "toarray"):
        array = array.toarray()
    elif isinstance(array, np.ma.MaskedArray) and (holes or np.ma.is_masked(array)):
        if not holes:
            raise DataError(
                f"{what} is a masked array. Construct a family with missing=True, or pass your "
                "own programs the values and the mask as two arrays."
            )
        array = np.ma.filled(array.astype(np.promote_types(array.dtype, np.float32)), np.nan)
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
    return _portable(result)


def _portable(array: np.ndarray) -> np.ndarray:
    """torch lacks long doubles, most unsigned types and the other byte order."""
    if array.itemsize > 8 or (array.dtype.name == "uint64" and array.max(initial=0) >= 2**63):
        return array.astype(np.float64)
    return array.astype(WIDER.get(array.dtype.name, array.dtype.newbyteorder("=")), copy=False)


def require_examples(columns: Columns) -> Columns:
    if not columns or any(0 in column.shape for column in columns):
        shapes = [column.shape for column in columns]
        raise DataError(f"The data is empty (shapes {shapes}). Pass at least one example.")
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise DataError(f"The arguments have {lengths} rows. Each needs one row for each example.")
    return columns


def matching(columns: Columns, signature: Signature) -> Columns:
    """Later rows of a source, in the form of its first ones."""
    if [x.shape[1:] for x in columns] != [shape for shape, _ in signature]:
        raise DataError(
            f"The first examples have shapes {[shape for shape, _ in signature]}, and later ones "
            f"{[x.shape[1:] for x in columns]}. Resize or pad them to one shape."
        )
    with np.errstate(invalid="ignore"):
        cast = tuple(x.astype(s[1], copy=False) for x, s in zip(columns, signature, strict=True))
    for old, new in zip(columns, cast, strict=True):
        if new is not old and new.dtype.kind != "f" and not np.array_equal(old, new):
            raise DataError(
                f"The first examples are {new.dtype}, which cannot hold the {old.dtype} values of "
                "later ones. Give all of them one dtype, such as float32."
            )
    return cast


def perturbed(array: np.ndarray) -> np.ndarray:
    """Other values, which are still valid as indices, counts or probabilities."""
    if array.dtype.kind == "f" and not np.array_equal(array, array.round(), equal_nan=True):
        return (array * np.random.default_rng(0).uniform(0.3, 0.7, array.shape)).astype(array.dtype)
    return (array != 1).astype(array.dtype)
