"""Adam, and users' own torch and Pyro optimizers; see `protocol.Optimizer`."""

import copy
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.optim.adam import adam

from ppl_vae.backends.protocol import Arrays, Optimizer


class Adam:
    """One fused kernel with all of its state on the device, so that a CUDA graph can hold it."""

    def init(self, weights: Arrays) -> Any:
        moments = [[torch.zeros_like(x) for x in weights.values()] for _ in range(2)]
        return (*moments, [x.new_zeros((), dtype=torch.float32) for x in weights.values()])

    def update(
        self, weights: Arrays, gradients: Arrays, state: Any, rate: Tensor, active: Tensor | None
    ) -> tuple[Arrays, Any]:
        first, second, steps = state
        adam(
            list(weights.values()), [gradients[name] for name in weights], first, second, [], steps,
            fused=True, capturable=rate.is_cuda, amsgrad=False, maximize=False,
            found_inf=None if active is None else (~active).float(),
            lr=rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0,
        )  # fmt: skip
        return weights, state


class Native:
    """A torch optimizer or a PyroOptim. It keeps its own state, and so stands for it too."""

    def __init__(self, native: Any) -> None:
        self.native = native

    def init(self, weights: Arrays) -> "Native":
        native = self.native
        if not isinstance(native, torch.optim.Optimizer | pyro.optim.PyroOptim):
            native = native(list(weights.values()))
        if isinstance(native, torch.optim.Optimizer):
            held = {id(x) for group in native.param_groups for x in group["params"]}
            missing = [name for name, x in weights.items() if id(x) not in held]
            if missing:
                raise ValueError(
                    f"The optimizer does not hold {missing}. Pass a function of the weights, "
                    "such as optimizer=lambda weights: torch.optim.SGD(weights, lr=0.01)."
                )
        return Native(native)

    def update(
        self, weights: Arrays, gradients: Arrays, state: Any, rate: Tensor, active: Tensor | None
    ) -> tuple[Arrays, Any]:
        if active is None or active:
            state.step(weights, gradients)
        return weights, state

    def step(self, weights: Arrays, gradients: Arrays) -> None:
        for name, weight in weights.items():
            weight.grad = gradients[name].clone()  # optimizers clip in place
        if isinstance(self.native, torch.optim.Optimizer):
            self.native.step()
        else:  # Pyro's per-parameter settings look names up in the store
            with pyro.get_param_store().scope({"params": weights, "constraints": {}}):
                self.native(weights.values())
        for weight in weights.values():
            weight.grad = None

    def parts(self) -> list[torch.optim.Optimizer]:
        if isinstance(self.native, torch.optim.Optimizer):
            return [self.native]
        return list(self.native.optim_objs.values())

    def snapshot(self) -> list[Any]:
        return copy.deepcopy([part.state_dict() for part in self.parts()])

    def restore(self, snapshot: list[Any]) -> None:
        for part in self.parts():
            part.state.clear()
        for part, saved in zip(self.parts(), copy.deepcopy(snapshot), strict=False):
            part.load_state_dict(saved)


def make_optimizer(native: Any) -> Optimizer:
    if native is None:
        return Adam()
    if isinstance(native, pyro.optim.PyroLRScheduler):
        raise TypeError("fit does not step a Pyro scheduler. Pass lr=, a function of the step.")
    if not (callable(native) or isinstance(native, torch.optim.Optimizer)):
        raise TypeError(
            "On backend='pyro', optimizer= takes a pyro.optim optimizer, a torch optimizer or a "
            f"function from the weights to one, not {type(native).__name__}."
        )
    return Native(native)
