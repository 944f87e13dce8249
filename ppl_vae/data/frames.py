"""DataFrames of numbers, whose columns are matched by name."""

from typing import Any

import numpy as np

from ppl_vae.data.arrays import is_frame
from ppl_vae.errors import DataError

Names = dict[str, list[str]]
"""The columns of each argument that has been a DataFrame, by the argument's number."""


def in_order(frame: Any, known: Names, argument: int) -> Any:
    """The frame with its columns as they were first seen; `known` learns new ones."""
    found = list(map(str, frame.columns))
    names = known.setdefault(str(argument), found)
    if found == names:
        return frame
    if sorted(found) != sorted(names) or len(set(names)) < len(names):
        raise DataError(
            f"The DataFrame lacks the columns {[n for n in names if n not in found]} that this VAE "
            f"was trained on, and adds {[n for n in found if n not in names]}. Pass the same "
            "columns, each once, or frame.to_numpy() to go by position."
        )
    return frame.iloc[:, [found.index(name) for name in names]]


def in_given_order(values: Any, data: Any, known: Names) -> Any:
    """Values in the known order of columns, in that of the data's DataFrame, if it is one."""
    frame = data[0] if isinstance(data, tuple) else data
    if not (is_frame(frame) and isinstance(values, np.ndarray)):
        return values
    found, names = list(map(str, frame.columns)), known.get("0")
    return values[:, [names.index(name) for name in found]] if names and names != found else values


def like_frame(values: Any, data: Any, known: Names) -> Any:
    """The same as a DataFrame like the data's."""
    frame = data[0] if isinstance(data, tuple) else data
    if not (is_frame(frame) and isinstance(values, np.ndarray)):
        return values
    return type(frame)(in_given_order(values, data, known), frame.index, frame.columns)
