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

    def silu(self, x: Array) -> Array:
        return self.ppl.nn.activation("silu", x)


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
    """x W + b; `gain` scales the initial W."""

    def __init__(
        self, rng: np.random.Generator, inputs: int, outputs: int, gain: float = 1.0
    ) -> None:
        self.weight = gain * _uniform(rng, (inputs, outputs), inputs + outputs)
        self.bias = np.zeros(outputs, np.float32)

    def __call__(self, x: Array) -> Array:
        return self.ppl.nn.linear(x, self.weight, self.bias)


class Conv(Layer):
    """A convolution of channels-last images; each side becomes ceil(side / stride)."""

    def __init__(
        self,
        rng: np.random.Generator,
        inputs: int,
        outputs: int,
        stride: int = 1,
        window: tuple[int, int] = (3, 3),
        gain: float = 1.0,
    ) -> None:
        fans = math.prod(window) * (inputs + outputs)
        self.weight = gain * _uniform(rng, (outputs, *window, inputs), fans)
        self.bias = np.zeros(outputs, np.float32)
        self.stride = stride

    def __call__(self, x: Array) -> Array:
        return self.ppl.nn.conv(x, self.weight, self.bias, self.stride)


class Depthwise(Layer):
    """A convolution of each channel alone."""

    def __init__(self, rng: np.random.Generator, channels: int, window: tuple[int, int]) -> None:
        self.weight = _uniform(rng, (channels, *window), 2 * math.prod(window))
        self.bias = np.zeros(channels, np.float32)

    def __call__(self, x: Array) -> Array:
        return self.ppl.nn.depthwise(x, self.weight, self.bias)


class Norm(Layer):
    """Layer normalization over the last axis (Ba, Kiros and Hinton 2016). It keeps no state."""

    def __init__(self, width: int) -> None:
        self.gain, self.bias = np.ones(width, np.float32), np.zeros(width, np.float32)

    def __call__(self, x: Array) -> Array:
        return self.ppl.nn.layer_norm(x, self.gain, self.bias)


class Embedding(Layer):
    """A learned vector for each index, which starts with standard deviation `scale`."""

    def __init__(self, rng: np.random.Generator, count: int, width: int, scale: float) -> None:
        self.table = scale * _uniform(rng, (count, width), 2)

    def __call__(self, index: Array) -> Array:
        return self.ppl.nn.embed(self.table, index)
