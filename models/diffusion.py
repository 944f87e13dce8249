"""Diffusion as users call it: its arguments, adding noise, and drawing by taking it away."""

import copy
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.core.sampling import MOST_DRAWN_VALUES, require_room
from ppl_vae.data import Columns, to_host
from ppl_vae.data.images import laid_out, same_image
from ppl_vae.diagnostics.noise import NoiseProfile
from ppl_vae.errors import DataError, require_choice, require_count, require_number
from ppl_vae.likelihoods.signals import SIGNALS
from ppl_vae.models.chain import MOST_UNROLLED_LEVELS
from ppl_vae.models.diffusion_chain import DiffusionChain
from ppl_vae.models.discrete import read_labels
from ppl_vae.models.family import Conditioning, refuse
from ppl_vae.nets import schedules
from ppl_vae.nets.denoisers import Steering, make_denoiser

MOST_LEVELS = 100_000
NOISIEST = -8.0
NO_HOLES = (
    "its encoder adds noise to each value, and a hole has none. Fill the holes first, as by "
    "NVAE(missing=True) and its impute"
)


class Diffusion(DiffusionChain):
    """A hierarchical Gaussian VAE whose encoder only adds noise.

    With x the data scaled to [-1, 1], or real data as it is, z_l = signal_l x + noise_l eps, where
    signal_l^2 + noise_l^2 = 1 and SNR_l = signal_l^2 / noise_l^2. A denoiser estimates x, and

        -ELBO = -E ln P_dec(y | z1) + KL(P_enc(zN | y), N(0, I))
                + sum_l (SNR_l - SNR_(l+1)) E|x - estimate(z_(l+1))|^2 / 2

    Args:
        likelihood: "bernoulli" for bits, "logistic_mixture" for 0 to 255, or "normal" for real
            values near unit size.
        levels: N, or None for continuous time.
        schedule: "log_snr" falls evenly between the ends `log_snr`; "linear" and "cosine" are the
            published ones of 1,000 levels. Other numbers of levels lie on the same curve.
        prediction: the denoiser's output, "noise" for eps, or "v" for signal eps - noise x.
        loss: "bound", or "simple" for the denoiser's plain squared error. No score changes.
        network: "unet" or "mlp"; by default a U-Net for images.
        hidden: the width of each of its stages.
        blocks: the depth of each stage.
        denoiser: your own module, of (z, log-SNR of each row), and with classes also the labels.
        classes: the data is then (y, labels), with -1 for none.
        label_dropout: the share of labels that training hides, as guidance needs.
        condition: in place of `classes`, with no guidance. The denoiser gets it as one vector.

    The other arguments are GaussianVAE's; `missing` is refused.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        levels: int | None = 1000,
        likelihood: str = "bernoulli",
        *,
        schedule: str = "log_snr",
        log_snr: tuple[float, float] | None = None,
        prediction: str = "v",
        loss: str = "bound",
        network: str | None = None,
        hidden: int | Sequence[int] | None = None,
        blocks: int = 1,
        denoiser: Any = None,
        classes: int | None = None,
        label_dropout: float = 0.1,
        missing: bool = False,
        condition: Conditioning = None,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        require_choice("likelihood", likelihood, SIGNALS)
        require_choice("prediction", prediction, ["v", "noise"])
        require_choice("loss", loss, ["bound", "simple"])
        refuse("Diffusion", "missing=", missing, NO_HOLES)
        convolves = denoiser is None and network != "mlp"
        self.declare(shape, likelihood, condition=condition, axes=2 * convolves)
        self._read_classes(classes, label_dropout)
        self.signal, self.prediction, self.simple = (
            SIGNALS[likelihood],
            prediction,
            loss == "simple",
        )
        self._read_levels(levels, schedule, log_snr)
        steering = Steering(self.classes, self.condition.width("decoder"))
        ours, self.footprint = make_denoiser(
            self.shape, network, hidden, blocks, steering, self.signal.bounded, seed
        )
        self.denoiser = ours() if denoiser is None else denoiser
        label = [np.array(-1, np.int64)] if self.classes else []
        self.assemble(backend, seed, *label, binarize=binarize)

    def _read_classes(self, classes: int | None, label_dropout: float) -> None:
        both = classes and self.given
        refuse("Diffusion", "classes= beside condition=", both, "name the labels there")
        if self.given and not self.condition.width("decoder"):
            raise ValueError(
                "A Diffusion learns only its decoder. Name that in the condition's parts=."
            )
        self.classes = None if classes is None else require_count("classes", classes)
        self.label_dropout = require_number("label_dropout", label_dropout, below=1)

    def _read_levels(
        self, levels: int | None, schedule: str, ends: tuple[float, float] | None
    ) -> None:
        self.continuous = levels is None
        self.levels = schedules.KNOTS if levels is None else require_count("levels", levels)
        if self.levels > MOST_LEVELS:
            raise ValueError(f"levels must be at most {MOST_LEVELS}. None is the limit of many.")
        if ends is not None and schedule != "log_snr":
            raise ValueError(f"The {schedule} schedule has its own ends. Leave log_snr= out.")
        ends = (self.signal.cleanest, NOISIEST) if ends is None else ends
        self.log_snr = schedules.spaced(schedules.knots(schedule, ends), self.levels)
        self.strata = {
            even: schedules.Strata(self.log_snr, self.continuous, even)
            for even in {False, self.simple}
        }
        if self.levels > MOST_UNROLLED_LEVELS:
            self.refusal = (
                f"This would run the denoiser once for each of {levels or 'infinitely many'} "
                f"levels, and the limit is {MOST_UNROLLED_LEVELS}. Train by pv.ELBO(), or take a "
                "short chain with the same weights: vae.with_levels(16)."
            )

    def clean(self, columns: Columns) -> Columns:
        if self.given:
            return super().clean(columns)
        if len(columns) > (2 if self.classes else 1):
            raise DataError("Pass y alone, or with classes= the pair (y, labels).")
        if not self.classes:
            return columns
        labels = columns[1] if len(columns) == 2 else np.full(len(columns[0]), -1)
        return columns[0], read_labels(labels, self.classes)

    def with_levels(self, levels: int | None) -> "Diffusion":
        """Another chain between the same ends, with a copy of these weights."""
        args, kwargs = self._arguments
        arguments = inspect.signature(self.__init__).bind(*args, **kwargs).arguments  # type: ignore[misc]
        arguments["levels"] = levels
        other = type(self)(**copy.deepcopy(arguments))
        other.set_params(self.params)
        other.runtime.steps_trained = self.runtime.steps_trained
        return other

    def conditions(self, given: dict[str, Any], rows: int | None) -> Columns:
        label = given.get("label")
        if not self.classes:
            if label is not None and not self.given:
                raise ValueError("label= needs a Diffusion that was constructed with classes=.")
            return super().conditions(given, rows)
        super().conditions(given | {"label": None}, rows)  # refuses any covariates
        labels = read_labels(np.atleast_1d(-1 if label is None else label), self.classes)
        if rows and len(labels) > rows:
            raise DataError(f"There are {len(labels)} labels for {rows} examples. Pass fewer.")
        return (np.resize(labels, rows or len(labels)),)

    def generate(
        self, n: int | None = None, *, label: Any = None, like: Any = None, **options: Any
    ) -> np.ndarray:
        """Draw `n` examples: zN from N(0, I), and then `denoise`, whose options it takes.

        Args:
            n: by default, one for each label or each row of `like`.
            label: one class, or one for each example.
            like: a batch that supplies the layout and the conditions; its rows repeat up to `n`.
        """
        n = None if n is None else require_count("n", n)
        options, shape = options | {"label": label}, self.given_shape
        if like is not None:
            (y, *given), shape = self.runtime.read(like)
            n = n or len(y)
            options = self._with_conditions(options, [x[:n] for x in given])
        if n is None:
            named = {"label": label, "covariates": options.get("covariates")}
            n = max(map(len, self.conditions(named, None)), default=1)
        require_room(n, math.prod(self.shape))
        blank = np.zeros((n, *self.shape), np.float32)
        return laid_out(self._reversed(blank, None, **options), shape)

    def denoise(self, z: Any, level: int, *, label: Any = None, **options: Any) -> np.ndarray:
        """Draw y from z at a level, down the chain; continuous time counts 1,000 levels.

        Keyword Args:
            covariates (array): like `label`, one entry or one for each example.
            steps (int): the levels to visit, evenly spaced; by default all, which is P_gen itself.
            method (str): "ancestral", or "ddim", which adds no noise on the way.
            guidance (float): w, for a denoiser's output of unlabeled + w (labeled - unlabeled).
            mean (bool): give the decoder's mean at z1; the steps down to z1 still draw.
            seed (int): fixes the noise.
        """
        z = to_host(z, "z").astype(np.float32)
        if not same_image(z.shape[1:], self.shape) or not len(z) or not np.isfinite(z).all():
            raise DataError(f"z needs finite values of shape {('examples', *self.shape)}.")
        y = self._reversed(laid_out(z, self.shape), self._level(level), label=label, **options)
        return laid_out(y, self.given_shape)

    def encode(
        self, y: Any, *, level: int | None = None, mean: bool = False, seed: int | None = None
    ) -> Any:
        """Draw z_l = signal_l x + noise_l eps at one `level`, or else the whole chain, by name."""
        (y, *_), _, rng = self._prepared(y, seed)
        levels = range(1, self.levels + 1) if level is None else [self._level(level)]
        chain = self._noised(y, levels, mean, rng)
        return dict(reversed(chain.items())) if level is None else chain[f"z{level}"]

    def decode(self, z: Any, **options: Any) -> np.ndarray:
        """`denoise` from the lowest level in a dictionary of latents."""
        level, value = self.lowest(z)
        return self.denoise(value, level, **options)

    def reconstruct(
        self, y: Any, *, level: int = 1, mean: bool = False, seed: int | None = None, **options: Any
    ) -> np.ndarray:
        """Add noise up to `level`, and `denoise`, by default under the data's own conditions."""
        (y, *given), shape, rng = self._prepared(y, seed)
        (z,) = self._noised(y, [self._level(level)], mean, rng).values()
        options = self._with_conditions(options, given)
        return laid_out(self.denoise(z, level, mean=mean, seed=seed, **options), shape)

    def impute(self, y: Any, **options: Any) -> Any:
        """Refused: a diffusion takes no missing values."""
        refuse("Diffusion", "missing values", True, NO_HOLES)

    def noise_profile(self, y: Any, *, points: int = 40, seed: int = 0) -> NoiseProfile:
        """Where along the noise the examples' bits are spent; `.plot()` draws it.

        It is SNR |x - estimate(z)|^2 / 2 in bits a dimension, at `points` evenly spaced log-SNRs.
        """
        (y, *labels), _, rng = self._prepared(y, seed)
        grid = np.linspace(self.log_snr[-1], self.log_snr[0], require_count("points", points, 2))
        costs = [
            self.apply(self._cost, y, np.full(len(y), at), *labels, seed=int(rng.integers(2**32)))
            for at in grid
        ]
        return NoiseProfile(grid, np.stack(costs) / (math.prod(self.shape) * math.log(2)))

    def _level(self, level: int) -> int:
        if require_count("level", level) > self.levels:
            raise ValueError(f"level must be at most {self.levels}, not {level}.")
        return int(level)

    def _prepared(
        self, y: Any, seed: int | None
    ) -> tuple[Columns, tuple[int, ...], np.random.Generator]:
        """All of the rows, the shape in which an example was given, and a source of noise."""
        data = self.runtime.admit(y, "bound")
        data.check_values()
        rng = np.random.default_rng(self._seed(seed))
        return data.batch(slice(None), rng), data.given_shape, rng

    def _with_conditions(self, options: dict[str, Any], given: Sequence[Any]) -> dict[str, Any]:
        """The options, with the data's arguments after y for the conditions that they lack."""
        named = dict(zip(self.given or ["label"], given, strict=False))
        return named | {name: x for name, x in options.items() if x is not None}

    def _noised(
        self, y: np.ndarray, levels: Sequence[int], mean: bool, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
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
        return chain

    def _reversed(
        self,
        z: np.ndarray,
        level: int | None,
        *,
        label: Any = None,
        covariates: Any = None,
        steps: int | None = None,
        method: str = "ancestral",
        guidance: float = 1.0,
        mean: bool = False,
        seed: int | None = None,
    ) -> np.ndarray:
        require_choice("method", method, ["ancestral", "ddim"])
        given = self.conditions({"label": label, "covariates": covariates}, len(z))
        guidable = label is not None and self.classes and self.label_dropout
        if require_number("guidance", guidance) != 1 and not guidable:
            raise ValueError(
                "guidance= needs label=, classes= and training with label_dropout above 0."
            )
        top = level or self.levels
        steps = top if steps is None else min(top, require_count("steps", steps))
        sampler = _Sampler(self, level, steps, method == "ancestral", guidance, mean)
        return self.apply(sampler, z, *given, seed=seed)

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
        return vae.draw_or_mean(vae.decoder(estimate), self.mean)
