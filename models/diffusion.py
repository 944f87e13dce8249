"""Diffusion (Ho, Jain and Abbeel 2020; Kingma et al. 2021): a chain whose encoder adds noise."""

import copy
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from ppl_vae.backends import Array, Batch
from ppl_vae.backends.site import sum_last
from ppl_vae.core.discrete import read_labels
from ppl_vae.core.sampling import MOST_DRAWN_VALUES
from ppl_vae.data import Columns, to_host
from ppl_vae.data.images import laid_out, same_image
from ppl_vae.diagnostics.noise import NoiseProfile
from ppl_vae.errors import DataError, ProgramError, require_choice, require_count, require_number
from ppl_vae.likelihoods.signals import SIGNALS
from ppl_vae.models.chain import MOST_UNROLLED_LEVELS, Chain, no_latents
from ppl_vae.models.family import Conditioning, Family, refuse
from ppl_vae.nets import schedules
from ppl_vae.nets.denoisers import Steering, make_denoiser
from ppl_vae.nets.heads import constant
from ppl_vae.nets.reverse import Reverse
from ppl_vae.vae import Bound

MOST_LEVELS = 100_000
NOISIEST = -8.0
NO_HOLES = (
    "its encoder adds noise to each value, and a hole has none. Fill the holes first, as by "
    "NVAE(missing=True) and its impute"
)


