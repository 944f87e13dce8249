"""The VQ-VAE as users call it: its arguments, tokens, the codebook, and the two stages."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae import checkpoint
from ppl_vae.backends import Array
from ppl_vae.core import sampling
from ppl_vae.core.runtime import derive_seed
from ppl_vae.data import Columns
from ppl_vae.data.images import laid_out
from ppl_vae.errors import ProgramError, require_choice, require_count, require_number
from ppl_vae.likelihoods import Likelihood, get_likelihood
from ppl_vae.models.autoregressive import Autoregressive, Completion
from ppl_vae.models.discrete import read_codes
from ppl_vae.models.family import Conditioning, refuse
from ppl_vae.models.vq_enumerated import Enumerated, why_not_enumerable
from ppl_vae.models.vq_programs import VQPrograms
from ppl_vae.nets.arguments import read_sizes, seeded
from ppl_vae.nets.kmeans import kmeans
from ppl_vae.nets.quantizers import FiniteScalar, make_quantizer
from ppl_vae.nets.tiling import Tiling, convolved_axes
from ppl_vae.nets.tokens import BLANK, draw_token
from ppl_vae.nets.transformer import Transformer, require_heads
from ppl_vae.training import History, fit

MOST_CODES = 2**20
DISTANCES_A_VALUE = 16
"""A block may hold this many times more distances than other values."""
NO_CONDITION = (
    "that is uniform, or a model of the codes alone. Pass Condition(..., parts=('encoder', "
    "'decoder'))"
)


class VQVAE(VQPrograms):
    """Data as tokens. `pv.fit` trains encoder and decoder, and `fit_prior` then a transformer.

    The encoder gives a vector h at each position, whose code is argmin_k |h - vector k|^2, and
    -ELBO = -ln P_dec(y | codes) - ln P_pri(codes). The prior is uniform until `fit_prior`.

    Args:
        codes: K, the number of vectors.
        code_size: the length of each. Under "fsq" it follows from `codes`.
        network: "conv" for images, "conv1d" for (time,) and (time, channels), or "mlp".
        patch: the side that a code stands for, a power of 2; by default 4.
        positions: for "mlp", the codes of an example; by default 4.
        hidden: the networks' widths: one for each halving, or for each layer of an "mlp".
        local: each code is decoded into its own patch alone.
        quantizer: "nearest"; "fsq", a fixed grid of codes; or "soft", for
            P_enc(k | y) proportional to exp(-|h - vector k|^2 / temperature).
        decay: of the running means that place the codes.
        revive: dead codes move to badly served points.
        commitment: training adds this times the mean of (h - its code)^2 for each value of y.
        enumerate: sum out the soft encoder's codes; by default, wherever that is exact.
        prior: "transformer" constructs the second stage, as `fit_prior` leaves it.
        prior_size: the transformer's width, depth and heads.
        condition: for the encoder and the decoder, so that the codes need not hold it.
        encoder: your own module, from a batch to `(rows, *token_shape, code_size)`.
        decoder: your own module, the other way. A local one maps (rows, code_size) to patches.

    The other arguments are GaussianVAE's.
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
        require_choice("prior", prior, ["uniform", "transformer"])
        self.codes = require_count("codes", codes, least=2)
        self.prior_size = read_sizes("prior_size", prior_size)
        if self.codes > MOST_CODES or len(self.prior_size) != 3:
            raise ValueError("codes may be at most 2^20, and prior_size is (width, depth, heads).")
        require_heads(self.prior_size[0], self.prior_size[2])
        self.commitment = require_number("commitment", commitment)
        self.temperature = require_number("temperature", temperature, above=0)

        axes = convolved_axes(read_sizes("shape", shape), network, positions)
        self.declare(shape, likelihood, missing, condition, axes)
        refuse("VQVAE", "condition on its prior", self.condition.width("prior"), NO_CONDITION)
        self.tiling = tiling = Tiling(self.shape, network, patch, positions, local)
        self.token_shape, self.positions = tiling.tokens, tiling.positions
        self.likelihood = get_likelihood(likelihood, tiling.unit)

        rng = seeded(seed)
        self.quantizer = make_quantizer(quantizer, rng, self.codes, code_size, decay, revive)
        size, widths = self.quantizer.size, tiling.widths(hidden)
        outputs = math.prod(self.likelihood.output_shape)
        if encoder is None:
            encoder = tiling.encoder(rng, self.encoder_shape, widths, size)
        if decoder is None:
            decoder = tiling.decoder(rng, widths, size + self.condition.width("decoder"), outputs)
        self.encoder, self.decoder = encoder, decoder
        features = 4 * self.positions * widths[-1] if axes else 0
        self.footprint = max(outputs, features, self.positions * self.codes // DISTANCES_A_VALUE)
        self._stage(prior == "transformer", enumerate, backend, binarize, seed)
        self.first_codebook = self.stored_codebook()

    def _stage(
        self, second: bool, enumerate: bool | None, backend: str, binarize: str | None, seed: int
    ) -> None:
        """Declare the programs of the first stage, or of the second."""
        self.prior, self.frozen = None, ()
        if second:
            self.prior = Transformer(seeded(seed), self.codes, self.positions, *self.prior_size)
            self.frozen = ("encoder", "codebook")
            widest = max(self.codes, self.prior_size[0])
            self.footprint = max(self.footprint, self.positions * widest)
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

    def start(self, batch: Columns) -> None:
        """K-means on the encoder's vectors, unless the codes are a grid or have been set."""
        if not self.tiling.local:
            super().start(batch)
        unset = map(np.array_equal, self.stored_codebook().values(), self.first_codebook.values())
        if all(unset) and not (self.prior or isinstance(self.quantizer, FiniteScalar)):
            points = self.apply(self.encoded, *batch, seed=0).reshape(-1, self.quantizer.size)
            self.set_codebook(kmeans(points, self.codes, np.random.default_rng(self.runtime.seed)))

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
        """E[y | codes], or without `mean` a draw. The codes may be flat.

        `label=`, `covariates=` and `size=` hold one entry, or one a row.
        """
        tokens = read_codes(tokens, self.codes, self.token_shape)
        conditions = self.conditions(given, len(tokens))
        drawn = self.apply(_Decoding(self, mean), tokens, *conditions, seed=seed)
        return laid_out(drawn, self.given_shape)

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
        """Draw codes from the prior, as `Autoregressive.generate` does, and decode them.

        Conditions go by name, as for `detokenize`.
        """
        sampling.require_room(require_count("n", n), math.prod(self.shape))
        seed = self._seed(seed)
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
                self.runtime.store.assign({names[name]: x for name, x in fitted.items()})
                self.runtime.rank = prior.runtime.rank
                self.to(options.get("device"))

    def _restore(self, arrays: checkpoint.Arrays, saved: dict[str, Any]) -> None:
        """A checkpoint of the second stage brings its prior."""
        if any(name.startswith("prior.") for name in arrays):
            self._freeze()
        super()._restore(arrays, saved)

    def _freeze(self) -> None:
        """Go on to the second stage, with all that the first has learned."""
        if not self.prior:
            before, (args, kwargs) = self.runtime, self._arguments
            self._arguments = args, kwargs | {"prior": "transformer", "enumerate": None}
            self._stage(True, None, self.backend, before.intake.binarize, before.seed)
            learned = self.ppl.to_numpy(before.store.weights | before.store.buffers)
            self.runtime.store.assign(learned)
            self.runtime.steps_trained, self.runtime.calls = before.steps_trained, before.calls
            self.runtime.column_names = before.column_names


@dataclass(frozen=True)
class _Decoding:
    vae: VQVAE
    mean: bool

    def __call__(self, codes: Array, *given: Array) -> Array:
        vae = self.vae
        decoder = vae.decoded(vae.bound_quantizer().lookup(codes), given)
        return vae.tiling.joined(vae.ppl.xp, vae.draw_or_mean(decoder, self.mean))
