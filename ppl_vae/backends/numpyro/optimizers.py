"""Adam, and users' own optax and NumPyro optimizers; see `protocol.Optimizer`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import optax
from jax import Array

from ppl_vae.backends.numpyro.options import HASTY, where_known
from ppl_vae.backends.numpyro.trees import Tree
from ppl_vae.backends.protocol import Arrays, Exported, Optimizer


class _Rule(NamedTuple):
    init: Callable[[Arrays], Any]
    apply: Callable[[Arrays, Arrays, Any, Array], tuple[Arrays, Any]]

    def update(
        self, weights: Arrays, gradients: Arrays, state: Any, rate: Array, active: Array | None
    ) -> tuple[Arrays, Any]:
        def apply() -> tuple[Arrays, Any]:
            return self.apply(weights, {name: gradients[name] for name in weights}, state, rate)

        return apply() if active is None else jax.lax.cond(active, apply, lambda: (weights, state))

    def export(self, state: Any) -> Exported:
        leaves = jax.tree.leaves(state)
        return Exported(None, list(map(np.asarray, Tree("", leaves).flatten(leaves).values())))

    def revive(self, fresh: Any, exported: Exported) -> Any:
        leaves, structure = jax.tree.flatten(fresh)
        tree = Tree("", leaves)
        return structure.unflatten(tree.build(dict(zip(tree.names, exported.arrays, strict=True))))


def _from_optax(at_rate: Callable[[Any], Any]) -> Any:
    def apply(weights: Arrays, gradients: Arrays, state: Any, rate: Array) -> tuple[Arrays, Any]:
        updates, state = at_rate(rate).update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    def init(weights: Arrays) -> Any:  # one compilation, in place of one for each shape
        options = where_known(HASTY, next(iter(weights.values())).device)
        return jax.jit(at_rate(0.0).init, compiler_options=options)(weights)

    return _Rule(init, apply)


def _from_numpyro(native: Any) -> Any:
    def apply(weights: Arrays, gradients: Arrays, state: Any, rate: Array) -> tuple[Arrays, Any]:
        state = native.update(gradients, state, value=float("nan"))  # only line searches read it
        return native.get_params(state), state

    return _Rule(native.init, apply)


def make_optimizer(native: Any) -> Optimizer:
    if native is None:
        return _from_optax(optax.adam)
    if isinstance(native, optax.GradientTransformation):
        return _from_optax(lambda rate: native)
    if isinstance(native, numpyro.optim._NumPyroOptim):
        return _from_numpyro(native)
    raise TypeError(
        "On backend='numpyro', optimizer= takes an optax or a numpyro.optim optimizer, not "
        f"{type(native).__name__}."
    )
