"""Networks that take a class beside their other input."""

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array, Backend
from ppl_vae.nets.layers import Layer, Linear
from ppl_vae.nets.mlp import MLP
from ppl_vae.nets.pairs import Networks

ENUMERATE = {"enumerate": "parallel"}


def one_hot(ppl: Backend, classes: int, index: Array) -> Array:
    chosen = index[..., None] == ppl.xp.arange(classes, device=device(index))
    return ppl.xp.astype(chosen, ppl.xp.float32)


def joined(ppl: Backend, first: Array, second: Array) -> Array:
    """Two vectors end to end. An enumerated one may have more leading axes than the other."""
    batch = np.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    parts = [ppl.xp.broadcast_to(x, (*batch, x.shape[-1])) for x in (first, second)]
    return ppl.xp.concat(parts, axis=-1)


class ClassEncoder(Layer):
    """A Normal's loc and raw scale from an example and a class.

    The class enters late, so that enumeration runs the large part once for all classes.
    """

    def __init__(self, networks: Networks, classes: int, latent: int) -> None:
        width, self.activation = (networks.widths or (latent,))[-1], networks.activation
        self.trunk = networks.encoder(width)
        self.shift = Linear(networks.rng, classes, width)
        self.head = MLP(networks.rng, (width,), (), (2 * latent,), networks.activation)

    def __call__(self, y: Array, one_hot_class: Array) -> Array:
        hidden = self.trunk(y) + self.shift(one_hot_class)
        return self.head(self.ppl.nn.activation(self.activation, hidden))
