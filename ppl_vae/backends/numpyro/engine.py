"""The training loop on jax: many steps in one compiled call."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_vae.backends.numpyro.options import TRAINING, where_known
from ppl_vae.backends.numpyro.rewrites import rewritten
from ppl_vae.backends.numpyro.team import AXIS, OWN, SAME, Sharded
from ppl_vae.backends.numpyro.transforms import seeded
from ppl_vae.backends.protocol import (
    Arrays,
    Batch,
    Effort,
    Gradient,
    Loss,
    Plan,
    Program,
    State,
    Step,
)
from ppl_vae.backends.team import Team

SECONDS_BETWEEN_TICKS = 2  # each call maps its working memory anew


class NumPyroEngine:
    """See `protocol.Engine`. The number of steps is an input, so the loop compiles once."""

    held: State
    """The state, with a copy on each device of the team."""

    def __init__(
        self,
        loss: Loss,
        make_step: Callable[[Gradient], Step],
        state: State,
        programs: tuple[Program, ...],
        effort: Effort,
        team: Team,
        rows: int,
    ) -> None:
        self.device, self.team = state.counter.device, team if isinstance(team, Sharded) else None
        self.fast = fast = effort.fast
        if self.team and not fast:
            raise ValueError("Sharded steps are compiled. Debug with fast=False on one device.")
        held = jax.device_put(state._replace(seed=np.uint32(state.seed)), self.device)  # type: ignore[arg-type]
        self.restore(held)
        self.chunk = 256 if self.device.platform == "cpu" else 2048
        self.mode = "compiled" if fast else "eager, because fast=False"
        self.step = self.seeded_step(make_step(jax.grad(loss, has_aux=True)))
        steps = self.team.on_each(self.steps) if self.team else self.steps
        self.loop = jax.jit(steps, compiler_options=where_known(TRAINING, self.device))
        self.stride, self.longest_stride = 1, self.chunk

    @property
    def state(self) -> State:
        return self.local(self.held)

    def local(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.addressable_data(0), tree) if self.team else tree

    def load(self, data: Batch) -> None:
        self.data = self.team.copied(data, OWN) if self.team else data

    def seeded_step(self, step: Step) -> Callable[..., tuple[State, Arrays]]:
        def one(state: State, data: Batch, inputs: Plan) -> tuple[State, Arrays]:
            batch = tuple(array.at[inputs.rows].get(mode="promise_in_bounds") for array in data)
            key = jax.random.fold_in(jax.random.key(state.seed), state.counter)
            with seeded(jax.random.fold_in(key, jax.lax.axis_index(AXIS)) if self.team else key):
                return step(state, batch, inputs.row_mask, inputs.rates)

        return one

    def steps(self, state: State, data: Batch, plan: Plan, start: Any, stop: Any) -> Any:
        def inputs(index: Any) -> Plan:
            return Plan(*(array[index] for array in plan))

        def body(index: Any, carry: tuple[State, Any]) -> tuple[State, Any]:
            state, metrics = step(carry[0], data, inputs(index))
            return state, carry[1].at[index].set(jnp.stack([metrics[name] for name in self.names]))

        with jax.disable_jit(False):
            step, shapes, loops = rewritten(self.step, self.device.platform, state, data, inputs(0))
        step, self.names = step if self.fast else self.step, list(shapes[1])
        carry = (state, jnp.zeros((self.chunk, len(self.names))))
        if not loops:
            self.longest_stride = 1
            return body(start, carry)
        return jax.lax.fori_loop(start, stop, body, carry)

    def run(self, plan: Plan, tick: Callable[[int], object]) -> dict[str, np.ndarray]:
        count, done, metrics = len(plan.rows), 0, []
        padded = Plan(*(np.pad(x, [(0, self.chunk - count), (0, 0)]) for x in plan))
        padded = self.team.split(padded) if self.team else jax.device_put(padded, self.device)
        while done < count:
            stop, started = min(count, done + self.stride), time.perf_counter()
            with jax.disable_jit(not self.fast):
                self.held, table = self.loop(self.held, self.data, padded, done, stop)
            tick(stop)  # the caller reads ahead while the steps run
            metrics.append(np.asarray(self.local(table))[done:stop])
            # Where the loop pauses changes the progress bar, and no result.
            pace = (stop - done) / (time.perf_counter() - started)
            stride = self.chunk if self.team else int(pace * SECONDS_BETWEEN_TICKS)
            self.stride, done = min(max(1, stride), self.longest_stride), stop
        return dict(zip(self.names, np.concatenate(metrics).T, strict=True))

    def skip(self) -> None:
        self.restore(self.state._replace(counter=self.state.counter + 1))

    def snapshot(self) -> State:
        return self.state

    def restore(self, snapshot: State) -> None:
        self.held = self.team.copied(snapshot, SAME) if self.team else snapshot
