"""The weights and buffers of a NumPyro model and guide; see `protocol.Store`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from ppl_vae.backends.numpyro import modules, stock
from ppl_vae.backends.numpyro.sites import Intervene, partly_given, read_trace
from ppl_vae.backends.numpyro.transforms import seeded, sketch
from ppl_vae.backends.numpyro.trees import Tree
from ppl_vae.backends.protocol import Array, Arrays, Intervention, Origin, Program, Weighting
from ppl_vae.backends.site import Trace, refuse_unknown
from ppl_vae.errors import ProgramError


def _lacks_state(site: str) -> ProgramError:
    return ProgramError(
        f"The parameters lack the running state {site!r}, which svi.get_params leaves out. Pass "
        "{**svi.get_params(state), **state.mutable_state}."
    )


def _holds_statistics(state: Any) -> bool:
    leaves = jax.tree.leaves(state)
    return state is None or any(jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in leaves)


class _Defaults(Messenger):
    """Replaces initial values, which a stock SVI's own substitutions still override."""

    def __init__(self, values: Mapping[str, Any], complete: bool = False) -> None:
        super().__init__()
        self.values, self.complete = values, complete

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] not in ("param", "mutable"):
            return
        if msg["name"] in self.values:
            msg["value"] = jax.tree.map(lambda x: x, self.values[msg["name"]])  # programs edit it
        elif self.complete and msg["type"] == "param":
            raise ProgramError(f"params= lacks {msg['name']!r}. Pass svi.get_params(state) whole.")
        elif self.complete and _holds_statistics(msg["value"]):
            raise _lacks_state(msg["name"])


class _Collect(Messenger):
    """Notes each param and mutable site at its first value, before plates or updates touch it."""

    def __init__(self, found: dict[str, dict[str, Any]]) -> None:
        super().__init__()
        self.found = found

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            inner = msg["value"][1][0].trace
            for name in (name for name in inner if inner[name]["type"] == "param"):
                raise ProgramError(
                    f"Parameter {name!r} is declared inside a scan, where NumPyro never trains "
                    "it. Declare it before the scan."
                )
        if msg["type"] in ("param", "mutable") and msg["value"] is not None:
            first = {**msg, "value": jax.tree.map(lambda x: x, msg["value"])}
            self.found.setdefault(msg["name"], first)


