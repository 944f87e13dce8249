"""What ppl_vae raises. Every message names the cause and the remedy."""

import math
import numbers
from collections.abc import Iterable


class DataError(ValueError):
    """The data does not suit the programs."""


class ProgramError(ValueError):
    """The model and guide are malformed, or cannot be used in the way asked for."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, foreign or from a newer release."""


class EagerWarning(UserWarning):
    """A program runs more slowly, because a trace or a CUDA graph of it cannot be trusted."""


def require_count(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value.__index__())


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a `value` that is none of `choices`."""
    options = list(choices)
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, not {value!r}.")


def require_number(
    name: str, value: object, least: float = 0, above: float = -math.inf, below: float = math.inf
) -> float:
    """Return `value` as a float, if it is at least `least` and lies between the other two."""
    if not (
        isinstance(value, numbers.Real) and above < float(value) < below and float(value) >= least
    ):
        start = f"above {above}" if above >= least else f"of at least {least}"
        end = f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{name} must be a finite number {start}{end}, not {value!r}.")
    return float(value)
