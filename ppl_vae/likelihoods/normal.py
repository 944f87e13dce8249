"""Real values."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.likelihoods.base import Likelihood

# Adam moves a weight by about its rate each step; without a gain the scale lags the networks.
GAIN = 10.0


@dataclass
class Normal(Likelihood, name="normal"):
    """y ~ N(output, scale^2), with a fixed `scale`, or a learned one of floor + exp(10 w).

    A vector learns one scale for each feature, and an image one in all.
    """

    scale: float | None = None
    floor: float = 1e-3
    if TYPE_CHECKING:
        raw_scale: Array = field(init=False)

    def __post_init__(self) -> None:
        if not (self.floor > 0 and (self.scale is None or self.scale > 0)):
            raise ValueError(f"scale and floor must be positive, not {self.scale}, {self.floor}.")

    def sized(self, shape: tuple[int, ...]) -> Self:
        sized = super().sized(shape)
        if self.scale is None:
            sized.raw_scale = np.zeros(shape if len(shape) == 1 else (1,), np.float32)
        return sized

    def elementwise(self, output: Array) -> Any:
        xp = self.ppl.xp
        if self.scale is None:
            return self.ppl.dist.Normal(output, self.floor + xp.exp(GAIN * self.raw_scale))
        return self.ppl.dist.Normal(output, xp.full((1,), self.scale, dtype=output.dtype))
