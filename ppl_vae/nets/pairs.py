"""The default networks between examples and vectors, chosen by a family's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl_vae.errors import require_choice, require_count
from ppl_vae.nets.conv import ConvDecoder, ConvEncoder, image_shape
from ppl_vae.nets.layers import ACTIVATIONS
from ppl_vae.nets.mlp import MLP

DEFAULT_HIDDEN = {"mlp": (400, 200), "conv": (32, 64)}


def read_sizes(name: str, sizes: int | Sequence[int]) -> tuple[int, ...]:
    parts = sizes if isinstance(sizes, Sequence | np.ndarray) else [sizes]
    return tuple(require_count(f"Each entry of {name}", size) for size in parts)


@dataclass
class Networks:
    """Makes encoders and their mirror-image decoders, from one stream of random numbers."""

    shape: tuple[int, ...]
    network: str
    hidden: int | Sequence[int] | None
    activation: str
    seed: int

    def __post_init__(self) -> None:
        require_choice("network", self.network, DEFAULT_HIDDEN)
        require_choice("activation", self.activation, ACTIVATIONS)
        if not self.shape:
            raise ValueError("shape needs at least one axis. For single numbers, use shape=(1,).")
        hidden = DEFAULT_HIDDEN[self.network] if self.hidden is None else self.hidden
        self.widths = read_sizes("hidden", hidden)
        self.rng = np.random.default_rng(require_count("seed", self.seed, least=0))

    def encoder(self, outputs: int) -> ConvEncoder | MLP:
        if self.network == "conv":
            return ConvEncoder(self.rng, self.shape, self.widths, outputs, self.activation)
        return MLP(self.rng, self.shape, self.widths, (outputs,), self.activation)

    def decoder(self, inputs: int, outputs: tuple[int, ...]) -> ConvDecoder | MLP:
        if self.network == "conv":
            image_shape(self.shape)
            return ConvDecoder(self.rng, inputs, self.widths, outputs, self.activation)
        return MLP(self.rng, (inputs,), self.widths[::-1], outputs, self.activation)
