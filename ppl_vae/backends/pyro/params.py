"""Answering a program's param statements from one VAE's own tensors."""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.nn import Module, Parameter

from ppl_vae.backends.protocol import Origin
from ppl_vae.errors import ProgramError

# What VAEs have put into Pyro's global store, which other VAEs must not take for the user's.
_published: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


class Param(NamedTuple):
    tensor: Tensor
    constraint: Any

    def value(self) -> Tensor:
        return transform_to(self.constraint)(self.tensor)

    def announce(self, name: str) -> None:
        """Show the parameter to outer handlers: SVI optimizes those that it sees."""
        value = self.value()
        value.unconstrained = weakref.ref(self.tensor)
        effectful(lambda *_, **__: value, type="param")(name, name=name)

    def set(self, name: str, value: Any) -> None:
        self.tensor.data.copy_(self.unconstrained(name, value))

    def unconstrained(self, name: str, value: Any) -> Tensor:
        value = torch.as_tensor(value).detach().to(self.tensor)
        if value.shape != self.value().shape:
            shapes = f"{tuple(self.value().shape)}, not {tuple(value.shape)}"
            raise ValueError(f"Parameter {name!r} has shape {shapes}.")
        if not self.constraint.check(value).all():
            raise ValueError(f"The value for {name!r} breaks its constraint, {self.constraint}.")
        return transform_to(self.constraint).inv(value)


def _asked_to_update_module() -> bool:
    """Whether the caller is `pyro.module(..., update_module_params=True)`."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not pyro.module.__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals["update_module_params"])


@effectful(type="state")
def _state(init: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {key: torch.tensor(x) for key, x in init.items()}


def state(name: str, init: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return _state(init, name=name)


class Params:
    """A module's tensors are used in place. Others are copies, unless a script keeps them."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.by_name: dict[str, Param] = {}
        self.pending: dict[str, Any] = {}
        self.states: dict[str, Module] = {}
        self.used: dict[str, None] = {}
        # The user may clear Pyro's store, or train something else in it, before the first run.
        store = pyro.get_param_store()
        self.at_wrapping = {
            name: Param(tensor, store._constraints[name])
            for name, tensor in store.named_parameters()
            if origin == "user" and id(tensor) not in _published
        }

    def name_of(self, site: str, param: Param, outer: dict[str, Any]) -> str:
        """Adopt a module's tensor. Two tensors under one site name both get a name."""
        known = self.by_name.get(site)
        if known and known.tensor is param.tensor:
            return site
        for name, other in self.by_name.items():
            if other.tensor is param.tensor:
                return name
        if (trained := self.trained(site, outer)) and _asked_to_update_module():
            param.tensor.data.copy_(trained.tensor)
        name, count = site, 1
        while name in self.by_name and isinstance(self.by_name[name].tensor, Parameter):
            count += 1
            name = f"{site}#{count}"
        return self.adopt(name, param)

    def trained(self, site: str, outer: dict[str, Any]) -> Param | None:
        if site in self.at_wrapping or site not in outer["params"]:
            return self.at_wrapping.get(site)
        return Param(outer["params"][site], outer["constraints"][site])

    def create(self, site: str, init: Any, constraint: Any, outer: dict[str, Any]) -> str:
        trained = self.trained(site, outer)
        if trained and self.origin == "script":
            return self.adopt(site, trained)
        if trained and (
            init is None or (self.origin == "user" and id(trained.tensor) not in _published)
        ):
            tensor, constraint = trained
        elif init is None:
            raise ProgramError(f"pyro.param({site!r}) has no value yet. Give it an initial one.")
        else:
            tensor = transform_to(constraint).inv(init() if callable(init) else init)
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        return self.adopt(site, Param(tensor.requires_grad_(), constraint))

    def adopt(self, name: str, param: Param) -> str:
        if name in self.pending:
            param.set(name, self.pending.pop(name))
        self.by_name[name] = param
        return name

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Answer param statements, with Pyro's global store set aside."""
        store = pyro.get_param_store()
        outer = {"params": store._params, "constraints": store._constraints}
        names = store._param_to_name
        store.clear()
        try:
            with _Answer(self, outer):
                yield
        finally:
            store._params, store._constraints = outer["params"], outer["constraints"]
            store._param_to_name = names

    def publish(self) -> None:
        """Show the tensors in Pyro's global store, without displacing any of the user's."""
        store = pyro.get_param_store()
        for name, (tensor, constraint) in self.by_name.items():
            store._param_to_name[tensor] = name
            if self.origin == "script":
                if isinstance(tensor, Parameter):  # no program reads another one under its name
                    store._params[name] = tensor
                store._params.setdefault(name, tensor)
                store._constraints.setdefault(name, constraint)
            elif name not in store or id(store._params[name]) in _published:
                store._params[name], store._constraints[name] = tensor, constraint
                _published[id(tensor)] = tensor


class Uncopied(Messenger):
    """Pyro would store a contiguous copy of a channels-last weight, and never train the weight."""

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        site, init, store = msg["args"][0], (*msg["args"], None)[1], pyro.get_param_store()
        real = msg["kwargs"].get("constraint", constraints.real) is constraints.real
        if isinstance(init, Parameter) and real and not init.is_contiguous() and site not in store:
            store._params[site], store._constraints[site] = init, constraints.real
            store._param_to_name[init] = site


class _Answer(Messenger):
    def __init__(self, params: Params, outer: dict[str, Any]) -> None:
        super().__init__()
        self.params, self.outer = params, outer

    def _pyro_state(self, msg: dict[str, Any]) -> None:
        states = self.params.states
        if msg["name"] in states:
            msg["value"] = states[msg["name"]]._buffers
        else:  # this run gets a copy of its own, and leaves the start as it is
            states[msg["name"]] = Module()
            states[msg["name"]]._buffers.update(msg["fn"](*msg["args"]))

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        site, init = msg["args"][0], (*msg["args"], None)[1]
        constraint = msg["kwargs"].get("constraint", constraints.real)
        store = pyro.get_param_store()
        placed = store._params.get(site)
        if isinstance(init, Parameter) and constraint is constraints.real:
            name = self.params.name_of(site, Param(init, constraint), self.outer)
        elif isinstance(placed, Parameter) or msg["value"] is not None:
            # A PyroParam, or another VAE's program, has put its own tensor into the store.
            name = self.params.name_of(site, Param(placed, store._constraints[site]), self.outer)
        elif site in self.params.by_name:
            name = site
        else:
            name = self.params.create(site, init, constraint, self.outer)
        self.params.used[name] = None
        store._params[site], store._constraints[site] = self.params.by_name[name]
        msg["name"], msg["value"] = name, store[site]
