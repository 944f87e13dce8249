"""A model and guide inside a user's own script, which keeps the weights and makes the batches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ppl_vae.backends import Batch, get_backend
from ppl_vae.backends.protocol import Program
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.layout import guess_layout
from ppl_vae.core.programs import Programs
from ppl_vae.core.runtime import Runtime, explained
from ppl_vae.data import Intake

T = TypeVar("T")
MOST_SCRIPTS = 32
_scripts: dict[Hashable, Script] = {}


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _by_place(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def _form(x: Any) -> object:
    """What about an argument can change the programs' structure."""
    if _is_array(x):
        return tuple(x.shape), str(x.dtype)
    return x if isinstance(x, bool | int | str | None) else type(x)


def script_for(
    backend: str, model: Program, guide: Program, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Script:
    """The programs as inspected for arguments of this form; the latest few are kept."""
    forms = tuple((place, _form(x)) for place, x in _by_place(args, kwargs).items())
    key = (backend, model, guide, forms)
    script = _scripts.pop(key, None)
    if script is None or script.runtime.store.stale:
        script = Script(backend, model, guide, args, kwargs)
    _scripts[key] = script
    if len(_scripts) > MOST_SCRIPTS:
        del _scripts[next(iter(_scripts))]
    return script


class Script:
    """The batch is every array argument as long as the first one. The rest pass through."""

    def __init__(
        self,
        backend: str,
        model: Program,
        guide: Program,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        ppl, arguments = get_backend(backend), _by_place(args, kwargs)
        arrays = {place: x for place, x in arguments.items() if _is_array(x) and x.ndim}
        rows = next((len(x) for x in arrays.values()), 0)
        self.places = [place for place, x in arrays.items() if len(x) == rows]
        self.objectives: dict[Hashable, Any] = {}
        known = {place: ppl.concrete(x) for place, x in arguments.items() if _is_array(x)}
        # Under jit the values are unknown, and ones stand in for them.
        hosts = {
            place: np.ones(arguments[place].shape, arguments[place].dtype) if x is None else x
            for place, x in known.items()
        }
        self.at_inspection = arguments | {p: hosts[p] for p, x in known.items() if x is None}
        self.arguments = self.at_inspection
        owner = getattr(model, "runtime", None)  # a VAE's program keeps the VAE's declarations
        with ppl.outside_trace():
            self.runtime = runtime = Runtime(
                backend,
                {"full": (self.of_batch(model), self.of_batch(guide))},
                origin="script",
                seed=ppl.script_seed(),
                training_only=getattr(owner, "training_only", frozenset()),
                encoder_owns=getattr(owner, "encoder_owns", ()),
                sources=(model, guide),
            )
            runtime.store.follow(next(iter(arrays.values()), None))
            columns = tuple(hosts[place] for place in self.places) or (np.zeros(1),)
            with explained(columns):
                runtime.discover(columns)
                run = runtime.sketch("full", columns)
            self.data = Admitted(runtime, "full", columns, Intake(), guess_layout(run, rows))
            if all(x is not None for x in known.values()):
                self.data.check_whole_batch()
            self.data.check_locality()

    def of_batch(self, program: Program) -> Program:
        def called(*batch: Any) -> Any:
            arguments = self.arguments | dict(zip(self.places, batch, strict=False))
            args = [x for place, x in arguments.items() if isinstance(place, int)]
            return program(*args, **{k: x for k, x in arguments.items() if isinstance(k, str)})

        return called

    def prepared(self, objective: Hashable, prepare: Callable[[Admitted], T]) -> T:
        if objective not in self.objectives:
            with self.runtime.ppl.outside_trace():
                self.objectives = {
                    **dict(list(self.objectives.items())[-3:]),
                    objective: prepare(self.data),
                }
        return self.objectives[objective]

    @contextmanager
    def running(
        self, key: Any, params: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Programs, Batch]]:
        self.arguments = _by_place(args, kwargs)
        batch = tuple(self.arguments[place] for place in self.places)
        try:
            with self.runtime.ppl.in_script(key):
                programs = self.data.programs(*self.runtime.store.take(params), training=True)
                if any(trace.subsamples for trace in self.data.layout.run):
                    programs = replace(programs, subsamples=programs.draw_subsamples(batch))
                yield programs, batch
        finally:
            self.arguments = self.at_inspection
