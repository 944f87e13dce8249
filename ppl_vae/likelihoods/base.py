"""What every likelihood shares."""

from __future__ import annotations

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ppl_vae.backends import Array
from ppl_vae.errors import ProgramError
from ppl_vae.nets import Layer


@dataclasses.dataclass
class Likelihood(Layer, ABC):
    """A dataclass of settings, and a layer from a decoder's output to a distribution."""

    by_name: ClassVar[dict[str, type[Likelihood]]] = {}
    name: ClassVar[str]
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

    def features(self, y: Array) -> Array:
        """The data as an encoder sees it: near unit size."""
        return y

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
        return {"name": self.name, **dataclasses.asdict(self)}


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)
