"""Scores, and how far the encoder is from the true posterior."""

from ppl_vae.diagnostics.densities import log_densities
from ppl_vae.diagnostics.evidence import Score, evaluate
from ppl_vae.diagnostics.report import Report, diagnose

__all__ = ["Report", "Score", "diagnose", "evaluate", "log_densities"]
