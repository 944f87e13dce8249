"""What training minimizes."""

from ppl_vae.objectives.base import Objective
from ppl_vae.objectives.elbo import ELBO

__all__ = ["ELBO", "Objective"]
