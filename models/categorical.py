"""A mixture VAE: a class that is summed out, and a Gaussian style within it."""

from collections.abc import Sequence

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.errors import require_count
from ppl_vae.likelihoods import Likelihood, get_likelihood
from ppl_vae.nets.classes import ENUMERATE, ClassEncoder, joined, one_hot
from ppl_vae.nets.heads import normal_head, standard_normal
from ppl_vae.nets.pairs import Networks, read_sizes
from ppl_vae.vae import VAE


class CategoricalVAE(VAE):
    """P_gen(y, k, z) = P_pri(k) N(z; 0, I) P_dec(y | k, z); P_enc = P_enc(k | y) P_enc(z | y, k).

    Args:
        classes: the number of values of k, whose prior is learned.
        latent: the length of the style z. With 0 the model is a plain mixture, and its evidence
            is exact.

    The other arguments are GaussianVAE's.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        classes: int = 10,
        latent: int = 8,
        likelihood: str | Likelihood = "bernoulli",
        *,
        network: str = "mlp",
        hidden: int | Sequence[int] | None = None,
        activation: str = "silu",
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.shape = read_sizes("shape", shape)
        self.classes = require_count("classes", classes, least=2)
        self.latent = require_count("latent", latent, least=0)
        networks = Networks(self.shape, network, hidden, activation, seed)
        self.classifier = networks.encoder(classes)
        self.encoder = ClassEncoder(networks, classes, latent) if latent else None
        self.likelihood = get_likelihood(likelihood, self.shape)
        self.decoder = networks.decoder(classes + latent, self.likelihood.output_shape)
        example = np.zeros(self.shape, np.float32)
        super().__init__(
            self.model, self.guide, backend, binarize=binarize, example=example, seed=seed
        )

    def model(self, y: Array) -> Array:
        prior = self.ppl.param("prior.logits", np.zeros(self.classes, np.float32))
        return self.model_given(y, prior)

    def guide(self, y: Array) -> None:
        self.guide_given(y, self.class_logits(y))

    def class_logits(self, y: Array) -> Array:
        return self.ppl.module("classifier", self.classifier)(self.likelihood.features(y))

    def model_given(self, y: Array, class_logits: Array) -> Array:
        ppl = self.ppl
        decoder = ppl.module("decoder", self.decoder)
        likelihood = ppl.module("likelihood", self.likelihood)
        with ppl.plate("data", y.shape[0]):
            k = ppl.sample("k", ppl.dist.Categorical(logits=class_logits))
            code = one_hot(ppl, self.classes, k)
            if self.latent:
                code = joined(ppl, code, ppl.sample("z", standard_normal(ppl, self.latent, like=y)))
            return ppl.sample("y", likelihood(decoder(code), code.ndim - 1), obs=y)

    def guide_given(self, y: Array, class_logits: Array) -> None:
        ppl = self.ppl
        encoder = self.encoder and ppl.module("encoder", self.encoder)
        with ppl.plate("data", y.shape[0]):
            k = ppl.sample("k", ppl.dist.Categorical(logits=class_logits), infer=dict(ENUMERATE))
            if encoder:
                style = encoder(self.likelihood.features(y), one_hot(ppl, self.classes, k))
                ppl.sample("z", normal_head(ppl, style, self.latent))
