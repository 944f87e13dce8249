"""Taking steps, so that none that is not finite reaches the weights."""

import warnings
from collections.abc import Callable

import numpy as np

from ppl_vae.backends import Backend
from ppl_vae.backends.protocol import Engine, Plan

MOST_SKIPS_IN_A_ROW = 10
Metrics = dict[str, np.ndarray]


def joined(parts: list[Metrics]) -> Metrics:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Loop:
    """Steps run unguarded, and are taken again in halves if they leave anything not finite."""

    def __init__(self, ppl: Backend, engine: Engine) -> None:
        self.ppl, self.engine = ppl, engine
        self.skips_in_a_row = 0
        self.warned = False

    def advance(self, plan: Plan, first: int, tick: Callable[[int], object]) -> Metrics:
        metrics, fault = self.attempt(plan, lambda done: tick(first + done))
        if fault is None:
            self.skips_in_a_row = 0
            return metrics
        steps = len(plan.rows)
        if steps > 1:
            half = steps // 2
            parts = [(0, half), (half, steps)]
            return joined([self.advance(plan.cut(*p), first + p[0], lambda _: None) for p in parts])
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{self.skips_in_a_row} steps in a row were not finite, up to step {first}, first "
                f"in {fault}. The VAE keeps its last finite weights. Lower lr, standardize the "
                "data, or bound the scales."
            )
        if not self.warned:
            self.warned = True
            warnings.warn(f"Skipping step {first}: {fault} is not finite.", stacklevel=2)
        self.engine.skip()
        return {name: np.full(1, np.nan) for name in metrics}

    def attempt(self, plan: Plan, tick: Callable[[int], object]) -> tuple[Metrics, str | None]:
        saved = self.engine.snapshot()
        fault: str | None = "an interrupted run"
        try:
            metrics = self.engine.run(plan, tick)
            fault = self.fault(metrics)
        finally:
            if fault:
                self.engine.restore(saved)
        return metrics, fault

    def fault(self, metrics: Metrics) -> str | None:
        for name in sorted(metrics, key=lambda name: (name == "loss", name)):
            if not np.isfinite(metrics[name]).all():
                site = name.removeprefix("kl/")
                return f"the {name}" if site == name else f"the KL of site {site!r}"
        state = self.engine.state
        for name, array in self.ppl.to_numpy(state.weights | state.buffers).items():
            if (np.isnan(array) if name in state.buffers else ~np.isfinite(array)).any():
                return f"the update of {name!r}"
        return None
