"""The hierarchical Gaussian VAE of Rezende, Mohamed and Wierstra (2014)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ppl_vae.backends import Array
from ppl_vae.likelihoods import Likelihood
from ppl_vae.models.chain import Chain
from ppl_vae.models.family import Conditioning, Family
from ppl_vae.nets import MLP
from ppl_vae.nets.arguments import read_sizes
from ppl_vae.nets.heads import normal_head, standard_normal
from ppl_vae.nets.shifts import shifted_normal
from ppl_vae.objectives import ELBO


class HierarchicalVAE(Family, Chain):
    """A chain of diagonal Normals, with P_pri(zN) = N(0, I) and a bottom-up encoder.

    P_enc(z_l | z_(l-1)) and P_dec(z_l | z_(l+1)) are each N(loc, scale^2), with loc and scale from
    a network of their own. P_dec(y | z1) is the likelihood.

    Args:
        latents: the lengths of z1, ..., zN.
        step_hidden: the widths of each network between two latents.

    The other arguments are as for GaussianVAE, and shape the step between y and z1.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        latents: int | Sequence[int] = (32, 16),
        likelihood: str | Likelihood = "bernoulli",
        *,
        network: str = "mlp",
        hidden: int | Sequence[int] | None = None,
        step_hidden: int | Sequence[int] = (100, 100),
        activation: str = "silu",
        encoder: Any = None,
        decoder: Any = None,
        missing: bool = False,
        condition: Conditioning = None,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.declare(shape, likelihood, missing, condition, axes=2 * (network == "conv"))
        self.latents = read_sizes("latents", latents, empty=False)
        networks = self.networks(network, hidden, activation, seed, encoder is decoder is None)
        self.levels, extra = len(self.latents), self.condition.width("decoder")

        def step(inputs: int, outputs: int) -> MLP:
            widths = read_sizes("step_hidden", step_hidden)
            return MLP(networks.rng, (inputs,), widths, (2 * outputs,), activation)

        if encoder is None:
            encoder = self.encoders(networks).encoder(2 * self.latents[0])
        if decoder is None:
            decoder = networks.decoder(self.latents[0] + extra, self.likelihood.output_shape)
        self.up, self.down = [encoder], [decoder]
        for below, above in pairwise(self.latents):
            self.up.append(step(below, above))
            self.down.append(step(above + extra, below))
        self.shift = self.prior_shift(networks.rng, 2 * self.latents[-1])
        self.assemble(backend, seed, binarize=binarize)

    def prior(self, like: Array, *given: Array) -> Any:
        """P_pri(zN) = N(0, I), whose loc and scale a condition moves"""
        if self.shift:
            return shifted_normal(self.ppl, self.shifted(0.0, self.shift, given))
        return standard_normal(self.ppl, self.latents[-1], like)

    def encoder_step(self, level: int, below: Array, *given: Array) -> Any:
        """P_enc(z_level | below) = N(loc(below), scale(below)^2)"""
        net = self.ppl.module(f"encoder.{level}", self.up[level - 1])
        output = net(self.features(below, given) if level == 1 else below)
        return normal_head(self.ppl, output, self.latents[level - 1])

    def decoder_step(self, level: int, above: Array, *given: Array) -> Any:
        """P_dec(z_level | above) = N(loc(above), scale(above)^2); at level 0, the likelihood"""
        output = self.ppl.module(f"decoder.{level}", self.down[level])(self.code(above, given))
        if level == 0:
            return self.bound_likelihood(given)(output)
        return normal_head(self.ppl, output, self.latents[level - 1])

    def last_decoder(self) -> tuple[str, Any]:
        return "decoder.0", self.down[0]

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """Without a warm-up, the upper levels collapse before they learn anything."""
        warmup = 0 if trained else steps // 5
        return super().fit_defaults(steps, trained) | {"objective": ELBO(warmup=warmup)}
