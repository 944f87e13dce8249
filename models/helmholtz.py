"""The Helmholtz machine of Dayan, Hinton, Neal and Zemel (1995)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.likelihoods import Likelihood
from ppl_vae.models.chain import Chain
from ppl_vae.models.family import Conditioning, Family
from ppl_vae.nets import MLP
from ppl_vae.nets.arguments import read_sizes, require_axes, seeded
from ppl_vae.objectives import EMVAE


class HelmholtzMachine(Family, Chain):
    """y <-> z1 <-> ... <-> zN, where each z is a layer of bits and each arrow is logistic.

    P_gen = P_pri(zN) P_dec(z(N-1) | zN) ... P_dec(y | z1), a sigmoid belief net, and the encoder
    runs the other way.

    Args:
        layers: the number of bits in z1, ..., zN.

    The other arguments are GaussianVAE's.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        layers: int | Sequence[int] = (200, 200, 200),
        likelihood: str | Likelihood = "bernoulli",
        *,
        missing: bool = False,
        condition: Conditioning = None,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.declare(shape, likelihood, missing, condition)
        require_axes(self.shape)
        self.layers = read_sizes("layers", layers, empty=False)
        rng, extra = seeded(seed), self.condition.width("decoder")
        self.up = [
            MLP(rng, below, (), (above,), "sigmoid")
            for below, above in self._steps(self.encoder_shape)
        ]
        self.down = [
            MLP(rng, (above + extra,), (), below, "sigmoid")
            for below, above in self._steps(self.likelihood.output_shape)
        ]
        self.levels, self.shift = len(self.layers), self.prior_shift(rng, self.layers[-1])
        self.assemble(backend, seed, binarize=binarize)

    def _steps(self, bottom: tuple[int, ...]) -> list[tuple[tuple[int, ...], int]]:
        """The shape below each layer, and that layer's size."""
        return list(zip([bottom, *((size,) for size in self.layers)], self.layers, strict=False))

    def bits(self, logits: Array) -> Any:
        """Independent bits, each 1 with probability sigmoid(its logit)."""
        return self.ppl.dist.Bernoulli(logits=logits).to_event(1)

    def prior(self, like: Array, *given: Array) -> Any:
        """P_pri(zN) = Bernoulli(sigmoid(b))"""
        logits = self.ppl.param("prior.logits", np.zeros(self.layers[-1], np.float32))
        return self.bits(self.shifted(logits, self.shift, given))

    def encoder_step(self, level: int, below: Array, *given: Array) -> Any:
        """P_enc(z_level | below) = Bernoulli(sigmoid(below W + b))"""
        net = self.ppl.module(f"encoder.{level - 1}", self.up[level - 1])
        return self.bits(net(self.features(below, given) if level == 1 else below))

    def decoder_step(self, level: int, above: Array, *given: Array) -> Any:
        """P_dec(z_level | above) = Bernoulli(sigmoid(above W + b)); at level 0, the likelihood"""
        output = self.ppl.module(f"decoder.{level}", self.down[level])(self.code(above, given))
        return self.bits(output) if level else self.bound_likelihood(given)(output)

    def last_decoder(self) -> tuple[str, Any]:
        return "decoder.0", self.down[0]

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """The ELBO's gradient through so many bits is too noisy to train by."""
        return {"objective": EMVAE(5, wake=0.5), "lr": 5e-3}
