"""A mixture VAE: a class that is summed out, and a Gaussian style within it."""

from collections.abc import Sequence

import numpy as np

from ppl_vae.backends import Array, Batch
from ppl_vae.errors import require_count
from ppl_vae.likelihoods import Likelihood
from ppl_vae.models.family import Conditioning, Family
from ppl_vae.nets.classes import ENUMERATE, ClassEncoder, joined, one_hot
from ppl_vae.nets.heads import normal_head, standard_normal


class CategoricalVAE(Family):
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
        missing: bool = False,
        condition: Conditioning = None,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.declare(shape, likelihood, missing, condition, axes=2 * (network == "conv"))
        self.classes = require_count("classes", classes, least=2)
        self.latent = require_count("latent", latent, least=0)
        networks = self.networks(network, hidden, activation, seed)
        self.classifier = self.encoders(networks).encoder(classes)
        self.encoder = ClassEncoder(self.encoders(networks), classes, latent) if latent else None
        inputs = classes + latent + self.condition.width("decoder")
        self.decoder = networks.decoder(inputs, self.likelihood.output_shape)
        self.shift = self.prior_shift(networks.rng, classes)
        self.assemble(backend, seed, binarize=binarize)

    def model(self, y: Array, *given: Array) -> Array:
        """P_pri(k) N(z; 0, I) P_dec(y | k, z), with P_pri(k) = softmax(learned logits)_k"""
        prior = self.ppl.param("prior.logits", np.zeros(self.classes, np.float32))
        return self.model_given(y, given, self.shifted(prior, self.shift, given))

    def guide(self, y: Array, *given: Array) -> None:
        """P_enc(k | y) P_enc(z | y, k), with k marked for enumeration"""
        self.guide_given(y, given, self.class_logits(y, given))

    def class_logits(self, y: Array, given: Batch) -> Array:
        """ln P_enc(k | y), up to a constant"""
        return self.ppl.module("classifier", self.classifier)(self.features(y, given))

    def model_given(self, y: Array, given: Batch, class_logits: Array) -> Array:
        """The model, with these logits for P_pri(k)."""
        ppl = self.ppl
        decoder = ppl.module("decoder", self.decoder)
        with ppl.plate("data", y.shape[0]):
            k = ppl.sample("k", ppl.dist.Categorical(logits=class_logits))
            code = one_hot(ppl, self.classes, k)
            if self.latent:
                code = joined(ppl, code, ppl.sample("z", standard_normal(ppl, self.latent, like=y)))
            return self.observe(decoder(self.code(code, given)), y, given, code.ndim - 1)

    def guide_given(self, y: Array, given: Batch, class_logits: Array) -> None:
        """The guide, with these logits for P_enc(k | y)."""
        ppl = self.ppl
        encoder = self.encoder and ppl.module("encoder", self.encoder)
        with ppl.plate("data", y.shape[0]):
            k = ppl.sample("k", ppl.dist.Categorical(logits=class_logits), infer=dict(ENUMERATE))
            if encoder:
                style = encoder(self.features(y, given), one_hot(ppl, self.classes, k))
                ppl.sample("z", normal_head(ppl, style, self.latent))
