"""What every likelihood shares."""

from __future__ import annotations

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from array_api_compat import array_namespace

from ppl_vae.backends import Array
from ppl_vae.errors import ProgramError
from ppl_vae.nets import Layer

# Adam moves a weight by about its rate each step; without a gain a scale lags the networks.
GAIN = 10.0


@dataclasses.dataclass
class Likelihood(Layer, ABC):
    """P_dec(y | a decoder's output): a dataclass of settings, and a layer to a distribution.

    A subclass registers its name, as in `class Mine(Likelihood, name="mine")`, and gives
    `elementwise`.
    """

    by_name: ClassVar[dict[str, type[Likelihood]]] = {}
    name: ClassVar[str]
    log_size = None
    """Once bound, the log of each example's size factor, if the likelihood has `size_factor`."""
    if TYPE_CHECKING:  # no setting, and so no field
        shape: tuple[int, ...] = dataclasses.field(init=False)

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        Likelihood.by_name[name] = cls

    def sized(self, shape: tuple[int, ...]) -> Self:
        """A copy for examples of `shape`, with any weights of its own."""
        sized = copy.copy(self)
        sized.shape = shape
        return sized

    @property
    def output_shape(self) -> tuple[int, ...]:
        """What a decoder returns for one example."""
        return self.shape

    def for_each_feature(self) -> np.ndarray:
        """Zeros for a weight: one for each feature of a vector, and one for a whole image."""
        return np.zeros(self.shape if len(self.shape) == 1 else (1,), np.float32)

    def start(self, y: np.ndarray, size: np.ndarray | None) -> dict[str, np.ndarray]:
        """Values from a sample of the data, for weights that are otherwise zero at first."""
        return {}

    def resting_output(self, y: np.ndarray) -> np.ndarray | None:
        """The constant output that fits a sample of the data, if a decoder should start there."""
        return None

    @property
    def depth(self) -> int:
        """The number of `features` of each value. More than one lie along a new last axis."""
        return 1

    def features(self, y: Array) -> Array:
        """The data as an encoder sees it: near unit size."""
        return y

    def encoded(self, y: Array, missing: bool) -> Array:
        """With `missing`, each value's features and then 1; for NaN, only zeros."""
        if not missing:
            return self.features(y)
        xp = array_namespace(y)
        features = self.features(_filled(xp, y)).reshape(*y.shape, self.depth)
        seen = xp.astype(~xp.isnan(y), features.dtype)[..., None]
        return xp.concat([features * seen, seen], axis=-1)

    def observe(
        self, name: str, output: Any, y: Array, missing: bool, batch_dims: int = 1
    ) -> Array:
        """The sample statement. With `missing`, NaN is masked, and never reaches the density."""
        ppl, xp, whole = self.ppl, self.ppl.xp, self(output, batch_dims)
        if not missing:
            return ppl.sample(name, whole, obs=y)
        if whole.event_shape and not hasattr(whole, "reinterpreted_batch_ndims"):
            raise ProgramError(
                "missing=True needs values that are independent given z. Have the decoder return "
                "an array, or an elementwise distribution under .to_event(...)."
            )
        unit, seen = whole, ~xp.isnan(y)
        while hasattr(unit, "reinterpreted_batch_ndims"):
            unit = unit.base_dist
        for _ in unit.event_shape:  # values that are scored together count only together
            seen = xp.all(seen, axis=-1)
        masked = unit.mask(seen).to_event(len(whole.event_shape) - len(unit.event_shape))
        return ppl.sample(name, masked, obs=_filled(xp, y))

    @abstractmethod
    def elementwise(self, output: Array) -> Any:
        """The distribution of each value, or of each group of values along the last axis."""

    def __call__(self, output: Any, batch_dims: int = 1) -> Any:
        """The distribution of whole examples. A flat output is reshaped to them."""
        if hasattr(output, "log_prob"):
            return output
        batch, example = tuple(output.shape[:batch_dims]), tuple(output.shape[batch_dims:])
        wanted = self.output_shape
        if _squeezed(example) not in (_squeezed(wanted), (math.prod(wanted),)):
            raise ProgramError(
                f"The decoder returns shape {example} for an example, and the likelihood takes "
                f"{wanted}. Return that shape, or a flat vector of its size."
            )
        values = self.elementwise(output.reshape(*batch, *wanted))
        return values.to_event(len(self.shape) - len(values.event_shape))

    def to_json(self) -> dict[str, Any]:
        """Its name and settings, which `get_likelihood` reads back."""
        return {"name": self.name, **dataclasses.asdict(self)}


def _filled(xp: Any, y: Array) -> Array:
    return xp.where(xp.isnan(y), xp.zeros_like(y), y)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)
