"""The record of a run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, repr=False)
class History:
    """One value for each step, in nats for one example. A skipped step holds NaN."""

    loss: np.ndarray
    """What the objective minimized, with its weights and training-only terms."""
    reconstruction: np.ndarray
    """E ln P_dec(y | z)"""
    kl: dict[str, np.ndarray]
    """ln P_enc - ln P_gen of each latent site"""
    steps_per_epoch: int
    device: str
    mode: str
    """How steps ran: "compiled", "traced", "CUDA graph", or "eager" and why."""
    validation_elbo: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The held-out ELBO after each epoch, and at the end."""
    records: dict[str, np.ndarray] = field(default_factory=dict)
    """What the guide noted by `ppl.record`, such as a codebook's usage."""
    validation_steps: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The number of steps before each held-out ELBO."""
    best_step: int | None = None
    """Under `patience`, the number of steps after which the weights that were kept stood."""
    resumed_at: int = 0
    """The number of steps that came from a checkpoint."""
    stopped_early: bool = False
    rank: int = 0
    """Which of the processes that trained together this is."""

    @property
    def elbo(self) -> np.ndarray:
        """The unweighted ELBO of each batch, in training mode."""
        return self.reconstruction - sum(self.kl.values())

    @property
    def skipped(self) -> int:
        """The number of steps that were not finite, and so changed nothing."""
        return int(np.isnan(self.loss).sum())

    def curves(self) -> dict[str, np.ndarray]:
        """Everything that has a value for each step, by name; `pandas.DataFrame` takes it."""
        totals = {"loss": self.loss, "elbo": self.elbo, "reconstruction": self.reconstruction}
        return totals | {f"kl/{name}": x for name, x in self.kl.items()} | self.records

    def plot(self) -> Any:
        """A matplotlib figure of the ELBO and its terms."""
        from ppl_vae.training.plot import plot_history

        return plot_history(self)

    def __repr__(self) -> str:
        parts = [f"ELBO {np.nanmean(self.elbo[-self.steps_per_epoch :]):.2f} in the last epoch"]
        parts += [f"{elbo:.2f} held out" for elbo in self.validation_elbo[-1:]]
        parts += [f"kept step {self.best_step}"] if self.best_step else []
        parts += ["stopped early"] if self.stopped_early else []
        parts += [f"{self.skipped} steps skipped"] if self.skipped else []
        return f"History({len(self.loss)} steps on {self.device}, {self.mode}: {', '.join(parts)})"
