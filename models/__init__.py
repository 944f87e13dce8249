"""The families. Each is a model and a guide, written once for both back ends."""

from ppl_vae.models.categorical import CategoricalVAE
from ppl_vae.models.gaussian import GaussianVAE
from ppl_vae.models.helmholtz import HelmholtzMachine
from ppl_vae.models.semi_supervised import SemiSupervisedVAE

__all__ = ["CategoricalVAE", "GaussianVAE", "HelmholtzMachine", "SemiSupervisedVAE"]
