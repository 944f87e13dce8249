"""Diffusion as users call it: adding noise, and drawing by taking it away."""

import copy
import inspect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.core.discrete import read_labels
from ppl_vae.core.sampling import MOST_DRAWN_VALUES, require_room
from ppl_vae.data import Columns, to_host
from ppl_vae.data.images import laid_out, same_image
from ppl_vae.diagnostics.noise import NoiseProfile
from ppl_vae.errors import DataError, require_choice, require_count, require_number
from ppl_vae.models.diffusion_chain import NO_HOLES, DiffusionChain
from ppl_vae.models.family import refuse
from ppl_vae.nets import schedules


class Diffusion(DiffusionChain):
    """A hierarchical Gaussian VAE whose encoder only adds noise; `DiffusionChain` has its bound.

    Args:
        likelihood: "bernoulli" for bits, "logistic_mixture" for 0 to 255, or "normal" for real
            values near unit size.
        levels: N, or None for continuous time.
        schedule: "log_snr" falls evenly between the ends `log_snr`; "linear" and "cosine" are the
            published ones of 1,000 levels. Other numbers of levels lie on the same curve.
        prediction: the denoiser's output, "v" or "noise".
        loss: "bound", or "simple" for the denoiser's plain squared error. No score changes.
        network: "unet" or "mlp"; by default a U-Net for images.
        hidden, blocks: the width of each of its stages, and their depth.
        denoiser: your own module, of (z, log-SNR of each row), and with classes also the labels.
        classes: the data is then (y, labels), with -1 for none.
        label_dropout: the share of labels that training hides, as guidance needs.
        condition: in place of `classes`, with no guidance. The denoiser gets it as one vector.
    """

    def with_levels(self, levels: int | None) -> "Diffusion":
        """Another chain between the same ends, with a copy of these weights."""
        args, kwargs = self._arguments
        arguments = inspect.signature(self.__init__).bind(*args, **kwargs).arguments  # type: ignore[misc]
        arguments["levels"] = levels
        other = type(self)(**copy.deepcopy(arguments))
        other.set_params(self.params)
        other.runtime.steps_trained = self.runtime.steps_trained
        return other

    def generate(
        self, n: int | None = None, *, label: Any = None, like: Any = None, **options: Any
    ) -> np.ndarray:
        """Draw `n` examples. `label` is one class, or one for each; see `denoise` for the rest."""
        if like is not None:
            named, (rows, *shape) = self._named(like, label=label, **options)
            return laid_out(self.generate(n or rows, **named), tuple(shape))
        given = (
            self.conditions({"label": label, "covariates": options.get("covariates")}, None)
            if self.given
            else ()
        )
        rows = (len(given[0]) if given else np.size(label)) if n is None else require_count("n", n)
        require_room(rows, math.prod(self.shape))
        return self._reversed(np.zeros((rows, *self.shape), np.float32), None, label, **options)

    def denoise(self, z: Any, level: int, *, label: Any = None, **options: Any) -> np.ndarray:
        """Draw y from z at a level; continuous time counts 1,000 of them.

        Options:
            steps: the levels to visit, evenly spaced; by default all, which is P_gen itself.
            method: "ancestral", or "ddim", which adds no noise on the way.
            guidance: above 1, it strengthens the label.
            mean: give the decoder's mean at z1; the steps down to z1 still draw.
        """
        z = to_host(z, "z").astype(np.float32)
        if not same_image(z.shape[1:], self.shape) or not len(z) or not np.isfinite(z).all():
            raise DataError(f"z needs finite values of shape {('examples', *self.shape)}.")
        return self._reversed(laid_out(z, self.shape), self._level(level), label, **options)

    def impute(self, y: Any, **options: Any) -> Any:
        refuse("Diffusion", "missing values", True, NO_HOLES)

    def _level(self, level: int) -> int:
        if require_count("level", level) > self.levels:
            raise ValueError(f"level must be at most {self.levels}, not {level}.")
        return int(level)

    def _reversed(
        self,
        z: np.ndarray,
        level: int | None,
        label: Any,
        *,
        covariates: Any = None,
        steps: int | None = None,
        method: str = "ancestral",
        guidance: float = 1.0,
        mean: bool = False,
        seed: int | None = None,
    ) -> np.ndarray:
        require_choice("method", method, ["ancestral", "ddim"])
        if label is not None and not (self.classes or self.given):
            raise ValueError("label= needs a Diffusion that was constructed with classes=.")
        if require_number("guidance", guidance) != 1 and (
            label is None or not (self.classes and self.label_dropout)
        ):
            raise ValueError(
                "guidance= needs label=, classes= and training with label_dropout above 0."
            )
        top = level or self.levels
        steps = top if steps is None else min(top, require_count("steps", steps))
        columns = [
            z,
            *self.conditions(
                {"label": None if self.classes else label, "covariates": covariates}, len(z)
            ),
        ]
        if self.classes:
            labels = read_labels(np.atleast_1d(-1 if label is None else label), self.classes)
            if len(labels) > len(z):
                raise DataError(
                    f"There are {len(labels)} labels for {len(z)} examples. Pass fewer."
                )
            columns.append(np.resize(labels, len(z)))
        sampler = _Sampler(self, level, steps, method == "ancestral", guidance, mean)
        return laid_out(self.apply(sampler, *columns, seed=seed), self.given_shape or self.shape)

    def _prepared(self, y: Any, seed: int | None) -> tuple[Columns, np.random.Generator]:
        data = self.runtime.admit(y, "bound")
        data.check_values()
        rng = np.random.default_rng(self._seed(seed))
        return data.batch(slice(None), rng), rng

    def encode(
        self, y: Any, *, level: int | None = None, mean: bool = False, seed: int | None = None
    ) -> Any:
        """Draw z at one `level` from P_enc(z | y), or without it the whole chain, by name."""
        (y, *_), rng = self._prepared(y, seed)
        levels = [self._level(level)] if level is not None else range(1, self.levels + 1)
        if y.size * len(levels) > MOST_DRAWN_VALUES // 4:
            raise ValueError(
                f"{len(levels)} levels of these rows hold over 2^30 values. Pass level=."
            )
        scaled, variance, chain = self.signal.of(y).astype(np.float64), 0.0, {}
        for number in levels:  # z / signal is a random walk, with variance 1 / SNR
            before, variance = variance, math.exp(-self.log_snr[number - 1])
            if not mean:
                scaled = scaled + math.sqrt(variance - before) * rng.standard_normal(y.shape)
            chain[f"z{number}"] = (scaled / math.sqrt(1 + variance)).astype(y.dtype)
        return dict(reversed(chain.items())) if level is None else chain[f"z{level}"]

    def decode(self, z: Any, **options: Any) -> np.ndarray:
        """`denoise` from the lowest level in a dictionary of latents."""
        level, value = self.lowest(z)
        return self.denoise(value, level, **options)

    def reconstruct(
        self, y: Any, *, level: int = 1, mean: bool = False, seed: int | None = None, **options: Any
    ) -> np.ndarray:
        """Add noise up to `level`, and `denoise`."""
        z = self.encode(y, level=level, mean=mean, seed=seed)
        options, (_, *shape) = self._named(y, mean=mean, seed=seed, **options)
        return laid_out(self.denoise(z, level, **options), tuple(shape))

    def _named(self, data: Any, **options: Any) -> tuple[dict[str, Any], tuple[int, ...]]:
        """The options with the data's conditions by name, and the shape in which y was given."""
        (y, *given), shape = self.runtime.read(data)
        named = {name: x[:] for name, x in zip(self.given or ["label"], given, strict=False)}
        return named | {k: x for k, x in options.items() if x is not None}, (len(y), *shape)

    def noise_profile(self, y: Any, *, points: int = 40, seed: int = 0) -> NoiseProfile:
        """Where along the noise the examples' bits are spent; `.plot()` draws it."""
        (y, *labels), rng = self._prepared(y, seed)
        grid = np.linspace(self.log_snr[-1], self.log_snr[0], require_count("points", points, 2))
        costs = [
            self.apply(self._cost, y, np.full(len(y), at), *labels, seed=int(rng.integers(2**32)))
            for at in grid
        ]
        return NoiseProfile(grid, np.stack(costs) / (math.prod(self.shape) * math.log(2)))

    def _cost(self, y: Array, log_snr: Array, *given: Array) -> Array:
        x, reverse = self.signal.of(y), self.reverse(y, given)
        signal, noise = schedules.signal_and_noise(self.ppl, log_snr, x)
        z = signal * x + noise * self.ppl.normal(x)
        estimate = reverse.estimate(z, log_snr, reverse.output(z, log_snr))
        return self.half_square((x - reverse.in_range(estimate)) * signal / noise)


@dataclass(frozen=True)
class _Sampler:
    vae: Diffusion
    level: int | None
    """None starts from the prior."""
    steps: int
    ancestral: bool
    guidance: float
    mean: bool

    def __call__(self, z: Array, *given: Array) -> Array:
        vae, ppl = self.vae, self.vae.ppl
        visited = np.linspace((self.level or vae.levels) - 1, 0, self.steps).round().astype(int)
        z = z if self.level else ppl.normal(z)
        estimate = vae.reverse(z, given, self.guidance).run(z, vae.log_snr[visited], self.ancestral)
        decoder = vae.decoder(estimate)
        return ppl.point_estimate(decoder) if self.mean else ppl.sample("y", decoder)
