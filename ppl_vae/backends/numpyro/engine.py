"""The training loop on jax: many steps in one compiled call."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_vae.backends.numpyro.transforms import contains, seeded
from ppl_vae.backends.protocol import (
    Arrays,
    Batch,
    Gradient,
    Loss,
    Plan,
    Program,
    State,
    Step,
)

SECONDS_BETWEEN_TICKS = 0.5
# XLA renames its options freely, so these are set only on the release where they were measured.
CPU_OPTIONS = {
    "xla_cpu_copy_insertion_use_region_analysis": True,  # update weights without copying them
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",  # products go to Eigen
}


class NumPyroEngine:
    """See `protocol.Engine`. The number of steps is an input, so the loop compiles once."""

    def __init__(
        self,
        loss: Loss,
        make_step: Callable[[Gradient], Step],
        state: State,
        data: Batch,
        programs: tuple[Program, ...],
        fast: bool,
    ) -> None:
        self.data, self.device = data, data[0].device
        self.state = jax.device_put(state._replace(seed=np.uint32(state.seed)), self.device)  # type: ignore[arg-type]
        self.chunk = 256 if self.device.platform == "cpu" else 2048
        self.mode = "compiled" if fast else "eager, because fast=False"
        self.fast = fast
        self.step = jax.jit(self.seeded_step(make_step(jax.grad(loss, has_aux=True))))
        tuned = self.device.platform == "cpu" and jax.__version_info__[:2] == (0, 10)
        self.loop = jax.jit(self.steps, compiler_options=CPU_OPTIONS if tuned else None)
        self.stride, self.longest_stride = 1, self.chunk

    @staticmethod
    def seeded_step(step: Step) -> Callable[..., tuple[State, Arrays]]:
        def one(state: State, data: Batch, inputs: Plan) -> tuple[State, Arrays]:
            batch = tuple(array.at[inputs.rows].get(mode="promise_in_bounds") for array in data)
            with seeded(jax.random.fold_in(jax.random.key(state.seed), state.counter)):
                return step(state, batch, inputs.row_mask, inputs.rates)

        return one

    def steps(self, state: State, data: Batch, plan: Plan, start: Any, stop: Any) -> Any:
        def inputs(index: Any) -> Plan:
            return Plan(*(array[index] for array in plan))

        def body(index: Any, carry: tuple[State, Any]) -> tuple[State, Any]:
            state, metrics = self.step(carry[0], data, inputs(index))
            return state, carry[1].at[index].set(jnp.stack(list(metrics.values())))

        step = self.step.trace(state, data, inputs(start))
        self.names = list(step.out_info[1])
        carry = (state, jnp.zeros((self.chunk, len(self.names))))
        # Inside a loop, XLA's CPU convolutions lose their fast kernels, and take 60 times as long.
        if self.device.platform == "cpu" and contains(step.jaxpr.jaxpr, "conv_general_dilated"):
            self.longest_stride = 1
            return body(start, carry)
        return jax.lax.fori_loop(start, stop, body, carry)

    def run(self, plan: Plan, tick: Callable[[int], object]) -> dict[str, np.ndarray]:
        count, done, metrics = len(plan.rows), 0, []
        padded = Plan(*(np.pad(x, [(0, self.chunk - count), (0, 0)]) for x in plan))
        padded = jax.device_put(padded, self.device)
        while done < count:
            stop, started = min(count, done + self.stride), time.perf_counter()
            with jax.disable_jit(not self.fast):
                self.state, table = self.loop(self.state, self.data, padded, done, stop)
            metrics.append(np.asarray(table)[done:stop])
            # Where the loop pauses changes the progress bar, and no result.
            pace = (stop - done) / (time.perf_counter() - started)
            self.stride = min(max(1, int(pace * SECONDS_BETWEEN_TICKS)), self.longest_stride)
            done = stop
            tick(done)
        return dict(zip(self.names, np.concatenate(metrics).T, strict=True))

    def skip(self) -> None:
        self.state = self.state._replace(counter=self.state.counter + 1)

    def snapshot(self) -> State:
        return self.state

    def restore(self, snapshot: State) -> None:
        self.state = snapshot
