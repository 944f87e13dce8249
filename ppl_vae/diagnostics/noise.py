"""A diffusion's bits against its noise level."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class NoiseProfile:
    """The area under the curve is the levels' part of the bound, in continuous time."""

    log_snr: np.ndarray
    bits: np.ndarray
    """Bits a dimension for each unit of log-SNR, as (points, examples)."""

    def plot(self) -> Any:
        """A matplotlib figure, with a band of two standard errors."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.4), layout="constrained")
        ax, mean = figure.subplots(), self.bits.mean(axis=1)
        error = 2 * self.bits.std(axis=1) / np.sqrt(self.bits.shape[1])
        ax.fill_between(self.log_snr, mean - error, mean + error, alpha=0.3, linewidth=0)
        ax.plot(self.log_snr, mean)
        ax.set(
            xlabel="log signal-to-noise ratio (noisy to clean)",
            ylabel="bits a dimension, for each unit",
            title=f"area: {np.trapezoid(mean, self.log_snr):.2f} bits a dimension",
            ylim=(0, None),
        )
        return figure
