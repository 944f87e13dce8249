"""A `Density` as a Pyro distribution."""

import functools
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_vae.backends.density import Density


class Wrapped(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, density: Density) -> None:
        self.density = density
        super().__init__(torch.Size(density.batch_shape), torch.Size(density.event_shape))

    @property
    def support(self) -> Any:
        one = self.density.support(dist.constraints)
        return dist.constraints.independent(one, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.density.mean()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with torch.no_grad():
            return self.density.draw((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return self.density.log_prob(value)


@functools.cache
def _named(name: str) -> type:
    return type(name, (Wrapped,), {})


def distribution(density: Density) -> Any:
    return _named(type(density).__name__)(density)
