"""Taking one row of a table: its times, its memory and its result."""

import itertools
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Lap = Callable[[float], None]
"""A training loop calls it after each epoch, with that epoch's mean loss for one example."""


class Settings(NamedTuple):
    device: str
    quick: bool

    @classmethod
    def here(cls, quick: bool) -> "Settings":
        import torch

        return cls("cuda" if torch.cuda.is_available() else "cpu", quick)

    def pick(self, quick: Any, cpu: Any, gpu: Any) -> Any:
        return quick if self.quick else cpu if self.device == "cpu" else gpu


class Table(NamedTuple):
    title: str
    unit: str
    tolerance: float
    """How far a row's result may lie from the first row's, as a share of that."""


class Row(NamedTuple):
    table: Table
    name: str
    steady: float
    """Milliseconds a unit."""
    start: float
    """The seconds that come on top of that before the first result: checks and compilation."""
    whole: float
    memory: float
    """Megabytes at the peak: of the process, or on a GPU of its arrays there."""
    result: float


class Job(NamedTuple):
    name: str
    rows: Callable[[], list[Row]]


def run_on(cores: set[int], fn: Callable[..., Any], *arguments: Any) -> Any:
    os.sched_setaffinity(0, cores)
    return fn(*arguments)


def _begin(tf32: bool) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
    return time.perf_counter()


def _peak() -> float:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    if (jax := sys.modules.get("jax")) and jax.default_backend() == "gpu":
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def of_training(table: Table, name: str, train: Callable[[Lap], object], steps: int) -> Row:
    """The steady state is the median epoch after the first. An epoch has `steps` steps."""
    laps: list[tuple[float, float]] = []
    started = _begin(tf32=True)  # as is jax's default
    train(lambda loss: laps.append((float(loss), time.perf_counter())))
    whole = time.perf_counter() - started
    epoch = statistics.median(b[1] - a[1] for a, b in itertools.pairwise(laps))
    start = max(0, laps[0][1] - started - epoch)
    return Row(table, name, 1e3 * epoch / steps, start, whole, _peak(), laps[-1][0])


def of_calls(
    table: Table, name: str, call: Callable[[], float], units: float, again: int = 2
) -> Row:
    """The steady state is the median call after the first. A call does `units` units."""
    marks = [_begin(tf32=False)]
    for _ in range(1 + again):
        result = float(call())
        marks.append(time.perf_counter())
    first, *later = (b - a for a, b in itertools.pairwise(marks))
    steady = statistics.median(later)
    return Row(table, name, 1e3 * steady / units, max(0, first - steady), first, _peak(), result)


def fit_with(
    lap: Lap, vae: Any, data: Any, objective: Any = None, curve: str = "loss", **options: Any
) -> Any:
    """`pv.fit`, which calls `lap` after each epoch with the mean size of a curve of its history."""
    import ppl_vae as pv

    losses: list[float] = []

    def report(progress: Any) -> None:
        losses.extend(abs(getattr(progress.recent, curve)))
        if progress.epoch.is_integer():
            lap(statistics.fmean(losses))
            losses.clear()

    return pv.fit(vae, data, objective, callbacks=report, progress=False, **options)
