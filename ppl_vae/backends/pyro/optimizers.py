"""Adam, and users' own torch and Pyro optimizers; see `protocol.Optimizer`."""

import copy
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.utils._pytree import tree_leaves

from ppl_vae.backends.protocol import Arrays, Exported, Optimizer
from ppl_vae.backends.reachable import switched

ADAM_SETTINGS, ADAM_STATE = (
    ("lr", "betas", "eps", "weight_decay"),
    ("exp_avg", "exp_avg_sq", "step"),
)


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

    def export(self, state: Any) -> Exported:
        return Exported(None, [x.numpy(force=True) for x in tree_leaves(state)])

    def revive(self, fresh: Any, exported: Exported) -> Any:
        for tensor, array in zip(tree_leaves(fresh), exported.arrays, strict=True):
            tensor.copy_(torch.tensor(array))
        return fresh


class Native:
    """A torch optimizer or a PyroOptim. It keeps its own state, and so stands for it too."""

    def __init__(self, native: Any, weights: Arrays | None = None) -> None:
        self.native, self.weights = native, weights or {}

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
        return Native(native, weights)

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

    def parts(self) -> dict[str, torch.optim.Optimizer]:
        """Pyro makes an optimizer for each weight, on its first step."""
        if isinstance(self.native, torch.optim.Optimizer):
            return {"": self.native}
        made = self.native.optim_objs
        return {name: made[x] for name, x in self.weights.items() if x in made}

    def snapshot(self) -> dict[str, Any]:
        return copy.deepcopy({name: part.state_dict() for name, part in self.parts().items()})

    def restore(self, snapshot: dict[str, Any]) -> None:
        for name, part in self.parts().items():
            if name in snapshot:
                part.load_state_dict(copy.deepcopy(snapshot[name]))
            else:
                del self.native.optim_objs[self.weights[name]]

    def export(self, state: "Native") -> Exported:
        arrays: list[np.ndarray] = []
        return Exported(_packed(state.snapshot(), arrays), arrays)

    def revive(self, fresh: "Native", exported: Exported) -> "Native":
        snapshot = _unpacked(*exported)
        if unmade := {n: fresh.weights[n] for n in snapshot if n not in fresh.parts()}:
            fresh.step(unmade, {name: torch.zeros_like(x) for name, x in unmade.items()})
        fresh.restore(snapshot)
        return fresh


def step_together(optim: Any, gradients: dict[Tensor, Tensor]) -> None:
    """A step of a PyroOptim, which has an optimizer for each weight. Plain Adams go at once."""
    alike: dict[Any, list[tuple[Tensor, dict[str, Tensor]]]] = {}
    others = []
    for weight, gradient in gradients.items():
        own = optim.optim_objs.get(weight)
        if type(optim) is pyro.optim.PyroOptim and _is_plain_adam(own, optim.grad_clip.get(weight)):
            settings = tuple(own.param_groups[0][key] for key in ADAM_SETTINGS)
            alike.setdefault((weight.device, weight.dtype, *settings), []).append(
                (weight, own.state[weight])
            )
        else:
            others.append((weight, "grad", gradient.clone()))  # optimizers clip in place
    for (device, _, rate, (beta1, beta2), eps, decay), pairs in alike.items():
        weights = [weight for weight, _ in pairs]
        first, second, steps = ([state[key] for _, state in pairs] for key in ADAM_STATE)
        with torch.no_grad():
            adam(
                weights, [laid_out(gradients[x], x) for x in weights], first, second, [], steps,
                fused=device.type == "cpu", foreach=device.type != "cpu",  # steps are on the host
                amsgrad=False, maximize=False,
                lr=rate, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay,
            )  # fmt: skip
    with switched(others, setattr):
        optim([weight for weight, _, _ in others])


def _is_plain_adam(optimizer: Any, clip: Any) -> bool:
    if type(optimizer) is not torch.optim.Adam or clip or not optimizer.state:
        return False
    options = optimizer.param_groups[0].items()
    return not any(value for key, value in options if key not in ("params", *ADAM_SETTINGS))


def laid_out(gradient: Tensor, weight: Tensor) -> Tensor:
    """The fused optimizer walks a weight and its gradient in memory order."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)


def _packed(value: Any, arrays: list[np.ndarray]) -> Any:
    """JSON that keeps tuples and whole-number keys, and refers to tensors by their place."""
    if isinstance(value, Tensor):
        arrays.append(value.numpy(force=True))
        return {"tensor": len(arrays) - 1}
    if isinstance(value, dict):
        return {"dict": [[key, _packed(x, arrays)] for key, x in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if type(value) is list else "tuple": [_packed(x, arrays) for x in value]}
    return value.item() if isinstance(value, np.generic) else value


def _unpacked(form: Any, arrays: list[np.ndarray]) -> Any:
    if not isinstance(form, dict):
        return form
    ((kind, content),) = form.items()
    if kind == "tensor":
        return torch.tensor(arrays[content])
    if kind == "dict":
        return {key: _unpacked(x, arrays) for key, x in content}
    return (list if kind == "list" else tuple)(_unpacked(x, arrays) for x in content)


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
