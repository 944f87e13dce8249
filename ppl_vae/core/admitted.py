"""Data together with the programs that have been inspected on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ppl_vae.backends import Arrays, Batch
from ppl_vae.core import checks, locality
from ppl_vae.core.layout import Layout
from ppl_vae.core.ownership import Ownership, find_owners
from ppl_vae.core.programs import Programs
from ppl_vae.data import Columns, Extremes, Intake, perturbed, signature_of, source_of, spread, take
from ppl_vae.errors import ProgramError

if TYPE_CHECKING:
    from ppl_vae.core.runtime import Runtime

T = TypeVar("T")
CHEAP_TO_CHECK = 2**12
VALUES_A_CHECK = 2**23
GRADES_OF_CALLS = (0, 1, 40, 4000)
TRAINING_ROLES = ("training", "unabridged")


def host_batch(columns: Columns, intake: Intake, rows: Any, noise: Any) -> Columns:
    """Prepared rows. Binarizing here gives both back ends the same examples to score."""
    rng = np.random.default_rng(noise)
    return intake.prepare(
        np, take(columns, rows), lambda like: rng.random(like.shape, dtype=np.float32), np.float32
    )


@dataclass(frozen=True)
class Admitted:
    runtime: Runtime
    role: str
    columns: Columns
    intake: Intake
    layout: Layout
    given_shape: tuple[int, ...] = ()
    """One example of the first argument as the user laid it out."""

    def __len__(self) -> int:
        return len(self.columns[0])

    def programs(self, weights: Arrays, buffers: Arrays, training: bool = False) -> Programs:
        plate, marked = self.layout.plate, self.layout.marked
        return self.runtime.programs(self.role, weights, buffers, training, plate, marked)

    def probe_batch(self) -> Columns:
        """A batch of the size that the layout was read at."""
        return self.batch(spread(self.columns, self.layout.rows))

    def batch(self, rows: Any, noise: Any = 0) -> Columns:
        return host_batch(self.columns, self.intake, rows, noise)

    def chunks(self, size: int, seed: int) -> Iterator[tuple[slice, Batch]]:
        """Equal batches on the device, the last one padded, each with the rows that it holds."""
        rng = np.random.default_rng(seed)
        for start in range(0, len(self), size):
            rows = slice(start, min(start + size, len(self)))
            padding = np.resize(np.arange(rows.stop - start), size)
            yield rows, self.runtime.place(tuple(x[padding] for x in self.batch(rows, rng)))

    def compiled(
        self, fn: Callable[..., Any], *settings: Hashable, calls: int = 1
    ) -> Callable[..., Any]:
        """`fn(programs, *settings, *arrays)` as `call(seed, *arrays)`.

        It runs in training mode for `TRAINING_ROLES` alone. It is compiled once for each
        `fn` and `settings`. `call` returns NumPy arrays, and takes `at=(weights, buffers)` in
        place of the stored ones. Many `calls` are worth a trace on torch, and very many a compiler.
        """
        runtime, role = self.runtime, self.role
        plate, marked = self.layout.plate, self.layout.marked
        ppl, store, training = runtime.ppl, runtime.store, role in TRAINING_ROLES

        # In a few grades, so that data of another length compiles nothing new.
        grade = max(least for least in GRADES_OF_CALLS if least <= calls)

        def bound(weights: Arrays, buffers: Arrays, *arrays: Any) -> Any:
            programs = runtime.programs(role, weights, buffers, training, plate, marked)
            return fn(programs, *settings, *arrays)

        def build() -> Callable[..., Any]:
            stage = ppl.calculus.staged
            staged = stage(bound, runtime.sources, store.device, grade) if grade > 1 else bound
            return ppl.compile(staged, store.device, hasty=grade == 0)

        run = runtime.cached((fn, role, settings, grade, signature_of(self.columns)), build)

        def call(seed: int, *arrays: Any, at: tuple[Arrays, Arrays] | None = None) -> Any:
            return ppl.to_numpy(run(seed, *(at or (store.weights, store.buffers)), *arrays))

        return call

    def trial(self, fn: Callable[..., Any], *settings: Hashable) -> Callable[..., Any]:
        """`compiled`, for a check that runs a few times on a few rows."""
        return self.compiled(fn, *settings, calls=0)

    def remembered(self, find: Callable[..., T], *settings: Hashable) -> T:
        """A fact about the programs, found once for data of this form."""
        key = (find, self.role, settings, signature_of(self.columns))
        return self.runtime.cached(key, lambda: find(self, *settings))

    def ownership(self, encoder_owns: tuple[str, ...] = ()) -> Ownership:
        trainable = tuple(self.runtime.store.weights)  # a user may freeze some between calls
        return self.remembered(Admitted._ownership, encoder_owns, trainable)

    def _ownership(self, encoder_owns: tuple[str, ...], _: object) -> Ownership:
        self.require_replay("Telling the encoder's weights from the generator's")
        store = self.runtime.store
        batch = self.runtime.place(self.probe_batch())
        at = functools.partial(self.programs, buffers=store.buffers, training=True)
        return find_owners(at, store.weights, batch, (*self.runtime.encoder_owns, *encoder_owns))

    def unreplayable(self) -> str | None:
        """A site that the guide can score only at the very tensor that it drew, if it has one."""
        return self.remembered(Admitted._unreplayable)

    def _unreplayable(self) -> str | None:
        store, guide = self.runtime.store, self.layout.run.guide.of_kind("latent")
        plain = ("Normal", "Bernoulli", "Categorical")  # these need no trial

        def replay(name: str, weights: Arrays, buffers: Arrays, batch: Batch) -> None:
            programs = self.programs(weights, buffers, self.role in TRAINING_ROLES)
            value = programs.trace(programs.guide, batch, score=False).sites[name].value
            programs.trace(programs.guide, batch, {name: value + 0})

        for name, site in guide.items():
            family = type(site.base).__name__
            if "StraightThrough" in family:
                return name
            if not family.startswith(plain):
                inputs = store.weights, store.buffers, self.runtime.place(self.probe_batch())
                try:
                    self.runtime.ppl.sketch(functools.partial(replay, name), store.device, *inputs)
                except (KeyError, NotImplementedError):  # a flow with no inverse
                    return name
        return None

    def require_replay(self, routine: str) -> None:
        if name := self.unreplayable():
            raise ProgramError(
                f"{routine} scores the guide at given values, and site {name!r} can be scored "
                "only at its own draws. Use a flow with an inverse or a plain discrete "
                "distribution, or train by pv.ELBO() or pv.IWAE."
            )

    def check_values(self) -> None:
        if source_of(self.columns) is None:
            return self.check_rows(self.columns, range(len(self)), Extremes())
        extremes = Extremes()
        stride = max(1, VALUES_A_CHECK // math.prod(self.columns[0].shape[1:]))
        for start in range(0, len(self), stride):
            block = take(self.columns, slice(start, start + stride))
            self.check_rows(block, range(start, len(self)), extremes)

    def check_rows(self, block: Columns, numbers: Any, extremes: Extremes) -> None:
        """Check those rows of a block that go beyond all earlier ones; `numbers` names them."""
        suspects = extremes.new_in(block)
        size = 64 if self.layout.values_per_example <= CHEAP_TO_CHECK else 8
        for start in range(0, len(suspects), size):
            rows = np.resize(suspects[start : start + size], size)
            batch = host_batch(block, self.intake, rows, 0)
            facts = self.trial(checks.measure_values)(0, self.runtime.place(batch))
            checks.judge_values(self.layout, facts, batch, [numbers[row] for row in rows])

    def check_whole_batch(self) -> None:
        """For programs that take one size of batch alone."""
        facts = self.trial(checks.measure_values)(0, self.runtime.place(self.columns))
        checks.judge_values(self.layout, facts, self.columns, range(2**62))

    def check_locality(self) -> None:
        sites = self.layout.run.model.sites | self.layout.run.guide.sites
        shapes = tuple(tuple(sites[m.name].distribution.batch_shape) for m in self.layout.marked)
        if shapes:
            measure = self.trial(locality.measure_mixing, shapes)
            locality.judge_mixing(measure(0, self.runtime.place(self.probe_batch())))

    def check_coupling(self, scoring: bool) -> None:
        """Refuse dependence on the batch that would make the loss, or the scores, wrong."""
        self.check_locality()
        if not scoring and all(map(self.layout.is_local, self.layout.sites())):
            return
        batch = self.probe_batch()
        kept = checks.KEPT_ROWS
        others = tuple(np.concatenate([x[:kept], _unlike(x[: len(x) - kept])]) for x in batch)
        batches = [self.runtime.place(arrays) for arrays in (batch, others)]
        # A shortcut may draw noise of its own, as diffusion draws its levels.
        if self.runtime.shortcut(self.role) or self.unreplayable():
            moved = checks.compare_same_seed(
                *(self.trial(checks.kept_terms)(0, b) for b in batches)
            )
        else:
            moved = self.trial(checks.measure_coupling)(0, *batches)
        checks.judge_coupling(self.layout, moved, scoring)


def _unlike(rows: np.ndarray) -> np.ndarray:
    """Other examples, even if the data has only one."""
    return perturbed(rows) if rows.dtype.kind == "f" else rows
