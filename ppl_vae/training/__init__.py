"""Training: the step, the loop around it, and its record."""

from ppl_vae.training.callbacks import Progress, TensorBoard
from ppl_vae.training.fit import fit
from ppl_vae.training.history import History
from ppl_vae.training.svi import SVI

__all__ = ["SVI", "History", "Progress", "TensorBoard", "fit"]
