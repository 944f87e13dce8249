"""Taking steps, so that none that is not finite reaches the weights."""

import warnings
from collections.abc import Callable

import numpy as np

from ppl_vae.backends import Backend
from ppl_vae.backends.protocol import Engine, Optimizer, Plan
from ppl_vae.training.step import SHARE

MOST_SKIPS_IN_A_ROW = 10
Metrics = dict[str, np.ndarray]
TERMS = {"kl": "the KL of site", "observed": "the log-density of site", "record": "the record"}


def joined(parts: list[Metrics]) -> Metrics:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Loop:
    """Steps run unguarded, and are taken again in halves if they leave anything not finite."""

    def __init__(self, ppl: Backend, engine: Engine, rule: Optimizer) -> None:
        self.ppl, self.engine, self.rule = ppl, engine, rule
        self.parts: list[Metrics] = []
        self.done = self.skips_in_a_row = 0
        self.warned = False
        # A mask among the buffers, or a best loss in an optimizer, may start out infinite.
        self.infinite = {name: np.isinf(x).sum() for name, x in self.carried().items()}

    def record(self, metrics: Metrics) -> None:
        self.parts.append(metrics)
        self.done += len(metrics["loss"])

    def advance(self, plan: Plan, tick: Callable[[int], object]) -> None:
        metrics, fault = self.attempt(plan, tick)
        steps = len(plan.rows)
        if fault is None:
            self.skips_in_a_row = 0
            self.record(metrics)
        elif steps > 1:
            for half in (plan.cut(0, steps // 2), plan.cut(steps // 2, steps)):
                self.advance(half, lambda _: None)
        else:
            self.skip(fault)
            self.record({name: np.full(1, np.nan, np.float32) for name in metrics})

    def skip(self, fault: str) -> None:
        if self.skips_in_a_row + 1 >= MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{MOST_SKIPS_IN_A_ROW} steps in a row were not finite, up to step {self.done}, "
                f"first in {fault}. The VAE keeps its last finite weights. Lower lr, standardize "
                "the data, or bound the scales."
            )
        if not self.warned:
            self.warned = True
            warnings.warn(f"Skipping step {self.done}: {fault} is not finite.", stacklevel=2)
        self.skips_in_a_row += 1
        self.engine.skip()

    def attempt(self, plan: Plan, tick: Callable[[int], object]) -> tuple[Metrics, str | None]:
        saved = self.engine.snapshot()
        fault: str | None = "an interrupted run"
        try:
            metrics = self.engine.run(plan, tick)
            share = metrics.pop(SHARE)
            metrics = {name: x / share for name, x in metrics.items()}
            fault = self.fault(metrics)
        finally:
            if fault:
                self.engine.restore(saved)
        return metrics, fault

    def fault(self, metrics: Metrics) -> str | None:
        for name in sorted(metrics, key=lambda name: (name == "loss", name)):
            if not np.isfinite(metrics[name]).all():
                kind, _, site = name.partition("/")
                return f"{TERMS[kind]} {site!r}" if site else f"the {name}"
        for name, array in self.carried().items():
            if not np.isfinite(array).all() and (
                np.isnan(array).any() or np.isinf(array).sum() > self.infinite.get(name, 0)
            ):
                return name
        return None

    def carried(self) -> dict[str, np.ndarray]:
        """All that a step hands on, by how a message would name it."""
        state = self.engine.state
        arrays = self.ppl.to_numpy(state.weights | state.buffers)
        return {f"the update of {name!r}": x for name, x in arrays.items()} | {
            f"entry {index} of the optimizer's state for {group} weights": x
            for group, own in state.optimizer.items()
            for index, x in enumerate(self.rule.export(own).arrays)
        }
