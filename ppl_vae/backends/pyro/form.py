"""One trace of a script's loss and gradients, for arguments of one form."""

import math
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ppl_vae.backends.protocol import Arrays
from ppl_vae.backends.pyro.optimizers import step_together
from ppl_vae.backends.pyro.replay import Replayed
from ppl_vae.backends.pyro.store import PyroStore
from ppl_vae.backends.pyro.traced import Traced, apart, without
from ppl_vae.backends.reachable import Watch
from ppl_vae.backends.stepper import ScriptLoss

STEPS_BETWEEN_CHECKS = 256
Inputs = tuple[Arrays, Arrays, list[Tensor]]


class NoReads(TorchFunctionMode):
    """make_fx would freeze these without a word, and one batch is too little to show it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        packs = func in (torch.tensor, torch.as_tensor) and args and not torch.is_tensor(args[0])
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__) or (
            packs and any(map(torch.is_tensor, tree_leaves(args[0])))
        ):
            raise RuntimeError(f"{func.__name__} is data-dependent")
        return func(*args, **(kwargs or {}))


class Form:
    """`leaves` are the flat arguments. The floats among them that are `varying` become inputs."""

    def __init__(
        self, script: ScriptLoss, sources: tuple[Any, ...], leaves: list[Any], structure: Any,
        varying: Collection[int],
    ) -> None:  # fmt: skip
        self.store = cast(PyroStore, script.store)
        self.trained, self.steps = script.trained.intersection(self.store.sites.used), 0
        self.places = [i for i, x in enumerate(leaves) if torch.is_tensor(x) or i in varying]
        self.zeros: dict[str, tuple[Tensor, int]] = {}
        fixed = {i: None if i in self.places else x for i, x in enumerate(leaves)}

        def gradient(weights: Arrays, buffers: Arrays, given: list[Any]) -> Any:
            arguments = fixed | dict(zip(self.places, given, strict=True))
            with torch.enable_grad():
                loss, buffers = script.loss(*tree_unflatten(arguments.values(), structure))
                found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
            gradients = {n: x for n, x in zip(weights, found, strict=True) if x is not None}
            return {"loss": loss.detach()}, gradients, buffers

        def on_floats(weights: Arrays, buffers: Arrays, given: list[Tensor]) -> Any:
            pairs = zip(self.places, given, strict=True)
            return gradient(weights, buffers, [x.item() if i in varying else x for i, x in pairs])

        # The trace is checked against the programs as the script calls them.
        self.traced, inputs = Traced(on_floats, sources, self.store.device), self.inputs(leaves)
        others = *inputs[:2], list(map(apart, inputs[2]))
        self.traced.repeatably(lambda: self.traced.trace(*others, fn=_without_reads(gradient)))
        self.traced.confirm(*inputs)
        self.capture(inputs)
        self.watch = Watch(sources)

    def inputs(self, leaves: list[Any]) -> Inputs:
        store, given = self.store, (leaves[place] for place in self.places)
        tensors = [x.contiguous() if torch.is_tensor(x) else store.place(x) for x in given]
        return store.weights, store.buffers, tensors

    def capture(self, inputs: Inputs) -> None:
        self.call: Callable[..., Any] = self.traced
        if not self.traced.can_be_captured():
            return
        held, structure = tree_flatten((*inputs[:2], [x.clone() for x in inputs[2]]))

        def flat(*leaves: Tensor) -> Any:
            return self.traced(*tree_unflatten(leaves, structure))

        try:
            replayed = self.traced.repeatably(Replayed, flat, [x.detach() for x in held])
            self.call = lambda *inputs: replayed(*(x.detach() for x in tree_leaves(inputs)))
            fault = self.traced.difference(self.call, *inputs) and "its replay gives another result"
        except RuntimeError as error:  # some kernels read the host
            fault = str(error)
        if fault:
            self.call = self.traced
            without("a CUDA graph", fault)

    def step(self, leaves: list[Any], optim: Any) -> float | None:
        """The loss, or None if nothing was done, and a stock step must take over."""
        inputs, self.steps = self.inputs(leaves), self.steps + 1
        if self.steps % STEPS_BETWEEN_CHECKS == 0 and self.traced.confirm(*inputs):
            due = self.traced.repays_fusing(self.steps)
            if due and not self.traced.repays_fusing(self.steps - STEPS_BETWEEN_CHECKS):
                self.traced.fuse(*inputs)
                self.capture(inputs)
        if self.traced.graph is None:
            return None
        result, gradients, buffers = self.call(*inputs)
        loss = result["loss"].item()
        if not math.isfinite(loss):  # Pyro's validation names the cause
            return None
        self.store.assign(buffers)
        self.update(inputs[0], gradients, optim)
        return loss

    def update(self, weights: Arrays, gradients: Arrays, optim: Any) -> None:
        """As in Pyro, gradients add to `grad`, and a weight that has been stepped keeps zeros."""
        ours = {}
        for name, weight in weights.items():
            gradient, held = gradients.get(name), weight.grad
            zeros, version = self.zeros.get(name, (None, 0))
            if held is not None and not (held is zeros and held._version == version):
                gradient = held.clone() if gradient is None else held + gradient
            elif gradient is None and (gradient := held) is None:
                continue
            if name not in self.trained:  # for an optimizer of the script's own
                weight.grad = gradient.clone()
                continue
            ours[weight] = gradient
            if held is None or held is not zeros or held._version != version:
                weight.grad = zeros = torch.zeros_like(weight)
                self.zeros[name] = zeros, zeros._version
        step_together(optim, ours)


def _without_reads(fn: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*inputs: Any) -> Any:
        with NoReads():
            return fn(*inputs)

    return guarded
