"""The Gaussian VAE of Kingma and Welling (2014) and Rezende, Mohamed and Wierstra (2014)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.errors import ProgramError, require_count
from ppl_vae.likelihoods import Bernoulli, Likelihood, Normal, get_likelihood
from ppl_vae.nets.guides import make_head
from ppl_vae.nets.heads import normal_head, standard_normal
from ppl_vae.nets.pairs import Networks, read_sizes
from ppl_vae.nets.priors import VampPrior, make_prior
from ppl_vae.vae import VAE


class GaussianVAE(VAE):
    """P_pri(z) = N(0, I), P_enc(z | y) = N(loc(y), scale(y)^2), P_dec(y | z) = likelihood(dec(z)).

    Args:
        shape: the shape of one example.
        latent: the length of z.
        likelihood: "bernoulli" (the default), "normal", or an object from `ppl_vae.likelihoods`.
        network: "mlp", or "conv" for (height, width) and (height, width, channels).
        hidden: the encoder's widths or channels; the decoder mirrors them.
        encoder_hidden: other widths for the encoder alone.
        guide: "diagonal"; "low_rank", which adds `rank` directions of covariance; or "flow",
            which warps the noise by `flow_layers` couplings.
        prior: "normal"; "mixture", of `components` learned Normals; or "vamp", of the encoder's
            diagonal Normals at `components` learned inputs.
        encoder: your own module, from a batch to (loc, scale). A low-rank guide needs a third
            output of latent * rank values, and a flow one of max(16, latent).
        decoder: your own module, from z to logits, to means or to a distribution.
        unit_variance: the lecture's form, in which encoder and decoder have variance 1, and so
            -ELBO = |loc(y)|^2 / 2 + E|y - dec(loc(y) + eps)|^2 / 2 + (d / 2) ln 2 pi.
        binarize: "dynamic" or "threshold", for grey images under a Bernoulli.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        latent: int = 32,
        likelihood: str | Likelihood | None = None,
        *,
        network: str = "mlp",
        hidden: int | Sequence[int] | None = None,
        encoder_hidden: int | Sequence[int] | None = None,
        activation: str = "silu",
        guide: str = "diagonal",
        rank: int = 4,
        flow_layers: int = 4,
        prior: str = "normal",
        components: int = 50,
        encoder: Any = None,
        decoder: Any = None,
        unit_variance: bool = False,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.shape, self.latent = read_sizes("shape", shape), require_count("latent", latent)
        self.unit_variance = unit_variance
        if unit_variance and likelihood not in (None, "normal"):
            raise ValueError("unit_variance fixes the likelihood as N(., 1). Leave likelihood out.")
        if unit_variance and guide != "diagonal":
            raise ValueError("unit_variance fixes the guide as N(., I). Leave guide out.")
        networks = Networks(self.shape, network, hidden, activation, seed)
        self.head = make_head(guide, networks.rng, latent, rank, flow_layers)
        outputs = (latent if unit_variance else 2 * latent) + (self.head.extra if self.head else 0)
        encoders = networks
        if encoder_hidden is not None:
            encoders = Networks(self.shape, network, encoder_hidden, activation, seed)
            encoders.rng = networks.rng
        self.encoder = encoders.encoder(outputs) if encoder is None else encoder
        likelihood = Normal(scale=1.0) if unit_variance else likelihood or "bernoulli"
        self.likelihood = get_likelihood(likelihood, self.shape)
        if decoder is None:
            decoder = networks.decoder(latent, self.likelihood.output_shape)
        self.decoder = decoder
        bounded = isinstance(self.likelihood, Bernoulli)
        self.prior = make_prior(prior, networks.rng, latent, components, self.shape, bounded)
        super().__init__(
            self.model,
            self.guide,
            backend,
            binarize=binarize,
            encoder_owns=("encoder",) if prior == "vamp" else (),
            example=np.zeros(self.shape, np.float32),
            seed=seed,
        )

    def model(self, y: Array) -> Array:
        ppl = self.ppl
        decoder = ppl.module("decoder", self.decoder)
        likelihood = ppl.module("likelihood", self.likelihood)
        prior = self._prior(like=y)
        with ppl.plate("data", y.shape[0]):
            z = ppl.sample("z", prior)
            return ppl.sample("y", likelihood(decoder(z)), obs=y)

    def guide(self, y: Array) -> Array:
        ppl = self.ppl
        encoder = ppl.module("encoder", self.encoder)
        head = ppl.module("guide", self.head) if self.head else self._normal
        with ppl.plate("data", y.shape[0]):
            return ppl.sample("z", head(encoder(self.likelihood.features(y))))

    def _normal(self, output: Any) -> Any:
        return normal_head(self.ppl, output, self.latent, self.unit_variance)

    def _prior(self, like: Array) -> Any:
        if self.prior is None:
            return standard_normal(self.ppl, self.latent, like)
        prior = self.ppl.module("prior", self.prior)
        return prior(self._diagonal) if isinstance(prior, VampPrior) else prior()

    def _diagonal(self, y: Array) -> tuple[Array, Array]:
        """The encoder's loc and scale."""
        output = self.ppl.module("encoder", self.encoder)(y)
        if self.head:
            return self.ppl.module("guide", self.head).parts(output)[:2]
        if hasattr(output, "log_prob"):
            raise ProgramError("A VampPrior needs an encoder that returns (loc, scale).")
        normal = self._normal(output).base_dist
        return normal.loc, normal.scale
