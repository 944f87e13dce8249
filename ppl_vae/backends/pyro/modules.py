"""The torch modules behind a program: finding them, and running them without changing them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ppl_vae.backends.protocol import Arrays
from ppl_vae.backends.reachable import reachable, switched

Slot = tuple[Module, str]


class Substitute(TorchFunctionMode):
    """Hands every torch operation a stand-in for some tensors, wherever the program keeps them."""

    # Pyro's bookkeeping must keep seeing the original.
    ON_ORIGINAL = (Tensor.requires_grad.__get__, Tensor._cdata.__get__, Tensor.__hash__)

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def swap(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self.swap, x))
        return self.stand_ins.get(id(x), x)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in self.ON_ORIGINAL:
            return func(*args)
        return func(*self.swap(args), **{k: self.swap(v) for k, v in (kwargs or {}).items()})


def _add(module: Module, path: str, found: dict[Module, str]) -> None:
    for name, part in module.named_modules(prefix=path):
        found.setdefault(part, name)


def add_reachable(programs: Iterable[Any], found: dict[Module, str]) -> None:
    """Add the modules that the programs can see to `found`, each with its path."""
    for path, thing in reachable(programs):
        if isinstance(thing, Module):
            _add(thing, path, found)


def condition(programs: Iterable[Any]) -> list[Any]:
    """Which modules the programs see, in which mode, and with which weights trainable."""
    roots = (thing for _, thing in reachable(programs, Module) if isinstance(thing, Module))
    return [
        (module, module.training, [(id(x), x.requires_grad) for x in module.parameters(False)])
        for root in roots
        for module in root.modules()
    ]


def adding_called(found: dict[Module, str]) -> AbstractContextManager[Any]:
    """Add every module that is called in the block to `found`."""
    return torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: _add(module, f"{type(module).__name__}{len(found)}", found)
    )


def prefixes(modules: dict[Module, str], names: dict[int, str]) -> dict[Module, str]:
    """What to put before the names of each module's tensors, in step with its param sites."""
    result: dict[Module, str] = {}
    for module in modules:
        for local, weight in module.named_parameters():
            site = names.get(id(weight), "")
            if module not in result and site.endswith(local):
                for name, part in module.named_modules():
                    result.setdefault(part, site.removesuffix(local) + (name and f"{name}."))
    return {module: result.get(module, f"{path}.") for module, path in modules.items()}


def in_mode(modules: Iterable[Module], training: bool) -> AbstractContextManager[None]:
    """Training or evaluation mode. A frozen module in evaluation mode is left in it."""
    changed = {module: None for module in modules if module.training != training}
    for module in list(changed) if training else ():
        weights = list(module.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            for part in module.modules():
                changed.pop(part, None)
    return switched((module, "training", training) for module in changed)


@contextmanager
def lent_buffers(slots: dict[str, Slot], buffers: Arrays) -> Iterator[Arrays]:
    """Put `buffers` into the modules; when the block ends, the dictionary holds their updates."""
    originals = {name: module._buffers[key] for name, (module, key) in slots.items()}
    updated: Arrays = {}
    try:
        for name, (module, key) in slots.items():
            module._buffers[key] = buffers[name].clone()
        yield updated
    finally:
        for name, (module, key) in slots.items():
            updated[name] = module._buffers[key].detach()
            module._buffers[key] = originals[name]
