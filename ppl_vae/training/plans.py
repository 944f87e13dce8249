"""Which rows each step takes, and at what learning rate."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_vae.backends.protocol import Plan
from ppl_vae.errors import require_choice

DEFAULT_RATE = 2e-3
Rates = Callable[[np.ndarray], np.ndarray]


def read_schedule(lr: Any, schedule: str | None, steps: int, default: float) -> Rates:
    """A function from step numbers to rates. "cosine" rises for 2% of the run and falls to 0."""
    require_choice("schedule", schedule, [None, "constant", "cosine"])
    if callable(lr):
        if schedule:
            raise ValueError("lr is already a schedule. Leave schedule= out.")
        return lambda numbers: _checked(np.array([float(lr(int(n))) for n in numbers]))
    peak = _checked(np.array(default if lr is None else float(lr)))
    if (schedule or ("cosine" if lr is None else "constant")) == "constant":
        return lambda numbers: np.full(len(numbers), peak)

    def cosine(numbers: np.ndarray) -> np.ndarray:
        rise = np.minimum(1, (numbers + 1) / max(1, steps // 50))
        return peak * rise * (1 + np.cos(np.pi * numbers / steps)) / 2

    return cosine


def _checked(rates: np.ndarray) -> np.ndarray:
    if not (np.isfinite(rates) & (rates >= 0)).all():
        raise ValueError(f"lr must be finite and not negative, not {rates.min()}.")
    return rates


class Planner:
    """Each epoch visits each row once. A short last batch is filled up with masked other rows."""

    def __init__(self, examples: int, batch_size: int, rates: list[Rates], seed: int) -> None:
        self.examples, self.batch_size, self.rates, self.seed = examples, batch_size, rates, seed
        self.steps_per_epoch = math.ceil(examples / batch_size)
        self.epoch = functools.lru_cache(1)(self._shuffle)

    def _shuffle(self, number: int) -> np.ndarray:
        order = np.random.default_rng([self.seed, number]).permutation(self.examples)
        return np.resize(order, (self.steps_per_epoch, self.batch_size))

    def plan(self, start: int, stop: int) -> Plan:
        numbers = np.arange(start, stop)
        epochs, places = np.divmod(numbers, self.steps_per_epoch)
        rows = np.stack([self.epoch(int(e))[p] for e, p in zip(epochs, places, strict=True)])
        row_mask = places[:, None] * self.batch_size + np.arange(self.batch_size) < self.examples
        rates = np.stack([rate(numbers) for rate in self.rates], axis=1)
        return Plan(rows, row_mask.astype(np.float32), rates.astype(np.float32))
