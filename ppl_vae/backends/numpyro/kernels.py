"""Network arithmetic in jax; see `kernels.Kernels`."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array


def exact_linear(x: Array, weight: Array, bias: Array) -> Array:
    return jnp.matmul(x, weight, precision="highest") + bias


def linear(x: Array, weight: Array, bias: Array) -> Array:
    return x @ weight + bias


def conv(x: Array, weight: Array, bias: Array, stride: int) -> Array:
    out = jax.lax.conv_general_dilated(
        x.reshape(-1, *x.shape[-3:]).astype(weight.dtype),
        # Inside a loop, XLA has a fast CPU kernel for no other order of the axes.
        weight.transpose(1, 2, 3, 0),
        (stride, stride),
        [(size // 2, size // 2) for size in weight.shape[1:3]],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return out.reshape(*x.shape[:-3], *out.shape[1:]) + bias


def activation(name: str, x: Array) -> Array:
    return getattr(jax.nn, name)(x)


def depthwise(x: Array, weight: Array, bias: Array) -> Array:
    # XLA fuses these shifts into one pass; on a CPU its grouped convolution is 30 times slower.
    (height, width), (_, tall, wide) = x.shape[-3:-1], weight.shape
    padded = jnp.pad(x, [*[(0, 0)] * (x.ndim - 3), (tall // 2,) * 2, (wide // 2,) * 2, (0, 0)])
    shifts = itertools.product(range(tall), range(wide))
    return sum(
        (padded[..., i : i + height, j : j + width, :] * weight[:, i, j] for i, j in shifts), bias
    )


def layer_norm(x: Array, gain: Array, bias: Array) -> Array:
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5) * gain + bias


def attention(q: Array, k: Array, v: Array, causal: bool) -> Array:
    heads_last = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(*heads_last, is_causal=causal).swapaxes(1, 2)


def embed(table: Array, index: Array) -> Array:
    return table[index.astype(int)]


def pick(table: Array, index: Array) -> Array:
    batch = jnp.broadcast_shapes(table.shape[:-1], index.shape)
    table = table.reshape((1,) * (len(batch) + 1 - table.ndim) + table.shape)
    index = jnp.broadcast_to(index, batch).astype(int)
    return jnp.take_along_axis(table, index[..., None], -1)[..., 0]


def sum_by(index: Array, rows: Array, count: int) -> Array:
    return jax.ops.segment_sum(rows, index, count)


def written(cache: Array, position: Array, new: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(cache, new, position, cache.ndim - 2)


def log_softmax(x: Array) -> Array:
    return jax.nn.log_softmax(x)


def total_norm(arrays: list[Array]) -> Array:
    return jnp.sqrt(sum(jnp.sum(x * x) for x in arrays))


def scaled(arrays: list[Array], factor: Array) -> list[Array]:
    return [factor * x for x in arrays]


def moved(starts: list[Array], ends: list[Array], share: Array) -> list[Array]:
    return [(a + share * (b - a)).astype(a.dtype) for a, b in zip(starts, ends, strict=True)]
