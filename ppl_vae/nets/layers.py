"""A layer is an object whose NumPy array attributes are its initial weights."""

import copy
import math
from typing import Any, Self

import numpy as np

from ppl_vae.backends import Array, Backend

ACTIVATIONS = ("relu", "sigmoid", "silu", "softplus", "tanh")
MOST_WEIGHTS = 2**30


class Layer:
    ppl: Backend

    def bind_weights(self, ppl: Backend, name: str) -> Self:
        """A copy whose weights are param sites named `name.attribute`. `ppl.module` calls this."""
        bound = copy.copy(self)
        for attribute, value in vars(self).items():
            setattr(bound, attribute, _bind(ppl, f"{name}.{attribute}", value))
        bound.ppl = ppl
        return bound


def _bind(ppl: Backend, name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ppl.param(name, value)
    if isinstance(value, Layer):
        return value.bind_weights(ppl, name)
    if isinstance(value, list):
        return [_bind(ppl, f"{name}.{index}", part) for index, part in enumerate(value)]
    return value


def _uniform(rng: np.random.Generator, shape: tuple[int, ...], fans: int) -> np.ndarray:
    """Glorot and Bengio's start: variance 2 / (fan in + fan out)."""
    if math.prod(shape) > MOST_WEIGHTS:
        raise ValueError(f"A layer of shape {shape} has over 2^30 weights. Use smaller sizes.")
    return (2 * rng.random(shape, dtype=np.float32) - 1) * math.sqrt(6 / fans)


class Linear(Layer):
    """x W + b"""

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int) -> None:
        self.weight = _uniform(rng, (inputs, outputs), inputs + outputs)
        self.bias = np.zeros(outputs, np.float32)

    def __call__(self, x: Array) -> Array:
        return self.ppl.nn.linear(x, self.weight, self.bias)


class Conv(Layer):
    """A 3 x 3 convolution of channels-last images; each side becomes ceil(side / stride)."""

    def __init__(
        self, rng: np.random.Generator, inputs: int, outputs: int, stride: int = 1
    ) -> None:
        self.weight = _uniform(rng, (outputs, 3, 3, inputs), 9 * (inputs + outputs))
        self.bias = np.zeros(outputs, np.float32)
        self.stride = stride

    def __call__(self, x: Array) -> Array:
        return self.ppl.nn.conv(x, self.weight, self.bias, self.stride)
