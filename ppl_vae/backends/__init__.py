"""The two back ends. Each is imported only when it is asked for."""

import functools
import importlib

from ppl_vae.backends.protocol import Array, Arrays, Backend, Batch
from ppl_vae.errors import require_choice

__all__ = ["Array", "Arrays", "Backend", "Batch", "get_backend"]


@functools.cache
def get_backend(name: str) -> Backend:
    require_choice("backend", name, ["pyro", "numpyro"])
    return importlib.import_module(f"ppl_vae.backends.{name}").backend()
