"""Programs as users' own code sees them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl_vae.backends.protocol import Program
from ppl_vae.core.runtime import Runtime
from ppl_vae.data.images import laid_out, same_image


class Exposed:
    """A program on its VAE's weights."""

    def __init__(self, runtime: Runtime, program: Program) -> None:
        functools.update_wrapper(self, program, updated=())
        self.runtime, self.program = runtime, program

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shape, given = self.runtime.intake.shape, tuple(getattr(args and args[0], "shape", ())[1:])
        if shape and given != shape and same_image(given, shape):
            args = (laid_out(args[0], shape), *args[1:])
        self.runtime.note_signature(args)
        if shape:  # a family's programs read the device from their arguments
            args = tuple(self.runtime.store.place(x) if type(x) is np.ndarray else x for x in args)
        exposed = self.runtime.store.expose(self.program)
        return exposed(*args, **self.runtime.kwargs[True] | kwargs)


def data_arguments(program: Program, kwargs: Mapping[str, Any]) -> tuple[int, bool]:
    """How many named arguments are data, and whether more may follow.

    One with a default other than None is a setting.
    """
    count = 0
    for parameter in inspect.signature(program).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return count, True
        is_setting = parameter.default is not parameter.empty and parameter.default is not None
        if is_setting or parameter.kind >= parameter.KEYWORD_ONLY or parameter.name in kwargs:
            break
        count += 1
    return count, False
