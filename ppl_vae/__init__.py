"""Declare, train and diagnose variational auto-encoders on Pyro and NumPyro."""

from ppl_vae.diagnostics import Report as Report
from ppl_vae.diagnostics import Score as Score
from ppl_vae.diagnostics import compare, diagnose, evaluate, log_densities
from ppl_vae.errors import CheckpointError, DataError, EagerWarning, ProgramError
from ppl_vae.loading import load
from ppl_vae.objectives import ELBO, EMVAE, IWAE
from ppl_vae.training import SVI, fit
from ppl_vae.training import History as History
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
    "ProgramError",
    "compare",
    "diagnose",
    "evaluate",
    "fit",
    "load",
    "log_densities",
]
