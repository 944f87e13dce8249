"""Getting each stretch's rows to the engine: all at once, or a block at a time."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ppl_vae.backends.protocol import Engine, Plan
from ppl_vae.backends.team import Team
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.runtime import derive_seed
from ppl_vae.data import Columns, Extremes, signature_of, source_of, take
from ppl_vae.data.arrays import blank
from ppl_vae.training.plans import Planner
from ppl_vae.training.recipe import Recipe

RESIDENT_BYTES_ON_A_CPU = 2**29
RESIDENT_SHARE_OF_A_GPU = 1 / 3
MOST_PLANNED_ROWS = 2**22
BYTES_A_BLOCK = 2**26
# Each stretch is checked and can be undone, which costs a few steps' time.
FEWEST_STEPS_A_BLOCK, MOST_BYTES_A_BLOCK = 16, 2**28
Block = tuple[Columns, np.ndarray, np.ndarray]
"""Arrays, the place in them of each step's rows, and the number in the data of each place."""


class Resident:
    """All of the data stays on the device, in its compact dtype."""

    def __init__(self, data: Admitted, planner: Planner, engine: Engine) -> None:
        self.data, self.planner, self.engine = data, planner, engine
        self.longest = max(1, min(engine.chunk, MOST_PLANNED_ROWS // len(planner.places)))
        self.loaded = False

    def stretch(self, start: int, stop: int, next_stop: int) -> Plan:
        """Make the steps from `start` to `stop` ready, and look ahead as far as `next_stop`."""
        if not self.loaded:
            columns = take(self.data.columns, slice(None))
            if source_of(self.data.columns):
                self.data.check_rows(columns, range(len(self.data)), Extremes())
            self.load(columns)
        return self.planner.plan(start, stop)

    def load(self, columns: Columns) -> None:
        self.engine.load(tuple(self.data.runtime.store.place(x, compact=True) for x in columns))
        self.loaded = True

    def read_ahead(self, steps_done: int) -> None:
        """Called while a stretch runs."""

    def close(self) -> None:
        pass


class Streamed(Resident):
    """A thread gathers the next block of rows while the steps of this one run."""

    def __init__(self, data: Admitted, planner: Planner, engine: Engine, pause: int) -> None:
        super().__init__(data, planner, engine)
        step = len(planner.places) * _bytes_a_row(data.columns)
        fitting = max(BYTES_A_BLOCK // step, min(FEWEST_STEPS_A_BLOCK, MOST_BYTES_A_BLOCK // step))
        self.longest = max(1, min(self.longest, fitting, pause))
        self.capacity = self.longest * len(planner.places)
        self.extremes, self.checked_until = Extremes(), 0
        self.thread = ThreadPoolExecutor(1, "ppl_vae-prefetch")
        self.coming: Future[Block] | None = None

    def stretch(self, start: int, stop: int, next_stop: int) -> Plan:
        columns, places, numbers = self.block(start, stop, next_stop)
        epoch = self.planner.steps_per_epoch
        self.checked_until = self.checked_until or (math.ceil(start / epoch) + 1) * epoch
        if start < self.checked_until:  # the end of the first whole epoch
            self.data.check_rows(tuple(x[: len(numbers)] for x in columns), numbers, self.extremes)
        self.load(columns)
        return self.planner.plan(start, stop)._replace(rows=places)

    def block(self, start: int, stop: int, next_stop: int) -> Block:
        block = self.coming.result() if self.coming else self.gather(start, stop)
        if next_stop > stop:
            self.coming = self.thread.submit(self.gather, stop, next_stop)
        return block

    def gather(self, start: int, stop: int) -> Block:
        rows, _ = self.planner.rows(start, stop)
        numbers, places = np.unique(rows, return_inverse=True)
        columns = blank(signature_of(self.data.columns), self.capacity)
        batch = len(self.planner.places)
        for at in range(0, len(numbers), batch):
            parts = take(self.data.columns, numbers[at : at + batch])
            for column, part in zip(columns, parts, strict=True):
                column[at : at + len(part)] = part
        return columns, places.reshape(rows.shape), numbers

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)


class FromCode(Streamed):
    """Users' code reads ahead between steps: on a thread it would take their random numbers."""

    def __init__(self, data: Admitted, planner: Planner, engine: Engine, pause: int) -> None:
        super().__init__(data, planner, engine, pause)
        self.ready: deque[tuple[Columns, np.ndarray]] = deque()
        self.ahead = range(0)

    def block(self, start: int, stop: int, next_stop: int) -> Block:
        while len(self.ready) < stop - start:
            self.ready.append(self.read(start + len(self.ready)))
        columns, places = blank(signature_of(self.data.columns), self.capacity), []
        numbers: list[int] = []
        while self.ready:
            parts, rows = self.ready.popleft()
            places.append(len(numbers) + np.arange(len(self.planner.places)) % len(rows))
            for column, part in zip(columns, parts, strict=True):
                column[len(numbers) : len(numbers) + len(rows)] = part
            numbers += rows.tolist()
        self.ahead = range(stop, next_stop)
        return columns, np.stack(places), np.array(numbers)

    def read(self, step: int) -> tuple[Columns, np.ndarray]:
        rows, counts = self.planner.rows(step, step + 1)
        if not counts.any():  # this process has no row left in the epoch
            return take(self.data.columns, [0]), np.zeros(1, int)
        seed = 1 + derive_seed(self.planner.seed, step // self.planner.steps_per_epoch)
        return take(self.data.columns, rows[counts], seed), rows[counts]

    def read_ahead(self, steps_done: int) -> None:
        for step in self.ahead[len(self.ready) : steps_done]:
            self.ready.append(self.read(step))


def _bytes_a_row(columns: Columns) -> int:
    return sum(math.prod(x.shape[1:]) * min(x.dtype.itemsize, 4) for x in columns)


def make_supply(data: Admitted, recipe: Recipe, engine: Engine, team: Team, pause: int) -> Resident:
    """`pause` is the most steps that the run takes without a break."""
    batches, source, runtime = recipe.batches, source_of(data.columns), data.runtime
    in_order = bool(source and source.in_order)
    first = team.rank * batches.width if batches.shared else 0
    planner = Planner(
        len(data),
        batches.rows if batches.shared else batches.rows // team.size,
        recipe.rates,
        # A DistributedSampler's shards fit together only under one seed.
        recipe.seed if batches.shared or in_order else derive_seed(recipe.seed, team.rank),
        not in_order,
        batches.per_epoch,
        range(first, first + batches.width),
    )
    if source and source.runs_code:
        return FromCode(data, planner, engine, pause)
    free = runtime.ppl.memory(runtime.store.device)
    room = RESIDENT_BYTES_ON_A_CPU if free is None else RESIDENT_SHARE_OF_A_GPU * free
    fits = len(data) * _bytes_a_row(data.columns) <= room and not (source and source.compressed)
    if fits and team.size == 1:
        return Resident(data, planner, engine)
    return Streamed(data, planner, engine, pause)
