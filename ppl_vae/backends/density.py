"""A distribution written once, which `Backend.distribution` makes a native one."""

from abc import ABC, abstractmethod
from typing import Any

from ppl_vae.backends.protocol import Array


class Density(ABC):
    """It is not reparameterized. The native distribution takes the subclass's name."""

    batch_shape: tuple[int, ...]
    event_shape: tuple[int, ...] = ()

    @abstractmethod
    def support(self, constraints: Any) -> Any:
        """The support of one value, from the back end's `constraints` module."""

    @abstractmethod
    def log_prob(self, value: Array) -> Array: ...

    @abstractmethod
    def draw(self, shape: tuple[int, ...]) -> Array:
        """One draw from ambient noise. `shape` ends in the batch shape, and omits the event's."""

    def mean(self) -> Array:
        raise NotImplementedError
