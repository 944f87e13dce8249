"""The families. Each is a model and a guide, written once for both back ends."""

from ppl_vae.models.categorical import CategoricalVAE
from ppl_vae.models.conditions import Condition
from ppl_vae.models.gaussian import GaussianVAE
from ppl_vae.models.helmholtz import HelmholtzMachine
from ppl_vae.models.semi_supervised import SemiSupervisedVAE
from ppl_vae.models.tabular import TabularVAE

__all__ = [
    "CategoricalVAE",
    "Condition",
    "GaussianVAE",
    "HelmholtzMachine",
    "SemiSupervisedVAE",
    "TabularVAE",
]
