"""The weights and buffers of a Pyro model and guide; see `protocol.Store`."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn import Module

from ppl_vae.backends.protocol import Arrays, Intervention, Origin, Program, Weighting
from ppl_vae.backends.pyro import modules, stock
from ppl_vae.backends.pyro.params import Param, Params
from ppl_vae.backends.pyro.sites import Recorder, rescore
from ppl_vae.backends.pyro.transforms import as_tensor, autograd_leaves, isolated
from ppl_vae.backends.reachable import switched
from ppl_vae.backends.site import Trace, refuse_unknown
from ppl_vae.errors import ProgramError


class PyroStore:
    untouched = False  # a module does not tell whether it has been trained

    def __init__(self, programs: tuple[Program, ...], origin: Origin) -> None:
        self.programs = programs
        self.device: Any = torch.device("cpu")
        self.sites = Params(origin)
        self.in_script = origin == "script"
        self.in_global_store: Arrays = {}
        self.condition: list[Any] = []
        self.float_dtype: Any = torch.get_default_dtype()
        self.modules: dict[Module, str] = {}
        self.slots: dict[str, modules.Slot] = {}
        self.unregistered: Arrays = {}
        self.discovered = False
        self.must_be_complete: set[str] | None = None

    @property
    def weights(self) -> Arrays:
        return {n: p.tensor for n, p in self.sites.by_name.items() if p.tensor.requires_grad}

    @property
    def buffers(self) -> Arrays:
        return {name: module._buffers[key] for name, (module, key) in self.slots.items()}

    @property
    def constants(self) -> Arrays:
        frozen = {n: p.tensor for n, p in self.sites.by_name.items() if not p.tensor.requires_grad}
        return frozen | self.unregistered

    def discover(self, run_all: Callable[..., list[Trace]], seed: int) -> None:
        modules.add_reachable(self.programs, self.modules)
        for weight in [x for x in self.module_weights() if x.is_floating_point()][:1]:
            self.device = weight.device
            self.float_dtype = torch.promote_types(weight.dtype, torch.float32)
        with isolated(self.device, seed), torch.enable_grad():
            with modules.adding_called(self.modules):
                run_all(score=True)  # lazy modules and autoguides settle in their first run
            modules.add_reachable(self.programs, self.modules)
            loose = self.find_unregistered(run_all(score=True))
            # Pyro registers no frozen weight. Thaw them, so that names do not depend on freezing.
            frozen = [x for x in self.module_weights() if x.is_floating_point()]
            self.sites.used.clear()
            with switched(((x, "requires_grad", True) for x in frozen), setattr):
                run_all(score=True)
        self.sites.by_name = {name: self.sites.by_name[name] for name in self.sites.used}
        self.name_buffers()
        if self.in_script:
            self.condition = modules.condition(self.programs)
            self.sites.publish()
            self.in_global_store = dict(pyro.get_param_store().named_parameters())
            self.sites.by_name |= {name: Param(x, constraints.real) for name, x in loose.items()}
        missing = sorted(set(self.weights) - (self.must_be_complete or set(self.weights)))
        if missing:
            raise ProgramError(f"params= lacks {missing}. Pass a value for every parameter.")
        self.discovered = True
        pending, self.sites.pending = self.sites.pending, {}
        self.set_params(pending, complete=False)

    def module_weights(self) -> dict[Tensor, str]:
        return {
            weight: f"{path}.{name}"
            for module, path in self.modules.items()
            for name, weight in module.named_parameters(recurse=False)
        }

    def name_buffers(self) -> None:
        names = {id(param.tensor): name for name, param in self.sites.by_name.items()}
        states = self.sites.states.items()
        self.slots = {f"{site}/{key}": (x, key) for site, x in states for key in x._buffers}
        self.unregistered = {}
        for module, prefix in modules.prefixes(self.modules, names).items():
            for key, buffer in module.named_buffers(recurse=False):
                if not torch.nn.parameter.is_lazy(buffer):
                    self.slots[_unused(prefix + key, self.slots)] = (module, key)
            for key, weight in module.named_parameters(recurse=False):
                if id(weight) not in names:
                    self.unregistered[_unused(prefix + key, self.unregistered)] = weight

    def find_unregistered(self, traces: list[Trace]) -> Arrays:
        """A script's own optimizer may hold such weights. Elsewhere they are a mistake."""
        loose = {}
        for site in (site for trace in traces for site in trace.scored.values()):
            leaves = autograd_leaves([site.value, site.log_density])
            for param in self.sites.by_name.values():
                leaves.pop(id(param.tensor), None)
            for leaf in leaves.values():
                path = self.module_weights().get(leaf, f"a tensor of shape {tuple(leaf.shape)}")
                if self.in_script:
                    loose[id(leaf)] = path, leaf
                    continue
                raise ProgramError(
                    f"Site {site.name!r} depends on {path}, which was never registered and so "
                    "would never train. Call pyro.module(name, module) or pyro.param in the "
                    "program, or freeze it with requires_grad_(False)."
                )
        named: Arrays = {}
        for path, leaf in loose.values():
            named[_unused(path, named)] = leaf
        return named

    @contextmanager
    def bound(self, weights: Arrays, buffers: Arrays, training: bool) -> Iterator[Arrays]:
        """Make the programs see these weights and buffers; yield the buffers' updates."""
        if not self.discovered:
            self.name_buffers()
        own = self.sites.by_name
        stand_ins = {id(own[n].tensor): x for n, x in weights.items() if x is not own[n].tensor}
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", message=".* was not registered in the param store")
            if not self.in_script:
                stack.enter_context(modules.in_mode(self.modules, training))
            updated = stack.enter_context(modules.lent_buffers(self.slots, self.buffers | buffers))
            if stand_ins:
                stack.enter_context(modules.Substitute(stand_ins))
            yield updated

    def run(
        self,
        program: Callable[[], Any],
        weights: Arrays,
        buffers: Arrays,
        training: bool,
        how: Intervention,
    ) -> Trace:
        known = len(self.sites.by_name)
        with self.bound(weights, buffers, training) as updated:
            with Recorder(how) as recorder, self.sites.answering():
                program()
            sites = recorder.sites
            for name, site in sites.items():
                if how.score and site.kind != "deterministic":
                    sites[name] = rescore(site, site.value)
        if self.discovered and len(self.sites.by_name) > known:
            raise ProgramError(
                f"Parameter {list(self.sites.by_name)[-1]!r} was not there on the first run. Build "
                "modules once, outside the programs, and register all of them on every run."
            )
        return Trace(sites, recorder.subsamples, updated if training else buffers)

    def stock_loss(
        self,
        elbo: Any,
        model: Callable[[], Any],
        guide: Callable[[], Any],
        weights: Arrays,
        buffers: Arrays,
        weighting: Weighting,
    ) -> Tensor:
        with self.bound({}, buffers, training=True):
            return stock.loss(elbo, self.expose(model), self.expose(guide), weights, weighting)

    def expose(self, program: Program) -> Program:
        @functools.wraps(program, updated=())
        def exposed(*args: Any, **kwargs: Any) -> Any:
            with self.sites.answering():
                result = program(*args, **kwargs)
            self.sites.publish()
            return result

        return exposed

    def place(self, array: Any, compact: bool = False) -> Tensor:
        half = compact and array.dtype == "float16"
        return as_tensor(array, self.device, torch.float16 if half else self.float_dtype)

    def assign(self, arrays: Arrays) -> None:
        targets = self.weights | self.buffers | self.constants
        for name, array in arrays.items():
            targets[name].data.copy_(torch.as_tensor(array))

    def params(self) -> dict[str, Any]:
        values = {name: param.value() for name, param in self.sites.by_name.items()}
        return {name: x.detach().clone() for name, x in (values | self.buffers).items()}

    def set_params(self, params: Mapping[str, Any], complete: bool) -> None:
        own, arrays = self.sites.by_name, {}
        if complete:
            self.must_be_complete = set(params)
        for name, value in params.items():
            if name in own:
                arrays[name] = own[name].unconstrained(name, value)
            elif not self.discovered:
                self.sites.pending[name] = value
            elif name in self.slots:
                arrays[name] = value
            else:
                raise refuse_unknown("parameter", repr(name), list(own))
        self.assign(arrays)

    @property
    def stale(self) -> bool:
        now, before = pyro.get_param_store()._params, self.in_global_store
        return (
            any(now.get(name) is not before.get(name) for name in self.sites.by_name)
            or any(x.device != self.device for x in self.weights.values())
            or modules.condition(self.programs) != self.condition
        )

    def follow(self, array: Tensor | None) -> None:
        if isinstance(array, Tensor):
            self.device = array.device
            self.float_dtype = array.dtype if array.dtype == torch.float64 else self.float_dtype

    def take(self, params: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        return self.weights, self.buffers

    def hand_back(self, trained: Iterable[str], buffers: Arrays) -> dict[str, Any]:
        self.assign(buffers)
        for name in (name for name in trained if name in self.sites.used):
            self.sites.by_name[name].announce(name)
        return {}

    def move(self, device: str | None) -> None:
        if device is None:
            on_gpu = self.device.type == "cuda"
            device = "cuda" if torch.cuda.is_available() and not on_gpu else str(self.device)
        device = device.replace("gpu", "cuda")
        if device.startswith("cuda") and not torch.cuda.is_available():
            raise ValueError("torch finds no GPU. Install a CUDA build, or pass device='cpu'.")
        target = torch.empty(0, device=device).device
        if target != self.device:
            for module in (*self.modules, *self.sites.states.values()):
                module.to(target)
            for param in self.sites.by_name.values():
                param.tensor.data, param.tensor.grad = param.tensor.data.to(target), None
            self.device = target


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    return _unused(f"{name}'", taken) if name in taken else name
