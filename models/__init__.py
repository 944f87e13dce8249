"""The families. Each is a model and a guide, written once for both back ends."""

from ppl_vae.models.gaussian import GaussianVAE

__all__ = ["GaussianVAE"]
