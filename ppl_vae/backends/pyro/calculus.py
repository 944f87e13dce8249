"""Gradients, loops and distribution surgery in torch; see `calculus.Calculus`."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import array_api_compat.torch as xp
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from ppl_vae.backends.calculus import Classes, Move, Warp, innermost, rebuilt
from ppl_vae.backends.pyro.sites import WRAPPERS, OutOfPlaceNoise
from ppl_vae.backends.pyro.traced import Traced, apart
from ppl_vae.backends.site import Site, base_of, unwrap

stock = torch.distributions


class _Staged:
    """Traces a function once for each set of shapes, which takes Pyro's handlers out of it."""

    def __init__(
        self, fn: Callable[..., Any], programs: Any, device: torch.device, calls: int = 0
    ) -> None:
        self.fn, self.programs, self.device, self.calls = fn, programs, device, calls
        self.traces: dict[Any, Traced] = {}

    def __call__(self, *inputs: Any) -> Any:
        key = tuple((x.shape, x.dtype) for x in tree_leaves(inputs))
        if key not in self.traces:
            traced = Traced(self.fn, self.programs, self.device)
            traced.repeatably(traced.trace, *tree_map(apart, inputs))
            if traced.confirm(*inputs) and traced.repays_fusing(self.calls):
                traced.fuse(*inputs)
            self.traces[key] = traced
        return self.traces[key](*inputs)


class Flow(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real_vector,
        "scale": constraints.independent(constraints.positive, 1),
        "context": constraints.real_vector,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, context: Tensor, warp: Warp) -> None:
        self.loc, self.scale, self.context, self.warp = loc, scale, context, warp
        super().__init__(loc.shape[:-1], loc.shape[-1:])

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = torch.randn(self.shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + self.scale * self.warp.forward(noise, self.context)

    def log_prob(self, value: Tensor) -> Tensor:
        noise, log_det = self.warp.inverse((value - self.loc) / self.scale, self.context)
        return log_det - (noise**2 / 2 + self.scale.log() + math.log(2 * math.pi) / 2).sum(-1)


class PyroCalculus:
    staged = staticmethod(_Staged)
    flow = staticmethod(Flow)

    def repeat(self, times: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
        for index in range(times):
            state = body(index, state)
        return state

    def gradient(self, fn: Callable[[Any], tuple[Tensor, Any]], at: Any) -> tuple[Any, Any]:
        with torch.enable_grad():
            leaves, structure = tree_flatten(tree_map(lambda x: x.detach().requires_grad_(), at))
            value, others = fn(tree_unflatten(leaves, structure))
            found = torch.autograd.grad(value, leaves, materialize_grads=True)
        return tree_unflatten(list(found), structure), tree_map(Tensor.detach, others)

    def draw(self, distribution: Any) -> Tensor:
        with OutOfPlaceNoise():
            return distribution.rsample() if distribution.has_rsample else distribution.sample()

    def classes(self, base: Any) -> Classes | None:
        if isinstance(base, stock.Bernoulli):
            return Classes(2)
        if isinstance(base, stock.Categorical | stock.OneHotCategorical):
            return Classes(base.param_shape[-1], isinstance(base, stock.OneHotCategorical))
        return None

    def is_real(self, base: Any) -> bool:
        return innermost(base.support) is constraints.real

    def bijection(self, distribution: Any) -> Any:
        return biject_to(innermost(base_of(distribution, WRAPPERS).support))

    def shifted(self, distribution: Any, move: Move) -> Any:
        site = unwrap(Site("", "latent", None, distribution), WRAPPERS)
        base, units = site.base, site.shape[: len(distribution.batch_shape) + site.unit_dims]
        if type(base) not in (dist.TransformedDistribution, stock.TransformedDistribution):
            return rebuilt(xp, base, units, move, transform_to)
        inner = self.shifted(base.base_dist.expand(units), move)
        inner = stock.Independent(inner, len(inner.batch_shape) - len(units))
        return dist.TransformedDistribution(inner, base.transforms)
