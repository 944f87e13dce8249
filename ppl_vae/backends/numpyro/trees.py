"""A param or mutable site, whose value may be a pytree, as flat named arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from ppl_vae.backends.protocol import Arrays


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", np.float32), jax.dtypes.prng_key)


class Tree:
    def __init__(self, site: str, value: Any, constraint: Any = constraints.real) -> None:
        self.site, self.constraint = site, constraint
        paths, self.structure = jax.tree.flatten_with_path(value)
        self.names = [
            site + (f"/{jax.tree_util.keystr(path, simple=True, separator='/')}" if path else "")
            for path, _ in paths
        ]
        self.shapes = [np.shape(leaf) for _, leaf in paths]
        self.key_kinds = [jax.random.key_impl(x) if _is_key(x) else None for _, x in paths]

    def check(self, value: Any) -> None:
        other = Tree(self.site, value)
        if other.names != self.names:
            raise ValueError(f"{self.site!r} must hold {self.names}, not {other.names}.")
        for name, ours, theirs in zip(self.names, self.shapes, other.shapes, strict=True):
            if ours != theirs:
                raise ValueError(f"Parameter {name!r} has shape {ours}, not {theirs}.")
        if self.constraint is not constraints.real and not np.all(self.constraint(value)):
            raise ValueError(
                f"The value for {self.site!r} breaks its constraint, {self.constraint}."
            )

    def flatten(self, value: Any) -> Arrays:
        if self.constraint is not constraints.real:
            value = biject_to(self.constraint).inv(jnp.asarray(value))
        leaves = [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(value)]
        return dict(zip(self.names, leaves, strict=True))

    def build(self, arrays: Arrays) -> Any:
        leaves = [
            arrays[name] if kind is None else jax.random.wrap_key_data(arrays[name], impl=kind)
            for name, kind in zip(self.names, self.key_kinds, strict=True)
        ]
        value = jax.tree.unflatten(self.structure, leaves)
        return value if self.constraint is constraints.real else biject_to(self.constraint)(value)
