"""The ways to train a workload in jax. Each takes a task, and returns the loop to be timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from measure import Lap, fit_with
from workloads import NORM_GROUPS, Task, programs

import ppl_vae as pv

Train = Callable[[Lap], object]


@dataclass
class Net:
    held: dict[str, Any]
    operand: Any
    """The dtype of the products."""

    def linear(self, name: str, x: Any) -> Any:
        product = x.astype(self.operand) @ self.held[name].astype(self.operand)
        return product + self.held[f"{name}_bias"]

    def conv(self, name: str, x: Any, stride: int = 1) -> Any:
        operands = (array.astype(self.operand) for array in (x, self.held[name]))
        axes, padding = ("NHWC", "HWIO", "NHWC"), [(1, 1)] * 2
        out = jax.lax.conv_general_dilated(*operands, (stride,) * 2, padding, None, None, axes)
        return out + self.held[f"{name}_bias"]

    def norm(self, name: str, x: Any) -> Any:
        groups = jax.nn.standardize(x.reshape(*x.shape[:3], NORM_GROUPS, -1), (1, 2, 4))
        return groups.reshape(x.shape) * self.held[name] + self.held[f"{name}_bias"]

    def act(self, name: str, x: Any) -> Any:
        return jnp.exp(x) if name == "exp" else getattr(jax.nn, name)(x)

    def zeros(self, *shape: int) -> Any:
        return jnp.zeros(shape)


def numpyro_programs(workload: Any, bf16: bool = False) -> tuple[Any, Any]:
    starts = {name: np.moveaxis(x, 0, -1).copy() for name, x in workload.weights().items()}

    def net(side: str) -> Net:
        held = {
            n: jnp.asarray(numpyro.param(n, x)) for n, x in starts.items() if n.startswith(side)
        }
        return Net(held, jnp.bfloat16 if bf16 else jnp.float32)

    return programs(workload, numpyro, numpyro.distributions, net)


def svi_loop(task: Task, data: np.ndarray, make_svi: Callable[[], Any], scan: bool) -> Train:
    images, rng = jnp.asarray(data), np.random.default_rng(0)

    def train(lap: Lap) -> None:
        svi = make_svi()
        state = svi.init(jax.random.key(0), images[: task.batch])
        update = jax.jit(lambda state, images, rows: svi.update(state, images[rows]))

        @jax.jit
        def epoch(state: Any, images: Any, order: Any) -> Any:
            return jax.lax.scan(lambda state, rows: update(state, images, rows), state, order)

        for _ in range(task.epochs):
            order, losses = rng.permutation(len(images)).reshape(-1, task.batch), []
            if scan:
                state, losses = epoch(state, images, order)
            for rows in () if scan else order:
                state, loss = update(state, images, rows)
                losses.append(loss)
            lap(np.mean(losses) / task.batch)

    return train


def svi(task: Task, scan: bool, bf16: bool = False) -> Train:
    """A scan runs without validation."""
    numpyro.enable_validation(not scan)

    def make_svi() -> Any:
        adam, elbo = numpyro.optim.Adam(task.lr), numpyro.infer.Trace_ELBO()
        return numpyro.infer.SVI(*numpyro_programs(task.workload, bf16), adam, elbo)

    return svi_loop(task, task.data(), make_svi, scan)


def our_vae(workload: Any, device: str) -> pv.VAE:
    return pv.VAE(*numpyro_programs(workload), backend="numpyro")


def fit(task: Task, objective: Any = None, **options: Any) -> Train:
    data, options = task.data(), task.options() | options
    return lambda lap: fit_with(
        lap, our_vae(task.workload, task.device), data, objective, **options
    )
