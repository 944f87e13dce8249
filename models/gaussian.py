"""The Gaussian VAE of Kingma and Welling (2014) and Rezende, Mohamed and Wierstra (2014)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.errors import require_count
from ppl_vae.likelihoods import Likelihood, Normal, get_likelihood
from ppl_vae.nets.heads import normal_head, standard_normal
from ppl_vae.nets.pairs import Networks, read_sizes
from ppl_vae.vae import VAE


class GaussianVAE(VAE):
    """P_pri(z) = N(0, I), P_enc(z | y) = N(loc(y), scale(y)^2), P_dec(y | z) = likelihood(dec(z)).

    Args:
        shape: the shape of one example.
        latent: the length of z.
        likelihood: "bernoulli" (the default), "normal", or an object from `ppl_vae.likelihoods`.
        network: "mlp", or "conv" for (height, width) and (height, width, channels).
        hidden: the encoder's widths or channels; the decoder mirrors them.
        encoder: your own module, from a batch to (loc, scale).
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
        activation: str = "silu",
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
        networks = Networks(self.shape, network, hidden, activation, seed)
        outputs = latent if unit_variance else 2 * latent
        self.encoder = networks.encoder(outputs) if encoder is None else encoder
        self.decoder = networks.decoder(latent) if decoder is None else decoder
        likelihood = Normal(scale=1.0) if unit_variance else likelihood or "bernoulli"
        self.likelihood = get_likelihood(likelihood, self.shape)
        example = np.zeros(self.shape, np.float32)
        super().__init__(
            self.model, self.guide, backend, binarize=binarize, example=example, seed=seed
        )

    def model(self, y: Array) -> Array:
        ppl = self.ppl
        decoder = ppl.module("decoder", self.decoder)
        likelihood = ppl.module("likelihood", self.likelihood)
        with ppl.plate("data", y.shape[0]):
            z = ppl.sample("z", standard_normal(ppl, self.latent, like=y))
            return ppl.sample("y", likelihood(decoder(z)), obs=y)

    def guide(self, y: Array) -> Array:
        ppl = self.ppl
        encoder = ppl.module("encoder", self.encoder)
        with ppl.plate("data", y.shape[0]):
            return ppl.sample("z", normal_head(ppl, encoder(y), self.latent, self.unit_variance))
