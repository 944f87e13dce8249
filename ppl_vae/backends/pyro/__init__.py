"""The Pyro back end, on torch."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch.utils._pytree import tree_map_only

from ppl_vae.backends.calculus import Calculus
from ppl_vae.backends.protocol import Array, Backend
from ppl_vae.backends.pyro import density, kernels, loops, params, sites, stock, team, transforms
from ppl_vae.backends.pyro.calculus import PyroCalculus
from ppl_vae.backends.pyro.engine import PyroEngine
from ppl_vae.backends.pyro.optimizers import make_optimizer
from ppl_vae.backends.pyro.precision import InBF16, in_tf32
from ppl_vae.backends.pyro.store import PyroStore
from ppl_vae.backends.site import DIVERGENCE, PENALTY, RECORD, refuse_outer_handler


class PyroBackend:
    name = "pyro"
    xp: Any = xp
    dist: Any = dist
    nn: Any = kernels
    calculus: Calculus = PyroCalculus()

    sample = staticmethod(pyro.sample)
    plate = staticmethod(pyro.plate)
    factor = staticmethod(pyro.factor)
    deterministic = staticmethod(pyro.deterministic)
    state = staticmethod(params.state)
    distribution = staticmethod(density.distribution)
    loop = staticmethod(loops.loop)
    rescore = staticmethod(sites.rescore)
    closed_form_kl = staticmethod(sites.closed_form_kl)
    point_estimate = staticmethod(sites.point_estimate)
    vectorize = staticmethod(transforms.vectorize)
    in_bf16 = staticmethod(InBF16)
    in_tf32 = staticmethod(in_tf32)
    lgamma = staticmethod(torch.lgamma)
    scan = staticmethod(transforms.scan)
    join = staticmethod(team.join)
    compile = staticmethod(transforms.compile)
    usage = staticmethod(transforms.usage)
    store = staticmethod(PyroStore)
    optimizer = staticmethod(make_optimizer)
    engine = staticmethod(PyroEngine)
    stock_elbo = staticmethod(stock.describe)

    def param(self, name: str, init: np.ndarray) -> Array:
        return pyro.param(name, lambda: self.asarray(init, None).clone())

    def module(self, name: str, net: Any) -> Any:
        if hasattr(net, "bind_weights"):
            return net.bind_weights(self, name)
        if not isinstance(net, torch.nn.Module):
            raise TypeError(
                f"On backend='pyro', {name} must be a torch.nn.Module, not {type(net).__name__}. "
                "flax and equinox modules need backend='numpyro'."
            )
        return pyro.module(name, net)

    def penalty(self, name: str, cost: Array, in_guide: bool = False) -> None:
        _factor(name, cost if in_guide else -cost, PENALTY)

    def divergence(self, name: str, kl: Array) -> None:
        _factor(name, -kl, DIVERGENCE)

    def record(self, name: str, value: Array) -> None:
        value, infer = value.detach(), {"_deterministic": True, "is_auxiliary": True}
        pyro.sample(RECORD + name, dist.Delta(value).mask(False), obs=value, infer=infer)

    def mask(self, mask: Array) -> Any:
        return pyro.poutine.mask(mask=mask)

    def asarray(self, array: Any, device: Any) -> Array:
        return transforms.as_tensor(array, device, torch.get_default_dtype())

    def to_numpy(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.numpy(force=True).copy(), tree)

    def describe(self, device: Any) -> str:
        return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)

    def memory(self, device: Any) -> int | None:
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def uniform(self, like: Array) -> Array:
        return torch.rand_like(like)

    def normal(self, like: Array) -> Array:
        return torch.randn_like(like)

    def concrete(self, array: Array) -> np.ndarray:
        return self.to_numpy(torch.as_tensor(array))

    def script_seed(self) -> int:
        return torch.initial_seed() % 2**32

    def outside_trace(self) -> Any:
        return torch.inference_mode(False)

    def in_script(self, key: Any) -> Any:
        for handler in pyro.poutine.runtime._PYRO_STACK:
            refuse_outer_handler(handler)
        return pyro.validation_enabled(False)

    def sketch(self, fn: Callable[..., Any], device: Any, *arrays: Any) -> Any:
        return transforms.compile(fn, device)(0, *arrays)


def _factor(name: str, log_factor: Array, infer: dict[str, bool]) -> None:
    unit = dist.Unit(log_factor, has_rsample=True)
    pyro.sample(name, unit, obs=unit.sample(), infer=dict(infer))


def backend() -> Backend:
    return PyroBackend()
