"""The training loop on torch: a traced step, replayed as a CUDA graph on a GPU."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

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
from ppl_vae.backends.pyro.optimizers import Native
from ppl_vae.backends.pyro.traced import Traced, first_difference
from ppl_vae.backends.pyro.transforms import isolated, reseed
from ppl_vae.backends.team import Team
from ppl_vae.errors import EagerWarning


def _gradient_of(loss: Loss) -> Gradient:
    def gradient(weights: Arrays, *inputs: Any) -> tuple[Arrays, Any]:
        with torch.enable_grad():
            value, outputs = loss(weights, *inputs)
            found = torch.autograd.grad(value, list(weights.values()), materialize_grads=True)
        return dict(zip(weights, map(_laid_out, found, weights.values()), strict=True)), outputs

    return gradient


def _laid_out(gradient: Tensor, weight: Tensor) -> Tensor:
    """The fused optimizer walks a weight and its gradient in memory order."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)


class PyroEngine:
    """See `protocol.Engine`. The state's tensors are updated in place, so a graph can hold them."""

    def __init__(
        self,
        loss: Loss,
        make_step: Callable[[Gradient], Step],
        state: State,
        programs: tuple[Program, ...],
        fast: bool,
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
        self.to_trace = fast
        self.cuda_graph: Any = None
        self.names: list[str] = []

    @property
    def mode(self) -> str:
        if self.gradient.graph is None:
            return f"eager, because {self.gradient.why_eager}"
        return "CUDA graph" if self.cuda_graph else "traced"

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
            saved = self.snapshot() if self.gradient.graph or self.team.size > 1 else None
            metrics = self.take(steps, tick)
            if self.team.any(not self.with_inputs(self.gradient.confirm, *steps[-1])):
                self.cuda_graph = None
                self.restore(saved)
                metrics = self.take(steps, tick)
        return dict(zip(self.names, metrics.numpy(force=True).T, strict=True))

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
            for name in ours:
                ours[name].copy_(new[name])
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
        alone_on_gpu = self.device.type == "cuda" and self.team.size == 1
        if self.gradient.graph and alone_on_gpu and not self.native_optimizers():
            saved, inputs = self.snapshot(), (rows, row_mask, rates)

            def metrics_of(step: Callable[..., Tensor]) -> Tensor:
                self.restore(saved)
                reseed(self.device, self.seed)
                return step(*inputs)

            try:
                self.capture(*inputs)
                differ = first_difference([metrics_of(self.replay)], [metrics_of(self.advance)])
                fault = differ and "its replay gives another loss"
            except RuntimeError as error:  # some kernels read the host
                fault = str(error).partition("\n")[0]
            self.restore(saved)
            if fault:
                self.cuda_graph = None
                warnings.warn(f"Running without a CUDA graph: {fault}.", EagerWarning, stacklevel=2)

    def capture(self, *inputs: Tensor) -> None:
        self.inputs = [x.clone() for x in inputs]
        with torch.cuda.device(self.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries must set themselves up before a capture
                for _ in range(3):
                    self.advance(*self.inputs)
            torch.cuda.current_stream().wait_stream(stream)
            self.cuda_graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.cuda_graph):
                self.output = self.advance(*self.inputs)

    def replay(self, *inputs: Tensor) -> Tensor:
        for held, new in zip(self.inputs, inputs, strict=True):
            held.copy_(new)
        self.cuda_graph.replay()
        return self.output.clone()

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
