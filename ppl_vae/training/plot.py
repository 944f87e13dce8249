"""The picture of a history."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import pyplot

if TYPE_CHECKING:
    from ppl_vae.training.history import History

MOST_POINTS = 500
MOST_LABELS = 10


def _binned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means over equal runs of steps, without the skipped ones."""
    steps = np.flatnonzero(~np.isnan(values))
    bins = steps // math.ceil(len(values) / MOST_POINTS)
    counts = np.bincount(bins)
    x, y = (np.bincount(bins, w)[counts > 0] / counts[counts > 0] for w in (steps, values[steps]))
    return x + 1, y


def plot_history(history: "History") -> Any:
    panels = {
        "ELBO, nats": {"training": history.elbo},
        "reconstruction, nats": {"": history.reconstruction},
        "KL, nats": history.kl,
        "records": history.records,
    }
    panels = {title: curves for title, curves in panels.items() if curves}
    size = (4 * len(panels), 3)
    figure, (axes,) = pyplot.subplots(
        1, len(panels), figsize=size, layout="constrained", squeeze=False
    )
    for axis, (title, curves) in zip(axes, panels.items(), strict=True):
        for label, values in curves.items():
            axis.plot(*_binned(values), label=label)
        axis.set(title=title, xlabel="step")
    if len(history.validation_elbo):
        axes[0].plot(history.validation_steps, history.validation_elbo, ".-", label="held out")
    if history.best_step is not None:
        axes[0].axvline(history.best_step, color="gray", linestyle=":", label="best")
    for axis in axes:
        if 0 < len(axis.get_legend_handles_labels()[0]) <= MOST_LABELS:
            axis.legend()
    return figure
