"""A constructor's arguments as JSON, for a checkpoint."""

import inspect
import json
from typing import Any

import numpy as np

CODE = "<code>"
"""Stands for an argument that is no JSON."""


def read_settings(thing: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(type(thing).__init__).bind(thing, *args, **kwargs)
    bound.apply_defaults()
    positional = zip(list(bound.signature.parameters)[1:], bound.args[1:], strict=False)
    return {name: _as_setting(value) for name, value in (bound.kwargs | dict(positional)).items()}


def _as_setting(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=_to_json))
    except TypeError:
        return CODE


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "to_json"):
        return value.to_json()
    raise TypeError
