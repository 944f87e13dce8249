"""Which rows each step takes, and at what learning rate."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.backends.protocol import Plan
from ppl_vae.errors import require_choice

DEFAULT_RATE = 2e-3


@dataclass(frozen=True)
class Rates:
    """A function from step numbers to learning rates."""

    label: str
    at: Callable[[np.ndarray], np.ndarray]

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        return self.at(numbers)


def read_schedule(
    lr: Any, schedule: str | None, steps: int, default: float = DEFAULT_RATE
) -> Rates:
    """The "cosine" schedule rises for 2% of the run, and falls to 0."""
    require_choice("schedule", schedule, [None, "constant", "cosine"])
    if callable(lr):
        if schedule:
            raise ValueError("lr is already a schedule. Leave schedule= out.")
        return Rates("a function", lambda ns: _checked(np.array([float(lr(int(n))) for n in ns])))
    peak = _checked(np.array(default if lr is None else float(lr)))
    if (schedule or ("cosine" if lr is None else "constant")) == "constant":
        return Rates(str(peak), lambda numbers: np.full(len(numbers), peak))

    def cosine(numbers: np.ndarray) -> np.ndarray:
        rise = np.minimum(1, (numbers + 1) / max(1, steps // 50))
        return peak * rise * (1 + np.cos(np.pi * numbers / steps)) / 2

    return Rates(f"a cosine from {peak} over {steps} steps", cosine)


def _checked(rates: np.ndarray) -> np.ndarray:
    if not (np.isfinite(rates) & (rates >= 0)).all():
        raise ValueError(f"lr must be finite and not negative, not {rates.min()}.")
    return rates


class Planner:
    """Each epoch visits each row once. A short batch is filled up with masked other rows.

    `places` are those of a step's rows that this process takes; any past `batch_size` are masked.
    """

    def __init__(
        self,
        examples: int,
        batch_size: int,
        rates: list[Any],
        seed: int,
        shuffle: bool = True,
        steps_per_epoch: int | None = None,
        places: range | None = None,
    ) -> None:
        self.examples, self.batch_size, self.rates, self.seed = examples, batch_size, rates, seed
        self.steps_per_epoch = steps_per_epoch or math.ceil(examples / batch_size)
        self.places, self.shuffle = np.array(places or range(batch_size)), shuffle
        self.epoch = functools.lru_cache(2)(self._order)

    def _order(self, number: int) -> np.ndarray:
        return np.random.default_rng([self.seed, number]).permutation(self.examples)

    def rows(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Each step's rows, and which of them count."""
        epochs, within = np.divmod(np.arange(start, stop), self.steps_per_epoch)
        positions = within[:, None] * self.batch_size + self.places
        counts = (positions < self.examples) & (self.places < self.batch_size)
        rows = positions % self.examples
        for epoch in np.unique(epochs) if self.shuffle else ():
            rows[epochs == epoch] = self.epoch(int(epoch))[rows[epochs == epoch]]
        return rows, counts

    def plan(self, start: int, stop: int) -> Plan:
        rows, counts = self.rows(start, stop)
        rates = np.stack([rate(np.arange(start, stop)) for rate in self.rates], axis=1)
        return Plan(rows, counts.astype(np.float32), rates.astype(np.float32))
