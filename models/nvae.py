"""A deep convolutional top-down VAE, after Vahdat and Kautz (2020)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Batch
from ppl_vae.errors import require_count, require_number
from ppl_vae.likelihoods import Likelihood
from ppl_vae.models.conditions import PARTS
from ppl_vae.models.family import Conditioning, Family
from ppl_vae.nets.arguments import read_sizes, seeded
from ppl_vae.nets.cells import EXPANSION, Grid, as_image
from ppl_vae.nets.ladder import BottomUp, Scale, TopDown
from ppl_vae.nets.shifts import make_shift
from ppl_vae.objectives import ELBO

COARSEST_SIDE = 4


class NVAE(Family):
    """Groups of spatial latents, drawn from zN at the coarsest scale down to z1.

    P_pri(z_l | z_>l) = N(loc, scale^2), and P_enc(z_l | z_>l, y) = N(loc + shift, (scale r)^2),
    where the encoder gives only the shift and the ratio r.

    Args:
        shape: an image's, in any layout. Anything else counts as one position.
        groups: their number, spread over scales that halve the image down to a side of 4; or one
            number for each scale, from the coarsest to that of half the image.
        latent: the channels of each group.
        channels: the networks' width at the finest scale; the others have twice as many.

    The other arguments are GaussianVAE's.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        groups: int | Sequence[int] = 6,
        likelihood: str | Likelihood = "bernoulli",
        *,
        latent: int = 4,
        channels: int = 32,
        missing: bool = False,
        condition: Conditioning = None,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.declare(shape, likelihood, missing, condition, axes=2 * (np.size(shape) in (2, 3)))
        if self.condition.width("prior") and set(self.condition.parts) != set(PARTS):
            raise ValueError(
                "An NVAE's prior shares its tower with the encoder and the decoder, so they see "
                "what it sees. Name all three in parts=, or leave the prior out."
            )
        (grid, colors), latent = as_image(self.encoder_shape), require_count("latent", latent)
        scales = _scales(grid, groups, require_count("channels", channels))
        self.image, self.levels = (*grid, colors), sum(scale.groups for scale in scales)
        outputs = math.prod(self.likelihood.output_shape)
        rng = seeded(seed)
        self.encoder = BottomUp(rng, colors, scales, latent)
        self.decoder = TopDown(rng, scales, latent, outputs)
        self.footprint = max(outputs, grid.halved().size * channels * EXPANSION)
        self.shift = self.prior_shift(rng, scales[0].channels)
        self.last_shift = make_shift(rng, self.condition.width("decoder"), scales[-1].channels)
        self.assemble(backend, seed, binarize=binarize)

    def model(self, y: Array, *given: Array) -> Array:
        """P_gen(y, z) = prod_l P_pri(z_l | z_>l) P_dec(y | z)"""
        with self.ppl.plate("data", y.shape[0]):
            return self.observe(self.descend(1.0, given), y, given)

    def tower(self, given: Batch) -> TopDown:
        """The top-down network, whose first state a condition moves."""
        decoder = self.ppl.module("decoder", self.decoder)
        if self.shift:
            decoder.start = decoder.start + self.shifted(0.0, self.shift, given)[:, None, None]
        return decoder

    def descend(self, temperature: float, given: Batch) -> Any:
        """Draw every group from the prior, and return P_dec(y | z)."""
        ppl, decoder = self.ppl, self.tower(given)

        def prior(group: int, state: Array, loc: Array, log_scale: Array) -> Array:
            return self.draw(group, loc, log_scale + math.log(temperature))

        state = decoder.descend(prior)
        if self.last_shift:
            shift = ppl.module("decoder.shift", self.last_shift)(self.condition.vector(ppl, given))
            state = state + shift[:, None, None]
        return self.bound_likelihood(given)(decoder.output(state))

    def guide(self, y: Array, *given: Array) -> None:
        """P_enc(z | y) = prod_l P_enc(z_l | z_>l, y), down the model's own tower"""
        ppl = self.ppl
        encoder, decoder = ppl.module("encoder", self.encoder), self.tower(given)
        features = encoder(self.features(y, given).reshape(-1, *self.image))

        def posterior(group: int, state: Array, loc: Array, log_scale: Array) -> Array:
            shift, log_ratio = encoder.corrections[group](features[group], state)
            return self.draw(group, loc + shift, log_scale + log_ratio)

        with ppl.plate("data", y.shape[0]):
            decoder.descend(posterior)

    def draw(self, group: int, loc: Array, log_scale: Array) -> Array:
        """The site of a group, counted from the top: N(loc, exp(log_scale)^2)."""
        normal = self.ppl.dist.Normal(loc, self.ppl.xp.exp(log_scale))
        return self.ppl.sample(f"z{self.levels - group}", normal.to_event(3))

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        warmup = 0 if trained else steps // 5
        objective = ELBO(warmup=warmup, balance=warmup > 0, closed_form_kl=True)
        return {"objective": objective, "lr": 5e-3, "clip": 1.0}

    def generate(self, n: int | None = None, *, temperature: float = 1.0, **options: Any) -> Any:
        """As `Family.generate`, with each group from N(loc, (temperature scale)^2)."""
        if require_number("temperature", temperature, above=0) == 1:
            return super().generate(n, **options)
        mean, seed = options.pop("mean", False), options.pop("seed", None)
        data = self._template("generate", self._like(options.pop("like", None), options, n), n)
        drawn = self.apply(_Tempered(self, temperature, mean), *data.columns, seed=seed)
        return self.present(drawn, data)


@dataclass(frozen=True)
class _Tempered:
    vae: NVAE
    temperature: float
    mean: bool

    def __call__(self, like: Array, *given: Array) -> Array:
        with self.vae.ppl.plate("data", like.shape[0]):
            return self.vae.draw_or_mean(self.vae.descend(self.temperature, given), self.mean)


def _scales(grid: Grid, groups: int | Sequence[int], channels: int) -> list[Scale]:
    counts = read_sizes("groups", groups, empty=False)
    if np.ndim(groups) == 0:
        scales = min(counts[0], max(1, math.ceil(math.log2(max(grid) / COARSEST_SIDE))))
        counts = tuple(map(len, np.array_split(range(counts[0]), scales)))
    return [
        Scale(grid.halved(times), grid.halved(times - 1), channels * min(times, 2), count)
        for times, count in zip(range(len(counts), 0, -1), counts, strict=True)
    ]
