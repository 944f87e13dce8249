"""Tracing a function once, and checking the trace against the function."""

import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_leaves,
    tree_leaves_with_path,
    tree_unflatten,
)

from ppl_vae.backends.protocol import Program
from ppl_vae.backends.pyro import fusion
from ppl_vae.backends.pyro.graph import comes_from_the_host, fold_constants, merge_repeats
from ppl_vae.backends.pyro.onednn import with_onednn
from ppl_vae.backends.pyro.transforms import forked, generators, reseed
from ppl_vae.backends.reachable import python_state
from ppl_vae.errors import EagerWarning

# Kernels that add in a varying order keep even two eager runs from being equal on a GPU.
TOLERANCE = {"cpu": 1e-6, "cuda": 1e-4}
LOOSE_TOLERANCE = 0.03  # another order of sums may flip a ReLU, or the last bit of a bfloat16


# Once glibc has freed a block this large, it keeps smaller ones for reuse. Until then it hands a
# step's arrays back to the system, and faulting them in again can take longer than the step.
torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def _host_state(programs: tuple[Program, ...]) -> list[tuple[str, object]]:
    numpy_state: Any = np.random.get_state()
    return [
        ("Python's random state", random.getstate()),
        ("NumPy's random state", (numpy_state[1].tobytes(), *numpy_state[2:])),
        *python_state(programs, arrays=False),
    ]


def _size(x: Tensor) -> float:
    return x.nan_to_num(0, 0, 0).abs().max().item() if x.is_floating_point() and x.numel() else 0


def first_difference(ours: Any, reference: Any, tolerance: float | None = None) -> str | None:
    """The name of the first tensor on which two results disagree."""
    pairs = [tree_leaves_with_path(result) for result in (ours, reference)]
    if [path for path, _ in pairs[0]] != [path for path, _ in pairs[1]]:
        return "which sites there are"
    largest: dict[Any, float] = {}
    for path, x in pairs[1]:
        largest[path[:-1]] = max(largest.get(path[:-1], 0), _size(x))
    for (path, x), (_, y) in zip(*pairs, strict=True):
        # Some gradients, such as a bias's before BatchNorm, are nothing but rounding.
        size = max(_size(y), 0.01 * largest[path[:-1]]) if _size(y) else 0
        room = (tolerance or TOLERANCE[y.device.type]) * size
        if x.shape != y.shape or not torch.allclose(x, y, rtol=0, atol=room, equal_nan=True):
            return keystr(path[-1:]) or "the result"
    return None


def without(speedup: str, reason: object) -> None:
    first_line = str(reason).partition("\n")[0]
    warnings.warn(f"Running without {speedup}: {first_line}.", EagerWarning, stacklevel=3)


def apart(x: Tensor) -> Tensor:
    """Other values to trace on than the check's, so that any frozen into the trace show."""
    if x.ndim == 0 and x.is_floating_point():
        return 0.75 * x + 0.13
    return x.roll(1, 0) if x.ndim and x.is_contiguous() else x.clone()


class Traced:
    """A pure function of tensors, run as one graph for as long as that gives the same result."""

    def __init__(
        self, fn: Callable[..., Any], programs: tuple[Program, ...], device: torch.device
    ) -> None:
        self.fn, self.programs, self.device = fn, programs, device
        self.graph: Callable[..., Any] | None = None
        self.fused = False
        self.why_eager = "it was not traced"

    def __call__(self, *inputs: Any) -> Any:
        return self.replay(self.tuned, inputs) if self.graph else self.fn(*inputs)

    def replay(self, graph: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        leaves = [x.detach() for x in tree_leaves(inputs)]
        with torch.enable_grad():  # or an LSTM's kernel keeps nothing for its backward pass
            return tree_unflatten(graph(*leaves), self.output_spec)

    def trace(self, *inputs: Any, fn: Callable[..., Any] | None = None) -> None:
        """`fn` is a version of the function to trace in its place."""
        leaves, input_spec = tree_flatten(inputs)

        def flat(*leaves: Tensor) -> list[Tensor]:
            result = (fn or self.fn)(*tree_unflatten(leaves, input_spec))
            outputs, self.output_spec = tree_flatten(result)
            return outputs

        before = _host_state(self.programs)
        try:
            graph = fold_constants(merge_repeats(make_fx(flat)(*leaves)))
        except Exception as error:
            self.fn(*inputs)  # an error of the program's own is raised as it is
            return self.give_up(f"it cannot be traced ({_first_sentence(error)})")
        for old, new in zip(before, _host_state(self.programs), strict=False):
            if old != new:
                return self.give_up(f"it changes {old[0]}, and a trace would freeze that")
        self.module = with_onednn(graph)
        self.graph, self.tuned = graph.forward, self.module.forward

    def repays_fusing(self, calls: float) -> bool:
        return self.graph is not None and fusion.repays(self.module, self.device, calls)

    def fuse(self, *inputs: Any) -> None:
        """Go over to compiled kernels, if they can be built and give the graph's result."""
        if self.graph is None:
            return
        compiled = fusion.fused(self.module)
        try:
            where = self.difference(lambda *inputs: self.replay(compiled, inputs), *inputs)
            fault = where and f"they disagree with the trace on {where}"
        except Exception as error:  # as on a machine without a C++ compiler
            fault = _first_sentence(error)
        if fault:
            without("fused kernels", fault)
        else:
            self.tuned, self.fused = compiled, True

    def difference(self, other: Callable[..., Any], *inputs: Any) -> str | None:
        """Where another way to run the graph departs from it by more than rounding."""
        results = (self.repeatably(fn, *inputs) for fn in (other, self))
        return first_difference(next(results), next(results), LOOSE_TOLERANCE)

    def can_be_captured(self) -> bool:
        """A CUDA graph would freeze a number on the host, which only a constant can bear."""
        if self.graph is None or self.device.type != "cuda":
            return False
        if frozen := any(map(comes_from_the_host, self.module.graph.nodes)):
            without("a CUDA graph", "the programs read a tensor that is on the CPU")
        return not frozen

    def repeatably(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        """Call `fn` on the same noise each time, and leave the generators where they were."""
        with forked(self.device):
            reseed(self.device, generators(self.device)[-1].initial_seed())
            return fn(*inputs)

    def confirm(self, *inputs: Any) -> bool:
        """Compare the graph with the function on the same noise; drop it if they differ."""
        if self.graph is None:
            return True
        eager = self.repeatably(self.fn, *inputs)
        try:
            where = first_difference(self.repeatably(self.replay, self.graph, inputs), eager)
        except Exception as error:
            self.give_up(f"its trace does not run ({_first_sentence(error)})")
            return False
        if where:
            self.give_up(
                f"its trace and a plain run disagree on {where}, so it reads something that "
                "changes outside torch"
            )
        return where is None

    def give_up(self, reason: str) -> None:
        self.graph, self.fused, self.why_eager = None, False, reason
        warnings.warn(
            f"Running the program eagerly, which is slower: {reason}.", EagerWarning, stacklevel=2
        )


def _first_sentence(error: Exception) -> str:
    text = str(error)
    if "_local_scalar_dense" in text or "data-dependent" in text:
        return "it reads a tensor's value, as an `if`, `.item()` or a stock ELBO does"
    return f"{type(error).__name__}: {text.partition(chr(10))[0][:200]}"
