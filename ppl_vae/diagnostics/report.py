"""What `diagnose` found."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ppl_vae.diagnostics import export, pareto, summary, verdict
from ppl_vae.diagnostics.annealing import Bounds
from ppl_vae.diagnostics.calibration import Calibration
from ppl_vae.diagnostics.collapse import Collapse
from ppl_vae.diagnostics.evidence import Score
from ppl_vae.diagnostics.gap import Gap, Weights
from ppl_vae.diagnostics.reference import Reference
from ppl_vae.diagnostics.refinement import Refined


@dataclass(frozen=True, repr=False)
class Report:
    """Figures are arrays with one value for each example, in nats.

    Each `..._error` is a Monte Carlo standard error. It does not cover the amount by which a
    sampled gap falls short, which `bounds` and `pareto_k` speak to. A check that was not run is
    None.
    """

    measured: Gap
    weights: Weights
    latents: dict[str, np.ndarray]
    """Draws from the encoder, as (draws, examples, ...)."""
    log_likelihood: np.ndarray
    """ln P_dec(y | z) at those draws."""
    observed: dict[str, np.ndarray]
    refined: Refined | None
    bounds: Bounds | None
    reference: Reference | None
    calibration: Calibration | None
    collapse: Collapse | None
    predictive: dict[str, np.ndarray] | None
    """New draws of each observed site, through the encoder, as (draws, examples, ...)."""
    skipped: dict[str, str]
    """The checks that do not apply to these programs, each with the reason."""
    fingerprint: str
    discrete: frozenset[str]
    """The names of the discrete sites."""

    @property
    def method(self) -> str:
        """It is "exact", "annealed", "importance", "declared" by a family, or "bound": no gap."""
        return self.measured.method

    @property
    def elbo(self) -> np.ndarray:
        return self.measured.elbo

    @property
    def log_evidence(self) -> np.ndarray:
        return self.measured.log_evidence

    @property
    def gap(self) -> np.ndarray:
        """KL(P_enc(z | y), P_gen(z | y)) = ln p(y) - ELBO; a sampled figure is a lower estimate."""
        gap = np.nan * self.elbo if self.method == "bound" else self.log_evidence - self.elbo
        # Only annealing, whose draws are not the ELBO's, can go below zero by more than rounding.
        return gap if self.method == "annealed" else np.maximum(gap, 0)

    @property
    def gap_error(self) -> np.ndarray:
        return self.measured.gap_error

    @property
    def amortization_gap(self) -> np.ndarray | None:
        """What fitting the guide to this example alone gains."""
        return self.refined.elbo - self.elbo if self.refined else None

    @property
    def amortization_error(self) -> np.ndarray | None:
        return np.hypot(self.refined.elbo_error, self.measured.elbo_error) if self.refined else None

    @property
    def approximation_gap(self) -> np.ndarray | None:
        """What then remains, because the posterior lies outside the guide's family."""
        return self.log_evidence - self.refined.elbo if self.refined else None

    @property
    def approximation_error(self) -> np.ndarray | None:
        return (
            np.hypot(self.refined.elbo_error, self.measured.evidence_error)
            if self.refined
            else None
        )

    @property
    def score(self) -> Score:
        """What `evaluate` gives with the same draws."""
        return self.weights.score

    @property
    def pareto_k(self) -> np.ndarray:
        """The tail of the importance weights; above `good_k`, they understate the gap."""
        return self.weights.pareto_k

    @property
    def tail(self) -> np.ndarray:
        """It is "fitted", or why k is not finite: "flat", "tied", "collapsed" or "undefined"."""
        return self.weights.tail

    @property
    def good_k(self) -> float:
        return pareto.good_k(self.score.draws)

    @property
    def importance_ess(self) -> np.ndarray:
        return np.where(self.tail == "undefined", np.nan, self.score.ess)

    @functools.cached_property
    def findings(self) -> dict[str, str]:
        """Each finding's name and sentence, the weightiest first."""
        return verdict.findings(self)

    @property
    def verdict(self) -> str:
        return " ".join(self.findings.values())

    def __repr__(self) -> str:
        return summary.as_text(self)

    def to_arviz(self) -> Any:
        """A DataTree for ArviZ; `export.to_tree` lists its groups."""
        return export.to_tree(self)

    def plot(self) -> Any:
        """One matplotlib figure with a panel for each check that was run."""
        from ppl_vae.diagnostics import plots

        return plots.overview(self)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file, written to `path` if there is one."""
        from ppl_vae.diagnostics import page

        text = page.document(self)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def _repr_html_(self) -> str:
        from ppl_vae.diagnostics import page

        return page.fragment(self)
