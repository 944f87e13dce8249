"""Timing several contenders side by side."""

import statistics
import time
from collections.abc import Callable


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def in_turns(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each contender's own measurement. Taking turns spreads any drift evenly."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def per_step(run: Callable[[int], object], steps: int) -> Callable[[], float]:
    """Milliseconds a step in the steady state: a long call less a short one, so no set-up."""
    short = max(2, steps // 20)
    run(short), run(short + steps)  # a peer compiles for each length
    return lambda: 1e3 * (seconds(lambda: run(short + steps)) - seconds(lambda: run(short))) / steps
