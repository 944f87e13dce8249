"""The training loop on torch: a traced step, replayed as a CUDA graph on a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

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
from ppl_vae.backends.pyro.optimizers import Native, laid_out
from ppl_vae.backends.pyro.replay import Replayed
from ppl_vae.backends.pyro.traced import Traced, first_difference, without
from ppl_vae.backends.pyro.transforms import isolated, reseed
from ppl_vae.backends.reachable import Watch
from ppl_vae.backends.team import Team


def _gradient_of(loss: Loss) -> Gradient:
    def gradient(weights: Arrays, *inputs: Any) -> tuple[Arrays, Any]:
        with torch.enable_grad():
            value, outputs = loss(weights, *inputs)
            found = torch.autograd.grad(value, list(weights.values()), materialize_grads=True)
        return dict(zip(weights, map(laid_out, found, weights.values()), strict=True)), outputs

    return gradient


class PyroEngine:
    """See `protocol.Engine`. The state's tensors are updated in place, so a graph can hold them."""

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
        self.state, self.device, self.team, self.rows = state, state.counter.device, team, rows
        self.data: Batch = ()
        # torch's CPU generator reads 32 bits of a seed, so the ranks start evenly spread in those.
        self.seed = state.seed + team.rank * (2**32 // team.size)
        self.chunk = 2048 if self.device.type == "cuda" else 256
        self.gradient = Traced(_gradient_of(loss), programs, self.device)
        self.gradient.why_eager = "fast=False"
        self.step = make_step(self.gradient)
        self.to_trace, self.effort = effort.fast, effort
        self.cuda_graph: Any = None
        self.names: list[str] = []
        self.unchecked = 0
        self.watch: Watch | None = None

    @property
    def mode(self) -> str:
        if self.gradient.graph is None:
            return f"eager, because {self.gradient.why_eager}"
        how = "CUDA graph" if self.cuda_graph else "traced"
        return f"{how}, fused" if self.gradient.fused else how

    def load(self, data: Batch) -> None:
        if self.cuda_graph:
            for held, new in zip(self.data, data, strict=True):
                held.copy_(new)
        else:
            self.data = data

    def run(self, plan: Plan, tick: Callable[[int], object]) -> dict[str, np.ndarray]:
        steps = list(zip(*(torch.as_tensor(x, device=self.device) for x in plan), strict=True))
        with isolated(self.device, self.seed), torch.no_grad():
            if self.to_trace:
                self.to_trace = False
                self.prepare(*steps[0])
            check = self.team.any(self.check_is_due(len(steps)))
            saved = self.snapshot() if check else None
            metrics = self.take(steps, tick)
            if check and self.team.any(not self.with_inputs(self.gradient.confirm, *steps[-1])):
                self.cuda_graph = None
                self.restore(saved)
                metrics = self.take(steps, tick)
        return dict(zip(self.names, metrics.numpy(force=True).T, strict=True))

    def check_is_due(self, steps: int) -> bool:
        """A check costs several steps, so short stretches share one while Python stands still."""
        self.unchecked += steps
        last = int(self.state.counter) + steps >= self.effort.last_step
        calm = self.unchecked < self.chunk and not last and self.watch and not self.watch.change()
        if self.gradient.graph is None or calm:
            return False
        self.unchecked, self.watch = 0, Watch(self.gradient.programs)
        return True

    def take(self, steps: list[tuple[Tensor, ...]], tick: Callable[[int], object]) -> Tensor:
        seed, metrics = self.seed + int(self.state.counter), []
        for done, inputs in enumerate(steps):
            reseed(self.device, seed + done)
            metrics.append(self.replay(*inputs) if self.cuda_graph else self.advance(*inputs))
            tick(done + 1)
        return torch.stack(metrics)

    def gather(self, rows: Tensor) -> Batch:
        return tuple(array.index_select(0, rows) for array in self.data)

    def advance(self, rows: Tensor, row_mask: Tensor, rates: Tensor) -> Tensor:
        state, metrics = self.step(self.state, self.gather(rows), row_mask, rates)
        for ours, new in (
            (self.state.buffers, state.buffers),
            (self.state.averages, state.averages),
        ):
            if ours:
                torch._foreach_copy_(list(ours.values()), [new[name] for name in ours])
        self.state.counter.copy_(state.counter)
        self.names = self.names or list(metrics)
        return torch.stack([metrics[name] for name in self.names])

    def with_inputs(self, fn: Callable[..., Any], rows: Tensor, row_mask: Tensor, _: Tensor) -> Any:
        state, rows, row_mask = self.state, rows[: self.rows], row_mask[: self.rows]
        return fn(state.weights, state.buffers, self.gather(rows), row_mask, state.counter)

    def prepare(self, rows: Tensor, row_mask: Tensor, rates: Tensor) -> None:
        # Trace and check on different rows, so that data frozen into the trace shows.
        self.with_inputs(self.gradient.trace, (rows + 1) % len(self.data[0]), row_mask, rates)
        self.with_inputs(self.gradient.confirm, rows, row_mask, rates)
        fuse, calls = self.effort.fuse, self.effort.calls
        if fuse or (fuse is None and self.gradient.repays_fusing(calls)):
            self.with_inputs(self.gradient.fuse, rows, row_mask, rates)
        if self.team.size == 1 and not self.native_optimizers() and self.gradient.can_be_captured():
            saved, inputs = self.snapshot(), (rows, row_mask, rates)

            def metrics_of(step: Callable[..., Tensor]) -> Tensor:
                self.restore(saved)
                reseed(self.device, self.seed)
                return step(*inputs)

            try:
                self.cuda_graph = Replayed(self.advance, [x.clone() for x in inputs])
                differ = first_difference([metrics_of(self.replay)], [metrics_of(self.advance)])
                fault = differ and "its replay gives another loss"
            except RuntimeError as error:  # some kernels read the host
                fault = str(error)
            self.restore(saved)
            if fault:
                self.cuda_graph = None
                without("a CUDA graph", fault)

    def replay(self, *inputs: Tensor) -> Tensor:
        return self.cuda_graph(*inputs).clone()

    def native_optimizers(self) -> list[Native]:
        return [part for part in tree_leaves(self.state) if isinstance(part, Native)]

    def tensors(self) -> list[Tensor]:
        return [part for part in tree_leaves(self.state) if isinstance(part, Tensor)]

    def skip(self) -> None:
        self.state.counter.add_(1)

    def snapshot(self) -> Any:
        return (
            [tensor.detach().clone() for tensor in self.tensors()],
            [optimizer.snapshot() for optimizer in self.native_optimizers()],
        )

    def restore(self, snapshot: Any) -> None:
        tensors, optimizers = snapshot
        for tensor, saved in zip(self.tensors(), tensors, strict=True):
            tensor.data.copy_(saved)
        for optimizer, saved in zip(self.native_optimizers(), optimizers, strict=True):
            optimizer.restore(saved)
