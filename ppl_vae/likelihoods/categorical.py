"""One of several classes for each value."""

from dataclasses import dataclass
from typing import Any

from array_api_compat import array_namespace, device

from ppl_vae.backends import Array, Backend
from ppl_vae.backends.density import Density
from ppl_vae.errors import require_count
from ppl_vae.likelihoods.base import Likelihood
from ppl_vae.nets.arithmetic import gumbel


class CategoricalValues(Density):
    """Unlike the back ends' own, it takes classes as floats, among which NaN can mark a hole."""

    def __init__(self, ppl: Backend, logits: Array) -> None:
        self.ppl, self.logits = ppl, ppl.nn.log_softmax(logits)
        self.batch_shape, self.classes = tuple(logits.shape[:-1]), logits.shape[-1]

    def support(self, constraints: Any) -> Any:
        return constraints.integer_interval(0, self.classes - 1)

    def log_prob(self, value: Array) -> Array:
        xp, inside = self.ppl.xp, (value >= 0) & (value < self.classes)
        index = xp.astype(xp.where(inside, value, xp.zeros_like(value)), xp.int32)
        return xp.where(inside, self.ppl.nn.pick(self.logits, index), -xp.inf)

    def draw(self, shape: tuple[int, ...]) -> Array:
        xp, logits = self.ppl.xp, self.ppl.xp.broadcast_to(self.logits, (*shape, self.classes))
        return xp.astype(xp.argmax(logits + gumbel(self.ppl, logits), axis=-1), logits.dtype)

    def mean(self) -> Array:
        """The likeliest class."""
        return self.ppl.xp.astype(self.ppl.xp.argmax(self.logits, axis=-1), self.logits.dtype)


@dataclass
class Categorical(Likelihood, name="categorical"):
    """P(y = k) = softmax(output)_k, for k from 0 to classes - 1"""

    classes: int | None = None

    def sized(self, shape: tuple[int, ...]) -> "Categorical":
        if self.classes is None:
            raise ValueError("Give the number of classes: likelihoods.Categorical(classes=5).")
        require_count("classes", self.classes, least=2)
        return super().sized(shape)

    @property
    def depth(self) -> int:
        return self.classes or 0

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.shape, self.depth)

    def features(self, y: Array) -> Array:
        xp = array_namespace(y)
        return xp.astype(y[..., None] == xp.arange(self.depth, device=device(y)), xp.float32)

    def elementwise(self, output: Array) -> Any:
        return self.ppl.distribution(CategoricalValues(self.ppl, output))
