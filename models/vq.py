"""The VQ-VAE of van den Oord, Vinyals and Kavukcuoglu (2017), in the lecture's two stages."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from array_api_compat import device

from ppl_vae import checkpoint
from ppl_vae.backends import Array, Batch
from ppl_vae.core import sampling
from ppl_vae.core.discrete import read_codes
from ppl_vae.core.runtime import derive_seed
from ppl_vae.data import Columns
from ppl_vae.data.images import laid_out
from ppl_vae.errors import ProgramError, require_choice, require_count, require_number
from ppl_vae.likelihoods import Likelihood, get_likelihood
from ppl_vae.likelihoods.averages import is_affine
from ppl_vae.models.autoregressive import Autoregressive, Completion
from ppl_vae.models.family import Conditioning, Family, refuse
from ppl_vae.models.vq_enumerated import Enumerated, why_not_enumerable
from ppl_vae.nets.kmeans import kmeans
from ppl_vae.nets.pairs import read_sizes
from ppl_vae.nets.quantizers import FiniteScalar, Nearest, Quantizer, Soft, note_usage
from ppl_vae.nets.tiling import Tiling, convolved_axes
from ppl_vae.nets.tokens import BLANK, Predictor, Tokens, draw_token
from ppl_vae.nets.transformer import Transformer, require_heads
from ppl_vae.objectives import EMVAE
from ppl_vae.training import History, fit

MOST_CODES = 2**20
DISTANCES_A_VALUE = 16
"""A block may hold this many times more distances than other values."""
NO_CONDITION = (
    "that is uniform, or a model of the codes alone. Pass Condition(..., parts=('encoder', "
    "'decoder'))"
)


class VQVAE(Family):
    """The encoder gives a vector h at each position, and its code is the nearest of K vectors.

    -ELBO = -ln P_dec(y | codes) - ln P_pri(codes). `pv.fit` trains encoder and decoder under a
    uniform prior; `fit_prior` then freezes the encoder and fits a transformer to the codes.

    Args:
        codes, code_size: K, and the length of each code's vector.
        network: "conv" for images, "conv1d" for (time,) and (time, channels), or "mlp".
        patch: the side that a code stands for, a power of 2; by default 4.
        positions: for "mlp", the codes of an example; by default 4.
        local: each code is decoded into its own patch alone.
        quantizer: "nearest"; "fsq", a fixed grid of codes; or "soft", for
            P_enc(k | y) proportional to exp(-|h - vector k|^2 / temperature).
        decay, revive: of the running means that place the codes; and whether dead ones move.
        commitment: training adds this times the mean of (h - its code)^2 for each value of y.
        enumerate: sum out the soft encoder's codes; by default, wherever that is exact.
        prior: "transformer" constructs the second stage, as `fit_prior` leaves it.
        prior_size: the transformer's width, depth and heads.
        condition: for the encoder and the decoder, so that the codes need not hold it.
        encoder, decoder: your own modules, between a batch and (rows, *token_shape, code_size).
            A local decoder maps (rows, code_size) to patches.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        codes: int = 512,
        likelihood: str | Likelihood = "bernoulli",
        *,
        code_size: int = 8,
        network: str | None = None,
        patch: int | None = None,
        positions: int | None = None,
        hidden: int | Sequence[int] | None = None,
        local: bool = False,
        quantizer: str = "nearest",
        decay: float = 0.98,
        revive: bool = True,
        commitment: float = 0.25,
        temperature: float = 1.0,
        enumerate: bool | None = None,
        prior: str = "uniform",
        prior_size: Sequence[int] = (128, 4, 4),
        encoder: Any = None,
        decoder: Any = None,
        missing: bool = False,
        condition: Conditioning = None,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        require_choice("quantizer", quantizer, ["nearest", "fsq", "soft"])
        require_choice("prior", prior, ["uniform", "transformer"])
        self.codes = require_count("codes", codes, least=2)
        self.prior_size = read_sizes("prior_size", prior_size)
        if self.codes > MOST_CODES or len(self.prior_size) != 3:
            raise ValueError("codes may be at most 2^20, and prior_size is (width, depth, heads).")
        axes = convolved_axes(read_sizes("shape", shape), network, positions)
        self.declare(shape, likelihood, missing, condition, axes)
        require_heads(self.prior_size[0], self.prior_size[2])
        self.tiling = Tiling(self.shape, network, patch, positions, local)
        refuse("VQVAE", "condition on its prior", self.condition.width("prior"), NO_CONDITION)
        self.token_shape, self.positions = self.tiling.tokens, self.tiling.positions
        self.commitment = require_number("commitment", commitment)
        self.temperature = require_number("temperature", temperature, above=0)
        self.likelihood = get_likelihood(likelihood, self.tiling.unit)
        rng = np.random.default_rng(require_count("seed", seed, least=0))
        size, decay = require_count("code_size", code_size), require_number("decay", decay, below=1)
        self.quantizer: Quantizer
        if quantizer == "nearest":
            self.quantizer = Nearest(rng, self.codes, size, decay, revive)
        else:
            self.quantizer = (
                Soft(rng, codes, size) if quantizer == "soft" else FiniteScalar(codes, decay)
            )
        size, widths = self.quantizer.size, self.tiling.widths(hidden)
        outputs = math.prod(self.likelihood.output_shape)
        self.encoder = (
            self.tiling.encoder(rng, self.encoder_shape, widths, size)
            if encoder is None
            else encoder
        )
        self.decoder = (
            self.tiling.decoder(rng, widths, size + self.condition.width("decoder"), outputs)
            if decoder is None
            else decoder
        )
        self.footprint = max(outputs, self.positions * self.codes // DISTANCES_A_VALUE)
        if self.tiling.axes:
            self.footprint = max(self.footprint, 4 * self.positions * widths[-1])
        self.stage(prior == "transformer", enumerate, backend, binarize, seed)
        self.first_codebook = self.stored_codebook()

    def stage(
        self, frozen: bool, enumerate: bool | None, backend: str, binarize: str | None, seed: int
    ) -> None:
        """Declare the programs of the first stage, or of the second."""
        self.prior, self.frozen = None, ("encoder", "codebook") if frozen else ()
        if frozen:
            rng = np.random.default_rng(seed)
            self.prior = Transformer(rng, self.codes, self.positions, *self.prior_size)
            self.footprint = max(
                self.footprint, self.positions * max(self.codes, self.prior_size[0])
            )
        fault = why_not_enumerable(self)
        if enumerate and fault:
            raise ProgramError(f"The codes cannot be enumerated: {fault}.")
        self.summed = Enumerated(self) if not fault and enumerate is not False else None
        sampled = self.sampled_model, self.sampled_guide
        self.assemble(
            backend,
            seed,
            programs=(self.summed.model, self.summed.guide) if self.summed else sampled,
            kwargs={"training": True},
            eval_kwargs={"training": False},
            binarize=binarize,
        )

    def sampled_model(self, y: Array, *given: Array, training: bool) -> Array:
        ppl, quantizer = self.ppl, self.bound_quantizer()
        with ppl.plate("data", y.shape[0]):
            vectors = quantizer.lookup(ppl.sample("codes", self.code_prior(y)))
            if training and self.straight_through:  # the guide's equal vectors carry a gradient
                vectors = ppl.sample("vectors", ppl.dist.Delta(vectors, event_dim=2).mask(False))
            return self.observe(self.decoded(vectors, given), self.tiling.cut(ppl.xp, y), given)

    def sampled_guide(self, y: Array, *given: Array, training: bool) -> None:
        ppl, quantizer, h = self.ppl, self.bound_quantizer(), self.encoded(y, *given)
        if self.soft:
            logits = self.soft_logits(quantizer, h)
            with ppl.plate("data", y.shape[0]):
                ppl.sample("codes", ppl.dist.Categorical(logits=logits).to_event(1))
            return
        codes = quantizer.nearest(h)
        learns = training and self.straight_through
        vectors, distances = quantizer.learn(h, codes) if learns else (None, None)
        with ppl.plate("data", y.shape[0]):
            ppl.sample("codes", ppl.dist.Delta(codes, event_dim=1))
            if learns:
                ppl.sample("vectors", ppl.dist.Delta(vectors, event_dim=2).mask(False))
                weight = self.commitment * math.prod(self.shape) / quantizer.size
                ppl.penalty("commitment", weight * ppl.xp.mean(distances, axis=1), in_guide=True)

    @property
    def soft(self) -> bool:
        return isinstance(self.quantizer, Soft)

    @property
    def affine(self) -> bool:
        """Whether one matrix product gives the mean log-likelihood over all states."""
        return is_affine(self.likelihood) and not self.missing

    @property
    def straight_through(self) -> bool:
        return not (self.soft or self.prior)

    def bound_quantizer(self) -> Any:
        quantizer = self.ppl.module("codebook", self.quantizer)
        if self.prior:
            quantizer.vectors = self.ppl.stop_gradient(quantizer.vectors)
        return quantizer

    def encoded(self, y: Array, *given: Array) -> Array:
        """h, as (rows, positions, code size)."""
        h, size = (
            self.ppl.module("encoder", self.encoder)(self.features(y, given)),
            self.quantizer.size,
        )
        if h.shape[-1] % size or math.prod(h.shape[1:]) != self.positions * size:
            wanted = ("rows", *self.token_shape, size)
            raise ProgramError(f"The encoder returns shape {tuple(h.shape)}. Return {wanted}.")
        h = h.reshape(-1, self.positions, size)
        return self.ppl.stop_gradient(h) if self.prior else h

    def soft_logits(self, quantizer: Quantizer, h: Array) -> Array:
        """ln P_enc(k | y) at each position."""
        logits = self.ppl.nn.log_softmax(quantizer.closeness(h) / self.temperature)
        note_usage(self.ppl, self.ppl.xp.mean(self.ppl.xp.exp(logits), axis=(0, 1)))
        return logits

    def outputs(self, vectors: Array) -> Array:
        """The decoder's flat output for each unit, from (rows, positions, code size)."""
        own = () if self.tiling.local else self.token_shape
        inputs = vectors.reshape(-1, *own, vectors.shape[-1])
        return self.ppl.module("decoder", self.decoder)(inputs).reshape(len(inputs), -1)

    def decoded(self, vectors: Array, given: Batch) -> Any:
        """P_dec(y | codes), over what `tiling.cut` gives."""
        likelihood = self.bound_likelihood(given, positions=int(self.tiling.local))
        outputs = self.outputs(self.code(vectors, given, positions=1))
        if self.tiling.local:
            return likelihood(outputs.reshape(*vectors.shape[:2], -1), 2).to_event(1)
        return likelihood(outputs)

    def code_prior(self, like: Array) -> Any:
        if self.prior:
            return self.ppl.distribution(Tokens(self.predictor(), self.positions, like))
        even = self.ppl.xp.zeros(self.codes, device=device(like))
        return self.ppl.dist.Categorical(logits=even).expand((self.positions,)).to_event(1)

    def predictor(self) -> Predictor:
        return Predictor(self.ppl, self.ppl.module("prior", self.prior), self.codes, self.codes)

    def training_programs(self) -> Any:
        if self.summed and self.affine:
            return self.summed.mean_model, self.summed.mean_guide
        return None

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """The ELBO's gradient through sampled codes is too noisy to train by."""
        sampled = self.soft and not (self.summed or self.prior)
        return {"lr": 4e-3} | ({"objective": EMVAE(5, wake=0.5)} if sampled else {})

    def start(self, batch: Columns) -> None:
        """K-means on the encoder's vectors, unless the codes are a grid or have been set."""
        if not self.tiling.local:
            super().start(batch)
        unset = map(np.array_equal, self.stored_codebook().values(), self.first_codebook.values())
        if all(unset) and not (self.prior or isinstance(self.quantizer, FiniteScalar)):
            points = self.apply(self.encoded, *batch, seed=0).reshape(-1, self.quantizer.size)
            self.set_codebook(kmeans(points, self.codes, np.random.default_rng(self.runtime.seed)))

    def stored_codebook(self) -> dict[str, np.ndarray]:
        arrays = self.runtime.store.weights | self.runtime.store.buffers
        return self.ppl.to_numpy({n: arrays[n] for n in sorted(arrays) if n.startswith("codebook")})

    @property
    def codebook(self) -> np.ndarray:
        """The codes' vectors, as (codes, code size)."""
        return self.apply(self._lookup, np.arange(self.codes), seed=0)

    def _lookup(self, codes: Array) -> Array:
        return self.bound_quantizer().lookup(codes)

    def set_codebook(self, vectors: Any) -> None:
        """Place the codes, and forget their running means."""
        vectors, shape = np.asarray(vectors, np.float32), (self.codes, self.quantizer.size)
        if vectors.shape != shape or not np.isfinite(vectors).all():
            raise ValueError(
                f"The codebook needs finite values of shape {shape}, not {vectors.shape}."
            )
        held = self.quantizer.holding(vectors)
        self.runtime.store.assign({f"codebook{end}": x for end, x in held.items()})

    def tokenize(self, y: Any, *, sample: bool = False, seed: int | None = 0) -> np.ndarray:
        """The nearest codes, as (rows, *token_shape); with `sample`, a soft encoder's draws."""
        program = self._drawn if sample and self.soft else self._nearest
        tokens = self._apply(program, self._admit(y), seed)
        return tokens.reshape(-1, *self.token_shape).astype(np.int64, copy=False)

    def _nearest(self, *batch: Array) -> Array:
        return self.bound_quantizer().nearest(self.encoded(*batch))

    def _drawn(self, *batch: Array) -> Array:
        closeness = self.bound_quantizer().closeness(self.encoded(*batch))
        return draw_token(self.ppl, closeness, self.temperature)

    def detokenize(
        self, tokens: Any, *, mean: bool = True, seed: int | None = None, **given: Any
    ) -> np.ndarray:
        """E[y | codes], or without `mean` a draw. The codes may be flat."""
        tokens = read_codes(tokens, self.codes, self.token_shape)
        drawn = self.apply(
            _Decoding(self, mean), tokens, *self.conditions(given, len(tokens)), seed=seed
        )
        return laid_out(drawn, self.given_shape or self.shape)

    def decode(self, z: Any, *, mean: bool = False, seed: int | None = None, **given: Any) -> Any:
        """As `detokenize`, from what `encode` gives."""
        z = next(iter(z.values())) if isinstance(z, dict) and len(z) == 1 else z
        if self.summed and self.summed.joint and np.shape(z)[1:] == (1,):
            z = self.summed.codes_of(read_codes(z, self.summed.states, (1,))[:, 0])
        return self.detokenize(z, mean=mean, seed=seed, **given)

    def generate(  # type: ignore[override]
        self,
        n: int = 1,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        mean: bool = False,
        seed: int | None = None,
        **given: Any,
    ) -> np.ndarray:
        """Draw codes from the prior, as `Autoregressive.generate` does, and decode them."""
        if require_count("n", n) * math.prod(self.shape) > sampling.MOST_DRAWN_VALUES:
            raise ValueError(f"{n} examples hold more than 2^32 values. Draw them in parts.")
        seed = self.runtime.next_seed() if seed is None else require_count("seed", seed, least=0)
        complete = Completion.checked(self, temperature, top_k)
        if self.prior:
            tokens = self.apply(complete, np.full((n, self.positions), BLANK), seed=seed)
        else:
            warnings.warn(
                "The prior is still uniform, so these are decodings of random codes. Call "
                "vae.fit_prior(data, epochs=...) first.",
                stacklevel=2,
            )
            tokens = np.random.default_rng(seed).integers(self.codes, size=(n, self.positions))
        return self.detokenize(tokens, mean=mean, seed=derive_seed(seed, 1), **given)

    def fit_prior(self, data: Any, *, validation: Any = None, **options: Any) -> History:
        """Freeze the encoder and the codebook, and fit an `Autoregressive` to the data's codes.

        `options` are `pv.fit`'s. The history is in nats for the codes of one example.
        """
        train, held_out = (
            None if x is None else self.tokenize(x, sample=True).reshape(-1, self.positions)
            for x in (data, validation)
        )
        runtime, (width, depth, heads) = self.runtime, self.prior_size
        prior = Autoregressive(
            self.codes, self.positions, width=width, depth=depth, heads=heads,
            backend=self.backend, seed=runtime.seed,
        )  # fmt: skip
        stored = self.ppl.to_numpy(runtime.store.weights | runtime.store.buffers)
        names = {name: name.replace("decoder", "prior", 1) for name in prior.runtime.store.weights}
        prior.runtime.store.assign({a: stored[b] for a, b in names.items() if b in stored})
        try:
            return fit(prior, train, validation=held_out, **options)
        finally:  # also after Ctrl-C
            if prior.runtime.steps_trained:
                self._freeze()
                fitted = self.ppl.to_numpy(prior.runtime.store.weights)
                self.runtime.store.assign(stored | {names[name]: x for name, x in fitted.items()})
                self.runtime.rank = prior.runtime.rank
                self.to(options.get("device"))

    def load_weights(self, path: str | os.PathLike[str]) -> Self:
        """As `VAE.load_weights`. A checkpoint of the second stage brings its prior."""
        if any(name.startswith("prior.") for name in checkpoint.read(Path(path), ())[0]):
            stored = self.ppl.to_numpy(self.runtime.store.weights | self.runtime.store.buffers)
            self._freeze()
            self.runtime.store.assign(stored)
        return super().load_weights(path)

    def _freeze(self) -> None:
        if not self.prior:
            before, (args, kwargs) = self.runtime, self._arguments
            self._arguments = args, kwargs | {"prior": "transformer", "enumerate": None}
            self.stage(True, None, self.backend, before.intake.binarize, before.seed)
            self.runtime.steps_trained, self.runtime.calls = before.steps_trained, before.calls
            self.runtime.column_names = before.column_names


@dataclass(frozen=True)
class _Decoding:
    vae: VQVAE
    mean: bool

    def __call__(self, codes: Array, *given: Array) -> Array:
        vae, ppl = self.vae, self.vae.ppl
        decoder = vae.decoded(vae.bound_quantizer().lookup(codes), given)
        units = ppl.point_estimate(decoder) if self.mean else ppl.sample("y", decoder)
        return vae.tiling.joined(ppl.xp, units)
