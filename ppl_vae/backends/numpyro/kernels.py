"""Network arithmetic in jax; see `protocol.Kernels`."""

import jax
from jax import Array


def linear(x: Array, weight: Array, bias: Array) -> Array:
    return x @ weight + bias


def conv(x: Array, weight: Array, bias: Array, stride: int) -> Array:
    out = jax.lax.conv_general_dilated(
        x.reshape(-1, *x.shape[-3:]).astype(weight.dtype),
        weight,
        (stride, stride),
        [(size // 2, size // 2) for size in weight.shape[1:3]],
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
    )
    return out.reshape(*x.shape[:-3], *out.shape[1:]) + bias


def activation(name: str, x: Array) -> Array:
    return getattr(jax.nn, name)(x)
