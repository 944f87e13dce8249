"""Rewriting a traced step's products: into bfloat16, and into the order that XLA's CPU loops need.

Inside a loop XLA leaves a convolution's axes as they are, and any but its kernels' own order takes
60 times as long. Outside one, each step maps its working memory anew, which can double its time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, jaxprs_in_params

CONVOLUTION, PRODUCT = jax.lax.conv_general_dilated_p, jax.lax.dot_general_p
IN_ORDER = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
MARK = "ppl_vae_bf16"


def in_bf16() -> AbstractContextManager[Any]:
    """Marks the block's equations, and so also those of their gradients, for `rewritten`."""
    return jax.named_scope(MARK)


def slow_in_a_loop(jaxpr: Any, platform: str) -> bool:
    return platform == "cpu" and any(
        (equation.primitive is CONVOLUTION and not _in_order(equation.params))
        or any(slow_in_a_loop(inner, platform) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _in_order(params: dict[str, Any]) -> bool:
    groups = params["feature_group_count"] * params["batch_group_count"]
    return params["dimension_numbers"] == IN_ORDER and groups == 1


def rewritten(fn: Callable[..., Any], platform: str, *inputs: Any) -> tuple[Any, Any, bool]:
    """`fn` for inputs like these, the shapes of its result, and whether it may run in a loop."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*inputs)
    closed = _all(closed, platform == "cpu", marked=False)

    def call(*inputs: Any) -> Any:
        return jax.tree.structure(shapes).unflatten(jaxpr_as_fun(closed)(*jax.tree.leaves(inputs)))

    return call, shapes, not slow_in_a_loop(closed.jaxpr, platform)


def _all(closed: Any, on_cpu: bool, marked: bool) -> Any:
    old = closed.jaxpr.eqns
    new = [_one(e, on_cpu, marked or MARK in str(e.source_info.name_stack)) for e in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return closed
    return ClosedJaxpr(closed.jaxpr.replace(eqns=new), closed.consts)


def _one(equation: Any, on_cpu: bool, marked: bool) -> Any:
    primitive, params = equation.primitive, equation.params
    if primitive.name in ("jit", "scan"):
        inner = _all(params["jaxpr"], on_cpu, marked)
        same = inner is params["jaxpr"]
        return equation if same else equation.replace(params=params | {"jaxpr": inner})
    lower = marked and _is_a_layer(equation)
    reorder = on_cpu and primitive is CONVOLUTION and equation.outvars[0].aval.ndim == 4
    if not (lower or reorder):
        return equation

    @jax.jit
    def product(*operands: Any) -> Any:
        own = params | {"preferred_element_type": None} if lower else params
        operands = tuple(x.astype(jnp.bfloat16) if lower else x for x in operands)
        result = _convolved(*operands, **own) if reorder else primitive.bind(*operands, **own)
        return result.astype(equation.outvars[0].aval.dtype)

    (call,) = jax.make_jaxpr(product)(*(x.aval for x in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _is_a_layer(equation: Any) -> bool:
    """A float32 convolution, or a product with one shared matrix, that names no precision."""
    if equation.primitive not in (CONVOLUTION, PRODUCT) or equation.params["precision"]:
        return False
    if equation.primitive is PRODUCT and any(equation.params["dimension_numbers"][1]):
        return False
    return all(x.aval.dtype == jnp.float32 and x.aval.ndim > 1 for x in equation.invars)


def _convolved(x: Any, weight: Any, dimension_numbers: Any, **params: Any) -> Any:
    images, kernels, result = dimension_numbers
    y = CONVOLUTION.bind(
        x.transpose(images[0], *images[2:], images[1]),
        weight.transpose(*kernels[2:], kernels[1], kernels[0]),
        dimension_numbers=IN_ORDER,
        **params,
    )
    return y.transpose(*np.argsort([result[0], *result[2:], result[1]]))
