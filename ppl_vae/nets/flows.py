"""A conditional normalizing flow whose two directions cost the same."""

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array
from ppl_vae.nets.layers import Layer, Linear

MOST_LOG_SCALE = 2.0


class Coupling(Layer):
    """An affine coupling (Dinh, Sohl-Dickstein and Bengio 2017): y = x exp(s) + t.

    s and t are zero on the units that it keeps, and functions of those and of the context on the
    others. The context also gates the hidden layer, so that how units depend on each other can
    differ from one example to the next.
    """

    def __init__(
        self, rng: np.random.Generator, kept: np.ndarray, context: int, hidden: int
    ) -> None:
        self.kept = tuple(kept.tolist())  # not an array, which would be a weight
        self.hidden = Linear(rng, len(kept), hidden)
        self.conditioning = Linear(rng, context, 2 * hidden)
        self.output = Linear(rng, hidden, 2 * len(kept))
        self.output.weight *= 0.1  # start close to the identity

    def __call__(self, x: Array, context: Array) -> tuple[Array, Array]:
        """s and t, which are the same for x as for y."""
        xp, size = self.ppl.xp, len(self.kept)
        kept = xp.asarray(self.kept, dtype=x.dtype, device=device(context))
        conditioning, hidden = self.conditioning(context), self.hidden(x * kept)
        gate, bias = conditioning[..., : hidden.shape[-1]], conditioning[..., hidden.shape[-1] :]
        output = self.output(self.ppl.nn.activation("silu", hidden + bias) * (1 + gate))
        log_scale = MOST_LOG_SCALE * xp.tanh(output[..., :size] / MOST_LOG_SCALE)
        return log_scale * (1 - kept), output[..., size:] * (1 - kept)


class CouplingFlow(Layer):
    """Couplings in pairs, each pair over a new random split of the units; a `calculus.Warp`."""

    def __init__(
        self, rng: np.random.Generator, size: int, context: int, layers: int, hidden: int
    ) -> None:
        self.couplings = []
        for index in range(layers):
            if index % 2 == 0:
                half = rng.permutation(size) < size // 2
            self.couplings.append(Coupling(rng, half ^ bool(index % 2), context, hidden))

    def forward(self, x: Array, context: Array) -> Array:
        for coupling in self.couplings:
            log_scale, shift = coupling(x, context)
            x = x * self.ppl.xp.exp(log_scale) + shift
        return x

    def inverse(self, y: Array, context: Array) -> tuple[Array, Array]:
        log_det = 0.0
        for coupling in reversed(self.couplings):
            log_scale, shift = coupling(y, context)
            y = (y - shift) * self.ppl.xp.exp(-log_scale)
            log_det = log_det - self.ppl.xp.sum(log_scale, axis=-1)
        return y, log_det
