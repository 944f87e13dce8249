"""Declare, train and diagnose variational auto-encoders on Pyro and NumPyro."""

from ppl_vae.diagnostics import Report, Score, compare, diagnose, evaluate, log_densities
from ppl_vae.errors import CheckpointError, DataError, EagerWarning, ProgramError
from ppl_vae.loading import load
from ppl_vae.objectives import ELBO, EMVAE, IWAE
from ppl_vae.training import SVI, History, fit
from ppl_vae.vae import VAE

__all__ = [
    "ELBO",
    "EMVAE",
    "IWAE",
    "SVI",
    "VAE",
    "CheckpointError",
    "DataError",
    "EagerWarning",
    "History",
    "ProgramError",
    "Report",
    "Score",
    "compare",
    "diagnose",
    "evaluate",
    "fit",
    "load",
    "log_densities",
]
