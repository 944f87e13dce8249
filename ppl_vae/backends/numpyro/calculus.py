"""Gradients, loops and distribution surgery in jax; see `calculus.Calculus`."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints

from ppl_vae.backends.calculus import Classes, Move, Warp, innermost, rebuilt
from ppl_vae.backends.numpyro.sites import CATEGORICAL, WRAPPERS
from ppl_vae.backends.numpyro.transforms import loop
from ppl_vae.backends.site import Site, base_of, unwrap


class Flow(dist.Distribution):
    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real_vector,
        "scale": constraints.independent(constraints.positive, 1),
        "context": constraints.real_vector,
    }
    support = constraints.real_vector
    reparametrized_params: ClassVar[list[str]] = ["loc", "scale", "context"]

    def __init__(self, loc: Array, scale: Array, context: Array, warp: Warp) -> None:
        self.loc, self.scale, self.context, self.warp = loc, scale, context, warp
        super().__init__(loc.shape[:-1], loc.shape[-1:])

    def sample(self, key: Any, sample_shape: Any = ()) -> Array:
        noise = jax.random.normal(key, self.shape(sample_shape), self.loc.dtype)
        return self.loc + self.scale * self.warp.forward(noise, self.context)

    def log_prob(self, value: Array) -> Array:
        noise, log_det = self.warp.inverse((value - self.loc) / self.scale, self.context)
        return log_det - (noise**2 / 2 + jnp.log(self.scale) + math.log(2 * math.pi) / 2).sum(-1)


class NumPyroCalculus:
    flow = staticmethod(Flow)
    repeat = staticmethod(loop)

    def staged(
        self, fn: Callable[..., Any], programs: Any, device: Any, calls: int = 0
    ) -> Callable[..., Any]:
        return fn  # the function that calls it is compiled whole

    def gradient(self, fn: Callable[[Any], tuple[Array, Any]], at: Any) -> tuple[Any, Any]:
        return jax.grad(fn, has_aux=True)(at)

    def draw(self, distribution: Any) -> Array:
        value = distribution.sample(numpyro.prng_key())
        return value if distribution.has_rsample else jax.lax.stop_gradient(value)

    def classes(self, base: Any) -> Classes | None:
        if isinstance(base, dist.BernoulliLogits | dist.BernoulliProbs):
            return Classes(2)
        if isinstance(base, CATEGORICAL):
            table = base.logits if isinstance(base, dist.CategoricalLogits) else base.probs
            return Classes(table.shape[-1])
        return None

    def is_real(self, base: Any) -> bool:
        return isinstance(innermost(base.support), type(constraints.real))

    def bijection(self, distribution: Any) -> Any:
        return biject_to(innermost(base_of(distribution, WRAPPERS).support))

    def shifted(self, distribution: Any, move: Move) -> Any:
        site = unwrap(Site("", "latent", None, distribution), WRAPPERS)
        base, units = site.base, site.shape[: len(distribution.batch_shape) + site.unit_dims]
        if type(base) is not dist.TransformedDistribution:
            return rebuilt(jnp, base, units, move, biject_to)
        inner = self.shifted(base.base_dist.expand(units), move)
        inner = inner.to_event(len(inner.batch_shape) - len(units))
        return dist.TransformedDistribution(inner, base.transforms)
