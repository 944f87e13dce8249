"""The families. Each is a model and a guide, written once for both back ends."""

from ppl_vae.models.autoregressive import Autoregressive
from ppl_vae.models.categorical import CategoricalVAE
from ppl_vae.models.chain import Chain
from ppl_vae.models.conditions import Condition
from ppl_vae.models.diffusion import Diffusion
from ppl_vae.models.gaussian import GaussianVAE
from ppl_vae.models.helmholtz import HelmholtzMachine
from ppl_vae.models.hierarchical import HierarchicalVAE
from ppl_vae.models.nvae import NVAE
from ppl_vae.models.semi_supervised import SemiSupervisedVAE
from ppl_vae.models.tabular import TabularVAE
from ppl_vae.models.vq import VQVAE

__all__ = [
    "NVAE",
    "VQVAE",
    "Autoregressive",
    "CategoricalVAE",
    "Chain",
    "Condition",
    "Diffusion",
    "GaussianVAE",
    "HelmholtzMachine",
    "HierarchicalVAE",
    "SemiSupervisedVAE",
    "TabularVAE",
]
