"""Users' flax, equinox and stax networks. Neither optional library is imported here."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpyro
from numpyro.contrib.module import eqx_module, flax_module, nnx_module

from ppl_vae.backends.reachable import reachable, switched

# The attributes that are true in evaluation mode.
MODE_FLAGS = {"flax.nnx": ("deterministic", "use_running_average"), "equinox": ("inference",)}


def _library(net: Any) -> str | None:
    bases = (cls.__module__ for cls in type(net).__mro__ if cls.__name__ == "Module")
    libraries = ("flax.nnx", "flax.linen", "equinox")
    return next((name for base in bases for name in libraries if base.startswith(name)), None)


def register(name: str, net: Any) -> Callable[..., Any]:
    """Register a network's weights, and return it as a function of a batch."""
    library = _library(net)
    if library == "flax.nnx":
        return nnx_module(name, net)
    if library == "flax.linen":
        return lambda *inputs: flax_module(name, net, *inputs)(*inputs)
    if library == "equinox":  # its layers take one example
        return jax.vmap(eqx_module(name, net))
    if isinstance(net, tuple) and len(net) == 2:
        return lambda x: numpyro.module(name, net, x.shape)(x)
    raise TypeError(
        f"On backend='numpyro', {name} must be a flax, equinox or stax network, not "
        f"{type(net).__name__}. torch modules need backend='pyro'."
    )


def mode_flags(programs: Iterable[Any]) -> list[tuple[Any, str]]:
    return [
        (thing, flag)
        for _, thing in reachable(programs)
        for flag in MODE_FLAGS.get(_library(thing) or "", ())
        if isinstance(getattr(thing, flag, None), bool)
    ]


def in_mode(flags: list[tuple[Any, str]], training: bool) -> AbstractContextManager[None]:
    return switched((module, flag, not training) for module, flag in flags)
