"""The default networks between examples and vectors, chosen by a family's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass

from ppl_vae.errors import require_choice
from ppl_vae.nets.arguments import read_sizes, require_axes, seeded
from ppl_vae.nets.conv import ConvDecoder, ConvEncoder, image_shape
from ppl_vae.nets.layers import ACTIVATIONS
from ppl_vae.nets.mlp import MLP

DEFAULT_HIDDEN = {"mlp": (400, 200), "conv": (32, 64)}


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
        require_axes(self.shape)
        hidden = DEFAULT_HIDDEN[self.network] if self.hidden is None else self.hidden
        self.widths = read_sizes("hidden", hidden)
        self.rng = seeded(self.seed)

    def encoder(self, outputs: int) -> ConvEncoder | MLP:
        if self.network == "conv":
            return ConvEncoder(self.rng, self.shape, self.widths, outputs, self.activation)
        return MLP(self.rng, self.shape, self.widths, (outputs,), self.activation)

    def decoder(self, inputs: int, outputs: tuple[int, ...]) -> ConvDecoder | MLP:
        if self.network == "conv":
            image_shape(self.shape)
            return ConvDecoder(self.rng, inputs, self.widths, outputs, self.activation)
        return MLP(self.rng, (inputs,), self.widths[::-1], outputs, self.activation)