class Diffusion(Chain, Family):
    """z_l = signal_l x + noise_l eps, and P_dec(z_l | z_(l+1)) = P_enc(z_l | z_(l+1), estimated x).

    -ELBO = -E ln P_dec(y | z1) + KL(P_enc(zN | y), N(0, I))
            + sum_l (SNR_l - SNR_(l+1)) E|x - estimate(z_(l+1))|^2 / 2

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
        self.signal = SIGNALS[likelihood]
        refuse(
            "Diffusion",
            "classes= beside condition=",
            classes and self.given,
            "name the labels there",
        )
        if self.given and not self.condition.width("decoder"):
            raise ValueError(
                "A Diffusion learns only its decoder. Name that in the condition's parts=."
            )
        self.prediction, self.simple, self.continuous = prediction, loss == "simple", levels is None
        count = schedules.KNOTS if levels is None else require_count("levels", levels)
        if count > MOST_LEVELS:
            raise ValueError(f"levels must be at most {MOST_LEVELS}. None is the limit of many.")
        if log_snr is not None and schedule != "log_snr":
            raise ValueError(f"The {schedule} schedule has its own ends. Leave log_snr= out.")
        ends = (self.signal.cleanest, NOISIEST) if log_snr is None else log_snr
        self.log_snr = schedules.spaced(schedules.knots(schedule, ends), count)
        self.strata = {
            even: schedules.Strata(self.log_snr, self.continuous, even)
            for even in {False, self.simple}
        }
        self.classes = None if classes is None else require_count("classes", classes)
        self.label_dropout = require_number("label_dropout", label_dropout, below=1)
        ours, self.footprint = make_denoiser(
            self.shape,
            network,
            hidden,
            blocks,
            Steering(self.classes, self.condition.width("decoder")),
            self.signal.bounded,
            seed,
        )
        self.denoiser = ours() if denoiser is None else denoiser
        if self.continuous or count > MOST_UNROLLED_LEVELS:
            self.refusal = (
                f"This would run the denoiser once for each of {levels or 'infinitely many'} "
                f"levels, and the limit is {MOST_UNROLLED_LEVELS}. Train by pv.ELBO(), or take a "
                "short chain with the same weights: vae.with_levels(16)."
            )
        example = (
            np.zeros(self.shape, np.float32),
            *[np.int64(-1)] * bool(classes),
            *self.given.values(),
        )
        super().__init__(count, backend, binarize=binarize, example=example, seed=seed)

    def reverse(self, like: Array, given: Batch, guidance: float = 1.0) -> Reverse:
        labels = self.condition.vector(self.ppl, given) if self.given else next(iter(given), None)
        if self.classes and labels is None:
            labels = constant(self.ppl, np.full(like.shape[0], -1), like, self.ppl.xp.int32)
        net = self.ppl.module("denoiser", self.denoiser)
        return Reverse(self.ppl, net, self.prediction, self.signal.bounded, labels, guidance)

    def normal(self, loc: Array, scale: Any) -> Any:
        if self.continuous:
            raise ProgramError("Continuous time has no site a level. Use vae.with_levels(n).")
        return self.ppl.dist.Normal(loc, scale + 0 * loc).to_event(len(self.shape))

    def decoder(self, estimate: Array) -> Any:
        spread = math.exp(-self.log_snr[0] / 2)
        return self.signal.decoder(self.ppl, estimate, spread).to_event(len(self.shape))

    def prior(self, like: Array, *given: Array) -> Any:
        return self.normal(self.ppl.xp.zeros_like(1.0 * like), 1.0)

    def encoder_step(self, level: int, below: Array, *given: Array) -> Any:
        now, before = self.log_snr[level - 1], self.log_snr[level - 2] if level > 1 else np.inf
        shrink, added = expit(now) / expit(before), -expit(-now) * np.expm1(now - before)
        below = self.signal.of(below) if level == 1 else below
        return self.normal(math.sqrt(shrink) * below, math.sqrt(added))

    def decoder_step(self, level: int, above: Array, *given: Array) -> Any:
        reverse, at = self.reverse(above, given), constant(self.ppl, self.log_snr[level], above)
        estimate = reverse.estimate(above, at, reverse.output(above, at))
        if level == 0:
            return self.decoder(estimate)
        rise = constant(self.ppl, self.log_snr[level - 1] - self.log_snr[level], above)
        return self.normal(*reverse.step(above, estimate, at, rise))

    def one_level(self, y: Array, *given: Array, simple: bool = False) -> None:
        """The ELBO in expectation, from one random level a row, with its KL in closed form."""
        ppl, x = self.ppl, self.signal.of(y)
        level = self.strata[simple].draw(ppl, x)
        reverse, eps = self.reverse(x, given), ppl.normal(x)
        signal, noise = schedules.signal_and_noise(ppl, level.log_snr, x)
        z = signal * x + noise * eps
        output = reverse.output(z, level.log_snr)
        estimate = reverse.estimate(
            z, level.log_snr, ppl.stop_gradient(output) if simple else output
        )
        levels = level.kl_weight * self.half_square(
            (x - reverse.in_range(estimate)) * signal / noise
        )
        top = expit(self.log_snr[-1])
        prior = (
            float(top) * self.half_square(x)
            - math.prod(self.shape) * float(top + np.log1p(-top)) / 2
        )
        # Every row decodes z1 with no network; those that drew z1 add what the network gains.
        plain = self.decoder(x + math.exp(-self.log_snr[0] / 2) * eps)
        gain = level.decoder_weight * (self.decoder(estimate).log_prob(y) - plain.log_prob(y))
        with ppl.plate("data", y.shape[0]):
            ppl.divergence("prior", prior)
            ppl.divergence("levels", levels)
            ppl.factor("denoising", gain)
            ppl.sample("y", plain, obs=y)
            if simple:
                error = self.half_square(output - reverse.target(x, eps, level.log_snr))
                ppl.penalty("simple", error + plain.log_prob(y) + gain - prior - levels)

    def half_square(self, x: Array) -> Array:
        return sum_last(self.ppl.xp, x * x, len(self.shape)) / 2

    def training_model(self, y: Array, *given: Array) -> None:
        if self.classes and given:
            hidden = self.ppl.uniform(1.0 * given[0]) < self.label_dropout
            given = (self.ppl.xp.where(hidden, -1, given[0]),)
        self.one_level(y, *given, simple=self.simple)

    def training_programs(self) -> Any:
        return self.training_model, no_latents

    def bound(self) -> Bound:
        time = "in continuous time" if self.continuous else f"of {self.levels} levels"
        return Bound(f"the ELBO {time}", self.one_level, no_latents)

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """The weights end as their average over about the last twentieth of the run."""
        return {"lr": 3e-3, "clip": 1.0, "average": min(0.9999, max(0, 1 - 20 / steps))}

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
        if rows * math.prod(self.shape) > MOST_DRAWN_VALUES:
            raise ValueError(f"{rows} examples hold more than 2^32 values. Draw them in parts.")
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
        seed = self.runtime.next_seed() if seed is None else require_count("seed", seed, least=0)
        rng = np.random.default_rng(seed)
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
