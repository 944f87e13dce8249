"""Binary values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.likelihoods.base import Likelihood


@dataclass
class Bernoulli(Likelihood, name="bernoulli"):
    """P(y = 1) = sigmoid(output)"""

    def elementwise(self, output: Array) -> Any:
        return self.ppl.dist.Bernoulli(logits=output)

    def resting_output(self, y: np.ndarray) -> np.ndarray:
        """ln (ones + 1/2) / (zeros + 1/2), for each value"""
        return np.log((np.nansum(y, 0) + 0.5) / (np.nansum(1 - y, 0) + 0.5), dtype=np.float32)
