"""What training minimizes."""

from ppl_vae.objectives.base import Objective
from ppl_vae.objectives.elbo import ELBO
from ppl_vae.objectives.em import EMVAE
from ppl_vae.objectives.iwae import IWAE

__all__ = ["ELBO", "EMVAE", "IWAE", "Objective"]
