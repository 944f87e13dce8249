"""A `Density` as a NumPyro distribution."""

import functools
from typing import Any

import jax
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.util import validate_sample

from ppl_vae.backends.density import Density


class Wrapped(dist.Distribution):
    pytree_aux_fields = ("density",)

    def __init__(self, density: Density) -> None:
        self.density = density
        super().__init__(density.batch_shape, density.event_shape)

    @property
    def support(self) -> Any:
        one = self.density.support(dist.constraints)
        return dist.constraints.independent(one, len(self.event_shape)) if self.event_shape else one

    @property
    def mean(self) -> Array:
        return self.density.mean()

    def sample(self, key: Any, sample_shape: Any = ()) -> Array:
        with numpyro.handlers.block(), numpyro.handlers.seed(rng_seed=key):
            return jax.lax.stop_gradient(self.density.draw((*sample_shape, *self.batch_shape)))

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return self.density.log_prob(value)


@functools.cache
def _named(name: str) -> type:
    return type(name, (Wrapped,), {})


def distribution(density: Density) -> Any:
    return _named(type(density).__name__)(density)
