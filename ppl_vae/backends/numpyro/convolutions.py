"""Keeping XLA's CPU convolutions fast inside a loop.

There it no longer puts their axes into its kernels' order, and any other takes 60 times as long.
Outside a loop, each step would map its working memory anew, which can double its time.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

CONVOLUTION = jax.lax.conv_general_dilated_p
IN_ORDER = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def slow_in_a_loop(jaxpr: Any, platform: str) -> bool:
    return platform == "cpu" and any(
        (equation.primitive is CONVOLUTION and not _in_order(equation.params))
        or any(slow_in_a_loop(inner, platform) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _in_order(params: dict[str, Any]) -> bool:
    groups = params["feature_group_count"] * params["batch_group_count"]
    return params["dimension_numbers"] == IN_ORDER and groups == 1


def reordered(fn: Callable[..., Any], platform: str, *inputs: Any) -> tuple[Any, Any, bool]:
    """`fn` for inputs like these, the shapes of its result, and whether it may run in a loop."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*inputs)
    if platform == "cpu":
        closed = closed.map_jaxpr(lambda old: old.replace(eqns=list(map(_rewritten, old.eqns))))

    def call(*inputs: Any) -> Any:
        return jax.tree.structure(shapes).unflatten(jaxpr_as_fun(closed)(*jax.tree.leaves(inputs)))

    return call, shapes, not slow_in_a_loop(closed.jaxpr, platform)


def _rewritten(equation: Any) -> Any:
    if equation.primitive is not CONVOLUTION or equation.outvars[0].aval.ndim != 4:
        return equation
    images, kernels, result = equation.params["dimension_numbers"]

    @jax.jit
    def convolve(x: Any, weight: Any) -> Any:
        y = CONVOLUTION.bind(
            x.transpose(images[0], *images[2:], images[1]),
            weight.transpose(*kernels[2:], kernels[1], kernels[0]),
            **equation.params | {"dimension_numbers": IN_ORDER},
        )
        return y.transpose(*np.argsort([result[0], *result[2:], result[1]]))

    (call,) = jax.make_jaxpr(convolve)(*(x.aval for x in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
