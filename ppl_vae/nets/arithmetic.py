"""Small functions of arrays, for either back end."""

from typing import Any

from array_api_compat import device

from ppl_vae.backends import Array, Backend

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


def gumbel(ppl: Backend, like: Array) -> Array:
    """Noise with which argmax(logits + noise) is a draw from softmax(logits)."""
    return -ppl.xp.log(-ppl.xp.log(ppl.uniform(like)))
