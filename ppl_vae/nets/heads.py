"""Distributions over latent vectors."""

from typing import Any

from array_api_compat import device

from ppl_vae.backends import Array, Backend
from ppl_vae.errors import ProgramError
from ppl_vae.nets.arithmetic import positive


def standard_normal(ppl: Backend, size: int, like: Array) -> Any:
    """N(0, I), on the device of `like`."""
    origin = ppl.xp.zeros(size, device=device(like))
    return ppl.dist.Normal(origin, ppl.xp.ones_like(origin)).to_event(1)


def normal_head(ppl: Backend, output: Any, size: int, unit_variance: bool = False) -> Any:
    """A diagonal Normal from (loc, scale), or one vector of loc and unconstrained scale."""
    if hasattr(output, "log_prob"):
        return output
    if isinstance(output, tuple | list):
        loc, scale = output
    elif output.shape[-1] == size * (1 if unit_variance else 2):
        loc, scale = output[..., :size], output[..., size:]
        scale = positive(ppl, scale)
    else:
        raise ProgramError(
            f"The encoder returns shape {tuple(output.shape)}. Return a pair (loc, scale), each "
            f"of shape (examples, {size})."
        )
    return ppl.dist.Normal(loc, ppl.xp.ones_like(loc) if unit_variance else scale).to_event(1)
