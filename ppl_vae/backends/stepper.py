"""Fast steps inside a user's own loop, for a back end whose SVI does not compile its own."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ppl_vae.backends.protocol import Array, Arrays, Program, Store


class ScriptLoss(NamedTuple):
    loss: Callable[[tuple[Any, ...], dict[str, Any]], tuple[Array, Arrays]]
    """From the programs' arguments to the loss and the new buffers, at the store's weights."""
    store: Store
    trained: frozenset[str]


Prepare = Callable[[tuple[Any, ...], dict[str, Any], bool], ScriptLoss | str]
"""From a step's arguments, and whether to validate, to its loss or to why it must stay stock."""


class Stepper(Protocol):
    stock: Any
    """The back end's own SVI."""
    mode: str

    def step(self, *args: Any, **kwargs: Any) -> float: ...


def get_stepper(backend: str) -> Callable[[Program, Program, Any, Any, Prepare], Stepper]:
    """Its arguments are the model, the guide, the optimizer, the loss and how to prepare it."""
    return importlib.import_module(f"ppl_vae.backends.{backend}.stepper").Stepper
