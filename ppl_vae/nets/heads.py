"""Distributions over latent vectors."""

from typing import Any

from array_api_compat import device

from ppl_vae.backends import Array, Backend
from ppl_vae.errors import ProgramError

SMALLEST_SCALE = 1e-6


def constant(ppl: Backend, values: Any, like: Array, dtype: Any = None) -> Array:
    """Values from the host, on the device of `like`, and by default of its dtype."""
    return ppl.xp.asarray(values, dtype=dtype or like.dtype, device=device(like))


def clipped(xp: Any, x: Array, low: float, high: float) -> Array:
    """`xp.clip`, which for torch writes in place and so cannot be mapped."""
    return xp.where(x < low, low, xp.where(x > high, high, x))


def straight_through(ppl: Backend, value: Array, gradient_of: Array) -> Array:
    """Exactly `value`, with the gradient of `gradient_of` (Bengio et al. 2013)."""
    return ppl.stop_gradient(value) + (gradient_of - ppl.stop_gradient(gradient_of))


def positive(ppl: Backend, raw: Array) -> Array:
    """A scale, from an unconstrained output."""
    return ppl.nn.activation("softplus", raw) + SMALLEST_SCALE


def bounded(xp: Any, x: Array, low: float, high: float) -> Array:
    """A smooth clip to (low, high), with slope 1 in the middle."""
    middle, radius = (low + high) / 2, (high - low) / 2
    return middle + radius * xp.tanh((x - middle) / radius)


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
