"""Scores, and how far the encoder is from the true posterior."""

from ppl_vae.diagnostics.comparison import Comparison, compare
from ppl_vae.diagnostics.densities import log_densities
from ppl_vae.diagnostics.diagnosis import diagnose
from ppl_vae.diagnostics.evidence import Score, evaluate
from ppl_vae.diagnostics.reference import Reference, reference_posterior
from ppl_vae.diagnostics.report import Report

__all__ = [
    "Comparison",
    "Reference",
    "Report",
    "Score",
    "compare",
    "diagnose",
    "evaluate",
    "log_densities",
    "reference_posterior",
]
