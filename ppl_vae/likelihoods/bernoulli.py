"""Binary values."""

from dataclasses import dataclass
from typing import Any

from ppl_vae.backends import Array
from ppl_vae.likelihoods.base import Likelihood


@dataclass
class Bernoulli(Likelihood, name="bernoulli"):
    """P(y = 1) = sigmoid(output)"""

    def elementwise(self, output: Array) -> Any:
        return self.ppl.dist.Bernoulli(logits=output)
