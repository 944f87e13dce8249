"""DataFrames of numbers, whose columns are matched by name."""

from typing import Any

import numpy as np

from ppl_vae.data.arrays import is_frame
from ppl_vae.errors import DataError


def column_names(data: Any) -> list[str] | None:
    """Those of a DataFrame that is the first argument."""
    first = data[0] if isinstance(data, tuple) and data else data
    return list(map(str, first.columns)) if is_frame(first) else None


def in_order(frame: Any, names: list[str]) -> Any:
    found = list(map(str, frame.columns))
    if found == names:
        return frame
    if sorted(found) != sorted(names) or len(set(names)) < len(names):
        raise DataError(
            f"The DataFrame lacks the columns {[n for n in names if n not in found]} that this VAE "
            f"was trained on, and adds {[n for n in found if n not in names]}. Pass the same "
            "columns, each once, or frame.to_numpy() to go by position."
        )
    return frame.iloc[:, [found.index(name) for name in names]]


def like_frame(values: Any, data: Any, names: list[str] | None) -> Any:
    """Values in the order of `names` as a DataFrame like the data's, if that is one."""
    frame = data[0] if isinstance(data, tuple) else data
    if not (is_frame(frame) and isinstance(values, np.ndarray)):
        return values
    found = list(map(str, frame.columns))
    if names and names != found:
        values = values[:, [names.index(name) for name in found]]
    return type(frame)(values, frame.index, frame.columns)
