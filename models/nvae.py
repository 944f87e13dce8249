"""A deep convolutional top-down VAE, after Vahdat and Kautz (2020)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.errors import require_count, require_number
from ppl_vae.likelihoods import Likelihood, get_likelihood
from ppl_vae.nets.cells import EXPANSION, Grid, as_image
from ppl_vae.nets.ladder import BottomUp, Scale, TopDown
from ppl_vae.nets.pairs import read_sizes
from ppl_vae.objectives import ELBO
from ppl_vae.vae import VAE

COARSEST_SIDE = 4


class NVAE(VAE):
    """Groups of spatial latents, drawn from zN at the coarsest scale down to z1.

    P_pri(z_l | z_>l) = N(loc, scale^2), and P_enc(z_l | z_>l, y) = N(loc + shift, (scale r)^2),
    where the encoder gives only the shift and the ratio r.

    Args:
        shape: (height, width) or (height, width, channels). A vector counts as one position.
        groups: their number, spread over scales that halve the image down to a side of 4; or one
            number for each scale, from the coarsest to that of half the image.
        latent: the channels of each group.
        channels: the networks' width at the finest scale; the others have twice as many.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        groups: int | Sequence[int] = 6,
        likelihood: str | Likelihood = "bernoulli",
        *,
        latent: int = 4,
        channels: int = 32,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.shape = read_sizes("shape", shape)
        (grid, colors), latent = as_image(self.shape), require_count("latent", latent)
        scales = _scales(grid, groups, require_count("channels", channels))
        self.image, self.levels = (*grid, colors), sum(scale.groups for scale in scales)
        self.likelihood = get_likelihood(likelihood, self.shape)
        outputs = math.prod(self.likelihood.output_shape)
        rng = np.random.default_rng(require_count("seed", seed, least=0))
        self.encoder = BottomUp(rng, colors, scales, latent)
        self.decoder = TopDown(rng, scales, latent, outputs)
        self.footprint = max(outputs, grid.halved().size * channels * EXPANSION)
        example = np.zeros(self.shape, np.float32)
        super().__init__(
            self.model, self.guide, backend, binarize=binarize, example=example, seed=seed
        )

    def model(self, y: Array) -> Array:
        with self.ppl.plate("data", y.shape[0]):
            return self.ppl.sample("y", self.descend(temperature=1.0), obs=y)

    def descend(self, temperature: float) -> Any:
        """Draw every group from the prior, and return P_dec(y | z)."""
        decoder = self.ppl.module("decoder", self.decoder)

        def prior(group: int, state: Array, loc: Array, log_scale: Array) -> Array:
            return self.draw(group, loc, log_scale + math.log(temperature))

        return self.ppl.module("likelihood", self.likelihood)(
            decoder.output(decoder.descend(prior))
        )

    def guide(self, y: Array) -> None:
        ppl = self.ppl
        encoder, decoder = ppl.module("encoder", self.encoder), ppl.module("decoder", self.decoder)
        features = encoder(self.likelihood.features(y).reshape(-1, *self.image))

        def posterior(group: int, state: Array, loc: Array, log_scale: Array) -> Array:
            shift, log_ratio = encoder.corrections[group](features[group], state)
            return self.draw(group, loc + shift, log_scale + log_ratio)

        with ppl.plate("data", y.shape[0]):
            decoder.descend(posterior)

    def draw(self, group: int, loc: Array, log_scale: Array) -> Array:
        normal = self.ppl.dist.Normal(loc, self.ppl.xp.exp(log_scale))
        return self.ppl.sample(f"z{self.levels - group}", normal.to_event(3))

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        warmup = 0 if trained else steps // 5
        objective = ELBO(warmup=warmup, balance=warmup > 0, closed_form_kl=True)
        return {"objective": objective, "lr": 5e-3, "clip": 1.0}

    def generate(self, n: int | None = None, *, temperature: float = 1.0, **options: Any) -> Any:
        """As `VAE.generate`. A `temperature` below 1 narrows the prior of every group."""
        if require_number("temperature", temperature, above=0) == 1:
            return super().generate(n, **options)
        mean, seed = options.pop("mean", False), options.pop("seed", None)
        rows = self._template("generate", options.pop("like", None), n, **options).columns
        return self.apply(_Tempered(self, temperature, mean), *rows, seed=seed)


@dataclass(frozen=True)
class _Tempered:
    vae: NVAE
    temperature: float
    mean: bool

    def __call__(self, like: Array) -> Array:
        ppl = self.vae.ppl
        with ppl.plate("data", like.shape[0]):
            decoder = self.vae.descend(self.temperature)
            return ppl.point_estimate(decoder) if self.mean else ppl.sample("y", decoder)


def _scales(grid: Grid, groups: int | Sequence[int], channels: int) -> list[Scale]:
    counts = read_sizes("groups", groups)
    if not counts:
        raise ValueError("groups needs at least one number.")
    if np.ndim(groups) == 0:
        scales = min(counts[0], max(1, math.ceil(math.log2(max(grid) / COARSEST_SIDE))))
        counts = tuple(map(len, np.array_split(range(counts[0]), scales)))
    return [
        Scale(grid.halved(times), grid.halved(times - 1), channels * min(times, 2), count)
        for times, count in zip(range(len(counts), 0, -1), counts, strict=True)
    ]