class NumPyroStore:
    def __init__(self, programs: tuple[Program, ...], origin: Origin) -> None:
        self.programs = programs
        self.in_script, self.origin = origin == "script", origin
        self.float_dtype: Any = jnp.result_type(float)
        self.device = jax.local_devices()[0]
        self.weights: Arrays = {}
        self.buffers: Arrays = {}
        self.constants: Arrays = {}
        self.param_trees: dict[str, Tree] = {}
        self.state_trees: dict[str, Tree] = {}
        self.pending: dict[str, Any] = {}
        self.found: dict[str, dict[str, Any]] | None = None
        self.discovered = self.complete = self.assigned = False
        self.flags = [] if self.in_script else modules.mode_flags(programs)
        self.modes = self.read_modes()

    def read_modes(self) -> list[bool]:
        return [getattr(*flag) for flag in modules.mode_flags(self.programs)]

    @property
    def stale(self) -> bool:
        return self.read_modes() != self.modes

    @property
    def untouched(self) -> bool:
        return bool(self.weights) and not self.assigned

    def discover(self, run_all: Callable[..., list[Trace]], seed: int) -> None:
        found: dict[str, dict[str, Any]] = {}
        try:
            self.found = found
            # A family's initial values are often constants, and a sketch is far faster than a run.
            # Users' programs may keep what they see, as autoguides do, and must see no tracer.
            if self.origin == "family":
                sketch(run_all, self.device)
            starts = [(msg["value"], msg["kwargs"].get("constraint")) for msg in found.values()]
            if not found or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(starts)):
                found.clear()
                with seeded(jax.random.key(seed)):
                    run_all()
        finally:
            self.found = None
        for name, msg in found.items():
            options = {} if self.in_script else msg["kwargs"]  # a script applies the constraints
            tree = Tree(name, msg["value"], options.get("constraint", constraints.real))
            is_param = msg["type"] == "param"
            (self.param_trees if is_param else self.state_trees)[name] = tree
            for leaf, array in tree.flatten(msg["value"]).items():
                array = self.place(array)
                floating = jnp.issubdtype(array.dtype, jnp.floating)
                trained = self.weights if floating else self.constants
                (trained if is_param else self.buffers)[leaf] = array
        unknown = [name for name in self.pending if name not in found]
        if unknown:
            raise refuse_unknown("parameter", unknown, list(found))
        self.discovered, self.pending = True, {}

    def place(self, array: Any, compact: bool = False) -> Array:
        wide = isinstance(array, np.ndarray) and array.dtype == np.int64
        if wide and not jax.config.jax_enable_x64 and np.abs(array).max(initial=0) >= 2**31:
            array = array.astype(np.float32)  # jax would silently keep the low 32 bits
        # Through NumPy, so that a Python number does not stay weakly typed.
        return jax.device_put(array if np.ndim(array) else np.asarray(array), self.device)

    def values(self, weights: Arrays, buffers: Arrays) -> dict[str, Any]:
        if self.found is not None:
            return {name: msg["value"] for name, msg in self.found.items()} | self.pending
        arrays = self.constants | weights | buffers
        trees = self.param_trees | self.state_trees
        return {name: tree.build(arrays) for name, tree in trees.items()} | self.pending

    @contextmanager
    def bound(self, weights: Arrays, buffers: Arrays, training: bool) -> Iterator[None]:
        strict = self.complete and not self.discovered
        with (
            modules.in_mode(self.flags, training),
            _Defaults(self.values(weights, buffers), strict),
        ):
            yield

    def run(
        self,
        program: Callable[[], Any],
        weights: Arrays,
        buffers: Arrays,
        training: bool,
        how: Intervention,
    ) -> Trace:
        key = numpyro.prng_key()
        with (
            handlers.block(),
            handlers.seed(rng_seed=key),
            Intervene(how),
            handlers.trace() as trace,  # inside, so that it records a draw once it is detached
            handlers.substitute(substitute_fn=lambda msg: partly_given(how, msg)),
            handlers.substitute(data=dict(how.given)),
            self.bound(weights, buffers, training),
            _Collect({} if self.found is None else self.found),
        ):
            program()
        scanned = {n: m for n, m in trace.items() if m.get("_control_flow_done") and "kind" in m}
        if how.detach and any(msg["kind"] == "latent" for msg in scanned.values()):
            # Handlers do not reach into a scan, so replay it at its draws.
            drawn = Trace(*read_trace(trace, False), {})
            given = jax.lax.stop_gradient(drawn.values("latent") | drawn.subsamples)
            return self.run(
                program, weights, buffers, training, replace(how, given=given, detach=False)
            )
        buffers = dict(buffers)
        for name, msg in trace.items():
            if msg["type"] == "param" and self.discovered and name not in self.param_trees:
                raise ProgramError(
                    f"Parameter {name!r} was not there on the first run. Declare all parameters "
                    "on every run."
                )
            if training and name in self.state_trees:
                buffers |= self.state_trees[name].flatten(msg["value"])
        return Trace(*read_trace(trace, how.score), buffers)

    def stock_loss(
        self,
        elbo: Any,
        model: Callable[[], Any],
        guide: Callable[[], Any],
        weights: Arrays,
        buffers: Arrays,
        weighting: Weighting,
    ) -> Array:
        def bind(program: Callable[[], Any]) -> Callable[[], Any]:
            def bound_program() -> Any:
                # Most stock ELBOs reject mutable sites; the step updates them in its own run.
                hidden = handlers.block(hide_fn=lambda msg: msg["type"] == "mutable")
                with hidden, self.bound(weights, buffers, training=True):
                    return program()

            return bound_program

        return stock.loss(elbo, bind(model), bind(guide), weighting)

    def expose(self, program: Program) -> Program:
        @functools.wraps(program, updated=())
        def exposed(*args: Any, **kwargs: Any) -> Any:
            with _Defaults(self.params()):
                return program(*args, **kwargs)

        return exposed

    def assign(self, arrays: Arrays) -> None:
        self.assigned = True
        self.replace(arrays)

    def replace(self, arrays: Arrays) -> None:
        self.weights, self.buffers, self.constants = (
            {name: self.place(arrays.get(name, old)).astype(old.dtype) for name, old in own.items()}
            for own in (self.weights, self.buffers, self.constants)
        )

    def params(self) -> dict[str, Any]:
        return self.values(self.weights, self.buffers)

    def set_params(self, params: Mapping[str, Any], complete: bool) -> None:
        if not self.discovered:
            self.pending |= params
            self.complete, self.assigned = self.complete or complete, True
            return
        trees = self.param_trees | self.state_trees
        arrays: Arrays = {}
        for name, value in params.items():
            if name not in trees:
                raise refuse_unknown("parameter", repr(name), list(trees))
            trees[name].check(value)
            arrays |= trees[name].flatten(value)
        if set(self.param_trees) <= set(params):
            for name, tree in self.state_trees.items():
                if name not in params and _holds_statistics(tree.build(self.buffers)):
                    raise _lacks_state(name)
        self.assign(arrays)

    def follow(self, array: Array | None) -> None:
        """jax places the work by itself."""

    def take(self, params: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        arrays: Arrays = {}
        for name, tree in (self.param_trees | self.state_trees).items():
            if name in params:
                arrays |= tree.flatten(params[name])
            elif name in self.param_trees:
                raise ProgramError(f"The parameters lack {name!r}. Pass a value for each of them.")
        return (
            {name: arrays.get(name, x) for name, x in self.weights.items()},
            {name: arrays.get(name, x) for name, x in self.buffers.items()},
        )

    def hand_back(self, trained: Iterable[str], buffers: Arrays) -> dict[str, Any]:
        return {name: tree.build(buffers) for name, tree in self.state_trees.items()}

    def move(self, device: str | None) -> None:
        platform, _, index = (device or jax.default_backend()).partition(":")
        try:
            target = jax.local_devices(backend=platform)[int(index or 0)]
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"jax finds no device {device!r}. Install ppl_vae[cuda], or pass device='cpu'."
            ) from error
        if device is not None or self.device.platform != target.platform:
            self.device = target
            self.replace({})
