"""Real values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from array_api_compat import array_namespace, device

from ppl_vae.backends import Array
from ppl_vae.likelihoods.base import GAIN, Likelihood

Setting = float | Sequence[float]
"""One number, or one for each feature along the last axis."""


def _times(x: Array, setting: Setting, power: int = 1) -> Array:
    return x if setting == 1 else x * _array(setting, x) ** power


def _array(setting: Setting, like: Array) -> Any:
    if isinstance(setting, float):
        return setting
    return array_namespace(like).asarray(setting, dtype=like.dtype, device=device(like))


@dataclass
class Normal(Likelihood, name="normal"):
    """y / unit ~ N(output, scale^2). The density is that of y itself.

    Args:
        scale: a fixed one. By default it is floor + exp(10 w), with a learned w for each feature
            of a vector, or one for a whole image.
        floor: the least learned scale.
        unit: the size of the data. Like `floor`, it is one number, or one for each feature.
    """

    scale: float | None = None
    floor: Setting = 1e-3
    unit: Setting = 1.0
    if TYPE_CHECKING:
        raw_scale: Array = field(init=False)

    def __post_init__(self) -> None:
        floor, unit = np.asarray(self.floor, float), np.asarray(self.unit, float)
        if not (floor.min() > 0 and unit.min() > 0 and (self.scale is None or self.scale > 0)):
            raise ValueError(f"scale, floor and unit must be positive, unlike in {self}.")
        # Not arrays, which would be weights.
        self.floor, self.unit = (tuple(x.tolist()) if x.ndim else float(x) for x in (floor, unit))

    def sized(self, shape: tuple[int, ...]) -> Self:
        sized = super().sized(shape)
        if self.scale is None:
            sized.raw_scale = sized.for_each_feature()
        return sized

    def features(self, y: Array) -> Array:
        return _times(y, self.unit, -1)

    def loc_and_scale(self, output: Array) -> tuple[Array, Array]:
        xp = self.ppl.xp
        if self.scale is None:
            scale = _array(self.floor, output) + xp.exp(GAIN * self.raw_scale)
        else:
            scale = xp.full((1,), self.scale, dtype=output.dtype)
        return _times(output, self.unit), _times(scale, self.unit)

    def elementwise(self, output: Array) -> Any:
        return self.ppl.dist.Normal(*self.loc_and_scale(output))
