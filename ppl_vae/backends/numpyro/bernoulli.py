"""The Bernoulli log-density. XLA's log1p and NumPyro's derivative are slow."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def log_prob(logits: Array, x: Array) -> Array:
    return x * logits - jnp.maximum(logits, 0) - jnp.log(1 + jnp.exp(-jnp.abs(logits)))


log_prob.defjvps(
    lambda tangent, _, logits, x: tangent * (x - jax.nn.sigmoid(logits)),
    lambda tangent, out, logits, x: jnp.broadcast_to(tangent * logits, out.shape),
)


def row_sums(logits: Array, x: Array, group: int) -> Array:
    """See `site.summed_bernoulli`."""
    return _row_sums(jnp.asarray(logits, float), jnp.asarray(x, float), group)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _row_sums(logits: Array, x: Array, group: int) -> Array:
    near = (1 + jnp.exp(-jnp.abs(logits))).reshape(*logits.shape[:-1], group, -1)
    return (x * logits - jnp.maximum(logits, 0)).sum(-1) - jnp.log(near.prod(-2)).sum(-1)


@_row_sums.defjvp
def _row_sums_jvp(group: int, inputs: Any, tangents: Any) -> tuple[Array, Array]:
    logits, x = inputs
    change = tangents[0] * (x - jax.nn.sigmoid(logits)) + tangents[1] * logits
    return _row_sums(logits, x, group), change.sum(-1)
