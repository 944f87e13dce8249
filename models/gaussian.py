"""The Gaussian VAE of Kingma and Welling (2014) and Rezende, Mohamed and Wierstra (2014)."""

from collections.abc import Sequence
from typing import Any

from ppl_vae.backends import Array, Batch
from ppl_vae.errors import ProgramError, require_count
from ppl_vae.likelihoods import Bernoulli, Likelihood, Normal
from ppl_vae.models.family import Conditioning, Family
from ppl_vae.nets.guides import make_head
from ppl_vae.nets.heads import normal_head, standard_normal
from ppl_vae.nets.priors import VampPrior, make_prior
from ppl_vae.nets.shifts import shifted_mixture, shifted_normal


class GaussianVAE(Family):
    """P_pri(z) = N(0, I), P_enc(z | y) = N(loc(y), scale(y)^2), P_dec(y | z) = likelihood(dec(z)).

    -ELBO = KL(P_enc(z | y), P_pri(z)) + E[-ln P_dec(y | z)]

    Args:
        shape: the shape of one example.
        latent: the length of z.
        likelihood: "bernoulli" (the default), or a name or object from `ppl_vae.likelihoods`.
        network: "mlp", or "conv" for images, with their channels first, last or left out.
        hidden: the encoder's widths or channels; the decoder mirrors them.
        encoder_hidden: other widths for the encoder alone.
        activation: "silu", "relu", "tanh", "softplus" or "sigmoid".
        guide: "diagonal"; "low_rank", which adds `rank` directions of covariance; or "flow",
            which warps the noise by `flow_layers` couplings.
        prior: "normal"; "mixture", of `components` learned Normals; or "vamp", of the encoder's
            diagonal Normals at `components` learned inputs.
        encoder: your own module, from a batch to (loc, scale). A low-rank guide needs a third
            output of latent * rank values, and a flow one of max(16, latent).
        decoder: your own module, from z to logits, to means or to a distribution.
        unit_variance: the lecture's form, in which encoder and decoder have variance 1, and so
            -ELBO = |loc(y)|^2 / 2 + E|y - dec(loc(y) + eps)|^2 / 2 + (d / 2) ln 2 pi.
        missing: NaN and masked entries are missing values, and the encoder sees which they are.
        condition: a number of labels, or a `Condition`. The data is then a tuple.
        binarize: "dynamic" or "threshold", for grey images under a Bernoulli.
        backend: "pyro" or "numpyro".
        seed: fixes the initial weights and all later noise.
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
        missing: bool = False,
        condition: Conditioning = None,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.latent, self.unit_variance = require_count("latent", latent), unit_variance
        if unit_variance and likelihood not in (None, "normal"):
            raise ValueError("unit_variance fixes the likelihood as N(., 1). Leave likelihood out.")
        if unit_variance and guide != "diagonal":
            raise ValueError("unit_variance fixes the guide as N(., I). Leave guide out.")
        likelihood = Normal(scale=1.0) if unit_variance else likelihood or "bernoulli"
        convolves = network == "conv" and (encoder is None or decoder is None)
        self.declare(shape, likelihood, missing, condition, axes=2 * convolves)
        networks = self.networks(network, hidden, activation, seed, encoder is decoder is None)
        self.head = make_head(guide, networks.rng, latent, rank, flow_layers)
        outputs = (latent if unit_variance else 2 * latent) + (self.head.extra if self.head else 0)
        encoders = self.encoders(networks, encoder_hidden)
        self.encoder = encoders.encoder(outputs) if encoder is None else encoder
        if decoder is None:
            inputs = latent + self.condition.width("decoder")
            decoder = networks.decoder(inputs, self.likelihood.output_shape)
        self.decoder = decoder
        bounded = isinstance(self.likelihood, Bernoulli)
        self.prior = make_prior(prior, networks.rng, latent, components, encoders.shape, bounded)
        self.shift = self.prior_shift(networks.rng, components if self.prior else 2 * latent)
        if self.shift and prior == "vamp":
            raise ValueError(
                "A VampPrior takes no condition. Use prior='mixture', or condition the rest: "
                "Condition(..., parts=('encoder', 'decoder'))."
            )
        owned = ("encoder",) if prior == "vamp" else ()
        self.assemble(backend, seed, binarize=binarize, encoder_owns=owned)

    def model(self, y: Array, *given: Array) -> Array:
        """P_gen(y, z) = P_pri(z) P_dec(y | z)"""
        ppl = self.ppl
        decoder = ppl.module("decoder", self.decoder)
        prior = self._prior(y, given)
        with ppl.plate("data", y.shape[0]):
            z = ppl.sample("z", prior)
            return self.observe(decoder(self.code(z, given)), y, given)

    def guide(self, y: Array, *given: Array) -> Array:
        """P_enc(z | y)"""
        ppl = self.ppl
        encoder = ppl.module("encoder", self.encoder)
        head = ppl.module("guide", self.head) if self.head else self._normal
        with ppl.plate("data", y.shape[0]):
            return ppl.sample("z", head(encoder(self.features(y, given))))

    def _normal(self, output: Any) -> Any:
        return normal_head(self.ppl, output, self.latent, self.unit_variance)

    def _prior(self, like: Array, given: Batch) -> Any:
        ppl, shift = self.ppl, self.shifted(0.0, self.shift, given)
        if self.prior is None and self.shift:
            return shifted_normal(ppl, shift)
        if self.prior is None:
            return standard_normal(ppl, self.latent, like)
        prior = ppl.module("prior", self.prior)
        if isinstance(prior, VampPrior):
            return prior(self._diagonal)
        return (shifted_mixture(prior, shift) if self.shift else prior)()

    def _diagonal(self, y: Array) -> tuple[Array, Array]:
        """The encoder's loc and scale."""
        output = self.ppl.module("encoder", self.encoder)(y)
        if self.head:
            return self.ppl.module("guide", self.head).parts(output)[:2]
        if hasattr(output, "log_prob"):
            raise ProgramError("A VampPrior needs an encoder that returns (loc, scale).")
        normal = self._normal(output).base_dist
        return normal.loc, normal.scale
