"""The multilayer perceptron."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.nets.layers import Layer, Linear


class MLP(Layer):
    """Maps (..., *inputs) to (..., *outputs), with no activation after the last layer."""

    def __init__(
        self,
        rng: np.random.Generator,
        inputs: tuple[int, ...],
        hidden: Sequence[int],
        outputs: tuple[int, ...],
        activation: str,
    ) -> None:
        widths = [math.prod(inputs), *hidden, math.prod(outputs)]
        self.layers = [Linear(rng, *pair) for pair in itertools.pairwise(widths)]
        self.inputs, self.outputs, self.activation = inputs, outputs, activation

    def __call__(self, x: Array) -> Array:
        batch = x.shape[: x.ndim - len(self.inputs)]
        x = x.reshape(*batch, math.prod(self.inputs))
        for layer in self.layers[:-1]:
            x = self.ppl.nn.activation(self.activation, layer(x))
        return self.layers[-1](x).reshape((*batch, *self.outputs))
