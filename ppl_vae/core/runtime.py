"""The working parts behind a VAE: its store, its inspected programs and its compiled code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ppl_vae.backends import Arrays, Backend, Batch, get_backend
from ppl_vae.backends.protocol import Origin, Program
from ppl_vae.backends.reachable import python_state
from ppl_vae.backends.site import Trace, failing_site
from ppl_vae.core.admitted import TRAINING_ROLES, Admitted, host_batch
from ppl_vae.core.layout import PROBE_ROWS, Layout, read_layout
from ppl_vae.core.programs import Marked, Programs, Run
from ppl_vae.data import Columns, Intake, Signature, blank, signature_of, spread
from ppl_vae.data.datasets import Enough
from ppl_vae.data.frames import Names
from ppl_vae.errors import DataError, ProgramError

T = TypeVar("T")
# For each role, the shortcuts that it takes. Those in `TRAINING_ROLES` run in training mode.
SHORTCUTS = {
    "full": (),
    "unabridged": (),
    "training": ("training",),
    "bound": ("bound",),
    "held out": ("bound", "training"),
}


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


class Runtime:
    """`pairs` holds the "full" model and guide, and a family's "training" or "bound" shortcuts.

    With a `refusal`, the full programs are never run: it says why, and what to do instead.
    """

    def __init__(
        self,
        backend: str,
        pairs: dict[str, tuple[Program, Program]],
        origin: Origin,
        seed: int,
        intake: Intake | None = None,
        kwargs: Mapping[str, Any] | None = None,
        eval_kwargs: Mapping[str, Any] | None = None,
        training_only: frozenset[str] = frozenset(),
        encoder_owns: tuple[str, ...] = (),
        sources: tuple[Any, ...] | None = None,
        footprint: int = 0,
        refusal: str | None = None,
    ) -> None:
        self.footprint, self.refusal = footprint, refusal
        self.backend, self.pairs, self.intake, self.seed = backend, pairs, intake or Intake(), seed
        self.kwargs = {True: dict(kwargs or {}), False: {**(kwargs or {}), **(eval_kwargs or {})}}
        self.training_only, self.encoder_owns = training_only, encoder_owns
        self.sources = sources or (*itertools.chain(*pairs.values()), self.kwargs)
        self.store = self.ppl.store(self.sources, origin)
        self.discovered = False
        self.signature: Signature | None = None
        self.column_names: Names = {}
        self.steps_trained = 0
        self.rank = 0
        self.calls = 0
        self.cache: dict[Hashable, Any] = {}
        self.cached_for: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": {}}

    @property
    def ppl(self) -> Backend:
        return get_backend(self.backend)

    def move(self, device: str | None) -> None:
        if not self.discovered:
            self.admit(self.stand_in("Moving to a device"), "training")
        self.store.move(device)

    def note_signature(self, args: tuple[Any, ...]) -> None:
        """Remember the form of the data that a user's own script passes to the programs."""
        if self.signature is None and args and all(getattr(x, "ndim", 0) for x in args):
            self.signature = tuple(
                (tuple(x.shape[1:]), str(x.dtype).rpartition(".")[2]) for x in args
            )

    def stand_in(self, routine: str) -> Columns:
        if self.signature is None:
            raise ProgramError(
                f"{routine} needs the data's shape, and this VAE has seen no data. Call "
                "vae.initialize(batch) first, or pass example= to pv.VAE."
            )
        return blank(self.signature)

    def next_seed(self) -> int:
        self.calls += 1
        return derive_seed(self.seed, self.calls)

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self.cache:
            self.cache[key] = build()
        return self.cache[key]

    def shortcut(self, role: str) -> str | None:
        """The pair that stands in for the full programs in a role, if the family has one."""
        return next((name for name in SHORTCUTS[role] if name in self.pairs), None)

    def pair(self, role: str) -> tuple[Program, Program]:
        return self.pairs[self.shortcut(role) or "full"]

    def programs(
        self,
        role: str,
        weights: Arrays,
        buffers: Arrays,
        training: bool,
        plate: frozenset[str] = frozenset(),
        marked: tuple[Marked, ...] = (),
    ) -> Programs:
        model, guide = (functools.partial(p, **self.kwargs[training]) for p in self.pair(role))
        return Programs(
            self.ppl,
            self.store,
            model,
            guide,
            weights,
            buffers,
            training,
            plate,
            self.training_only,
            marked,
        )

    def admit(self, data: Any, role: str = "full") -> Admitted:
        """Read the data and inspect the programs on it; the first call finds the weights."""
        columns, given_shape = self.read(data)
        return replace(self.examine(columns, role), given_shape=given_shape)

    def read(
        self, data: Any, enough: Enough | None = None, names: Names | None = None
    ) -> tuple[Columns, tuple[int, ...]]:
        """The programs' arguments, and the shape in which an example of the first was given."""
        given = self.intake.open(data, dict(self.column_names) if names is None else names, enough)
        return self.intake.conform(given), given[0].shape[1:]

    def examine(self, columns: Columns, role: str) -> Admitted:
        if self.refusal and not self.shortcut(role):
            raise ProgramError(self.refusal)
        # Compiled code has frozen the Python values that the programs read.
        seen = python_state(self.sources, arrays=True), self.store.device
        if seen != self.cached_for:
            self.cache.clear()
        if not self.shortcut(role):  # roles that run the same programs share what is known of them
            in_training = "unabridged" if "training" in self.pairs else "training"
            role = in_training if role in TRAINING_ROLES else "full"
        key = ("layout", role, signature_of(columns))
        intake, layout = self.cached(key, lambda: self.inspect(columns, role))
        if seen != self.cached_for:
            self.cached_for = python_state(self.sources, arrays=True), self.store.device
        return Admitted(self, role, columns, intake, layout)

    def inspect(self, columns: Columns, role: str) -> tuple[Intake, Layout]:
        try:
            return self.intake, self.probe(columns, self.intake, role)
        except ProgramError as error:
            # Networks take floats, and masks and indices do not; only the programs know which.
            whole = [i for i, column in enumerate(columns) if column.dtype.kind != "f"]
            for count in range(1, min(len(whole), 4) + 1):
                for as_float in itertools.combinations(whole, count):
                    intake = replace(self.intake, as_float=as_float)
                    try:
                        return intake, self.probe(columns, intake, role)
                    except ProgramError as later:
                        error = error if later.__cause__ else later
            raise error from error.__cause__

    def probe(self, columns: Columns, intake: Intake, role: str) -> Layout:
        hosts = [host_batch(columns, intake, spread(columns, rows), 0) for rows in PROBE_ROWS]
        with explained(hosts[0]):
            self.discover(hosts[0])
            runs = [self.sketch(role, host) for host in hosts]
        self.signature = self.signature or signature_of(columns)
        sites = {name for trace in runs[0] for name in trace.sites}
        for name in self.training_only - sites if role == "training" else ():
            raise ProgramError(f"training_only names {name!r}, and the programs have no such site.")
        return replace(read_layout(*runs), footprint=self.footprint)

    def discover(self, host: Columns) -> None:
        def run_all(score: bool = False) -> list[Trace]:
            return [
                trace
                for role in self.pairs
                if role != "full" or not self.refusal
                for training in (False, True)
                for trace in self.programs(role, {}, {}, training).run(
                    self.place(host), score=score
                )
            ]

        if not self.discovered:
            self.store.discover(run_all, self.seed)
            self.discovered = True

    def sketch(self, role: str, host: Columns) -> Run:
        def run(weights: Arrays, buffers: Arrays, batch: Batch) -> Run:
            return self.programs(role, weights, buffers, role in TRAINING_ROLES).run(batch)

        store = self.store
        return self.ppl.sketch(run, store.device, store.weights, store.buffers, self.place(host))

    def place(self, arrays: Columns) -> Batch:
        return tuple(map(self.store.place, arrays))


@contextmanager
def explained(batch: Columns) -> Iterator[None]:
    try:
        yield
    except (ProgramError, DataError):
        raise
    except Exception as error:
        site = failing_site(error)
        if site and "shape" in str(error).lower():
            raise ProgramError(
                f"Site {site[0]!r} has batch shape {tuple(site[1].batch_shape)}, which does not "
                f"fit its plates on a batch of {len(batch[0])} examples. Add a forgotten "
                ".to_event(...), size the data plate by y.shape[0], and check the data's shape."
            ) from error
        if "same device" in str(error):
            raise ProgramError(
                f"The programs hold a tensor that did not move with their weights: {error}\n"
                "Make it a module's buffer or create it inside the program, or pass device='cpu'."
            ) from error
        given = ", ".join(f"{x.dtype} {x.shape}" for x in batch)
        raise ProgramError(
            f"The programs raised {type(error).__name__} on a trial batch ({given}): {error}\n"
            "Check the data's shape and its number of arguments. Programs must take a batch of "
            "any size, so read that size from y.shape[0]."
        ) from error
