"""Seeding, vectorizing and analyzing torch functions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ppl_vae.backends.protocol import Arrays, Usage
from ppl_vae.backends.reachable import switched


def as_tensor(array: Any, device: Any, float_dtype: torch.dtype) -> Tensor:
    if isinstance(array, np.ndarray) and not array.flags.carray:  # read-only, or strided
        array = np.array(array, order="C")
    tensor = torch.as_tensor(array, device=device)
    return tensor.to(float_dtype) if tensor.is_floating_point() else tensor


def generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


def reseed(device: torch.device, seed: int) -> None:
    for generator in generators(device):
        generator.manual_seed(seed)


def forked(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def isolated(device: torch.device, seed: int) -> Iterator[None]:
    """Seeded noise, new tensors on `device`, and no validation (each check reads the device)."""
    with ExitStack() as stack:
        stack.enter_context(forked(device))
        stack.enter_context(pyro.validation_enabled(False))
        if device.type != "cpu":
            stack.enter_context(device)
        reseed(device, seed)
        yield


def compile(
    fn: Callable[..., Any], device: torch.device, hasty: bool = False
) -> Callable[..., Any]:
    # TF32 convolutions are torch's default on a GPU, and too coarse for importance weights.
    exact = [
        (flags, "fp32_precision", "ieee")
        for flags in (
            torch.backends.cuda.matmul,
            torch.backends.cudnn.conv,
            torch.backends.cudnn.rnn,
        )
        if device.type == "cuda"
    ]

    def call(seed: int, *arrays: Any) -> Any:
        with isolated(device, seed), torch.no_grad(), switched(exact, setattr):
            return fn(*arrays)

    return call


def vectorize(fn: Callable[[Any], Any], inputs: Any, count: int, noise: str) -> Any:
    def one(index: int) -> Any:
        return fn(tree_map(lambda x: x[index], inputs))

    if count == 1:
        return tree_map(lambda x: x[None], one(0))
    try:
        return torch.func.vmap(lambda _, x: fn(x), randomness=noise)(torch.empty(count), inputs)
    except RuntimeError:
        pass  # vmap lacks recurrent layers, in-place writes and branches on values
    runs = []
    for index in range(count):
        with torch.random.fork_rng(enabled=noise == "same" and index < count - 1):
            runs.append(one(index))
    return tree_map(lambda *xs: torch.stack(xs), *runs)


def scan(body: Callable[[Any, Any], Any], carry: Any, inputs: Any) -> Any:
    outputs = []
    for parts in zip(*inputs, strict=True):
        carry, output = body(carry, parts)
        outputs.append(output)
    return carry, tree_map(lambda *xs: torch.stack(xs).mean(0), *outputs)


def under_vmap() -> bool:
    return torch._C._functorch.maybe_current_level() is not None


def autograd_leaves(outputs: Any) -> dict[int, Tensor]:
    """The tensors that a backward pass from `outputs` would reach, by id."""
    tensors = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad]
    leaves = {id(x): x for x in tensors if x.grad_fn is None}
    stack, seen = [x.grad_fn for x in tensors], set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack.extend(parent for parent, _ in node.next_functions)
            if hasattr(node, "variable"):
                leaves[id(node.variable)] = node.variable
    return leaves


def usage(fn: Callable[..., Any], device: torch.device, weights: Arrays, *arrays: Any) -> Usage:
    with isolated(device, 0), torch.enable_grad():
        before = [generator.get_state() for generator in generators(device)]
        leaves = autograd_leaves(fn(weights, *arrays))
        after = [generator.get_state() for generator in generators(device)]
    used = frozenset(name for name, weight in weights.items() if id(weight) in leaves)
    return Usage(used, noise=not all(map(torch.equal, before, after)))
