"""The NumPyro back end, on jax."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ppl_vae.backends.calculus import Calculus
from ppl_vae.backends.numpyro import density, kernels, modules, sites, stock, team, transforms
from ppl_vae.backends.numpyro.calculus import NumPyroCalculus
from ppl_vae.backends.numpyro.engine import NumPyroEngine
from ppl_vae.backends.numpyro.optimizers import make_optimizer
from ppl_vae.backends.numpyro.rewrites import in_bf16
from ppl_vae.backends.numpyro.store import NumPyroStore
from ppl_vae.backends.protocol import Array, Backend
from ppl_vae.backends.site import DIVERGENCE, PENALTY, RECORD, refuse_outer_handler


class NumPyroBackend:
    name = "numpyro"
    xp: Any = jnp
    dist: Any = dist
    nn: Any = kernels
    calculus: Calculus = NumPyroCalculus()

    sample = staticmethod(numpyro.sample)
    plate = staticmethod(numpyro.plate)
    factor = staticmethod(numpyro.factor)
    deterministic = staticmethod(numpyro.deterministic)
    stop_gradient = staticmethod(jax.lax.stop_gradient)
    asarray = staticmethod(jax.device_put)
    distribution = staticmethod(density.distribution)
    loop = staticmethod(transforms.loop)
    rescore = staticmethod(sites.rescore)
    closed_form_kl = staticmethod(sites.closed_form_kl)
    point_estimate = staticmethod(sites.point_estimate)
    vectorize = staticmethod(transforms.vectorize)
    in_bf16 = staticmethod(in_bf16)
    lgamma = staticmethod(jax.lax.lgamma)
    scan = staticmethod(transforms.scan)
    join = staticmethod(team.join)
    compile = staticmethod(transforms.compile)
    sketch = staticmethod(transforms.sketch)
    usage = staticmethod(transforms.usage)
    store = staticmethod(NumPyroStore)
    optimizer = staticmethod(make_optimizer)
    engine = staticmethod(NumPyroEngine)
    stock_elbo = staticmethod(stock.describe)

    def param(self, name: str, init: np.ndarray) -> Array:
        return jnp.asarray(numpyro.param(name, init))

    def module(self, name: str, net: Any) -> Any:
        if hasattr(net, "bind_weights"):
            return net.bind_weights(self, name)
        return modules.register(name, net)

    def penalty(self, name: str, cost: Array, in_guide: bool = False) -> None:
        _factor(name, cost if in_guide else -cost, PENALTY)

    def divergence(self, name: str, kl: Array) -> None:
        _factor(name, -kl, DIVERGENCE)

    def state(self, name: str, init: dict[str, np.ndarray]) -> dict[str, Array]:
        held = numpyro.primitives.mutable(name, dict(init))
        held.update({key: jnp.asarray(x) for key, x in held.items()})
        return held

    def record(self, name: str, value: Array) -> None:
        numpyro.deterministic(RECORD + name, jax.lax.stop_gradient(value))

    def in_tf32(self) -> Any:
        return jax.default_matmul_precision("default")

    def mask(self, mask: Array) -> Any:
        return numpyro.handlers.mask(mask=mask)

    def to_numpy(self, tree: Any) -> Any:
        return jax.tree.map(np.array, tree)

    def describe(self, device: Any) -> str:
        return str(device.device_kind)

    def memory(self, device: Any) -> int | None:
        facts = None if device.platform == "cpu" else device.memory_stats()
        return facts and facts["bytes_limit"] - facts["bytes_in_use"]

    def concrete(self, array: Array) -> np.ndarray | None:
        return None if isinstance(array, jax.core.Tracer) else np.asarray(array)

    def script_seed(self) -> int:
        return 0  # the script passes its own weights

    def outside_trace(self) -> Any:
        return transforms.outside_trace()

    def in_script(self, key: Any) -> Any:
        for handler in numpyro.primitives._PYRO_STACK:
            refuse_outer_handler(handler)
        return transforms.seeded(key)

    def uniform(self, like: Array) -> Array:
        return jax.random.uniform(numpyro.prng_key(), like.shape, like.dtype)

    def normal(self, like: Array) -> Array:
        return jax.random.normal(numpyro.prng_key(), like.shape, like.dtype)


def _factor(name: str, log_factor: Array, infer: dict[str, bool]) -> None:
    unit = dist.Unit(log_factor)
    numpyro.sample(name, unit, obs=unit.sample(None), infer=dict(infer))


def backend() -> Backend:
    # Or jax would take three quarters of a GPU on its first use, and leave torch the rest.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return NumPyroBackend()
