"""The VQ-VAE as users call it: tokens, the codebook, and the lecture's two stages."""

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ppl_vae import checkpoint
from ppl_vae.backends import Array
from ppl_vae.core import sampling
from ppl_vae.core.discrete import read_codes
from ppl_vae.core.runtime import derive_seed
from ppl_vae.data import Columns
from ppl_vae.data.images import laid_out
from ppl_vae.errors import require_count
from ppl_vae.models.autoregressive import Autoregressive, Completion
from ppl_vae.models.vq_programs import VQPrograms
from ppl_vae.nets.kmeans import kmeans
from ppl_vae.nets.quantizers import FiniteScalar
from ppl_vae.nets.tokens import BLANK, draw_token
from ppl_vae.training import History, fit


class VQVAE(VQPrograms):
    """Data as tokens. `pv.fit` trains encoder and decoder, and `fit_prior` then a transformer.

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

    def load_weights(self, path: str | os.PathLike[str]) -> Self:
        """As `VAE.load_weights`. A checkpoint of the second stage brings its prior."""
        if any(name.startswith("prior.") for name in checkpoint.read(Path(path), ())[0]):
            self._freeze()
        return super().load_weights(path)

    def _freeze(self) -> None:
        """Go on to the second stage, with all that the first has learned."""
        if not self.prior:
            before, (args, kwargs) = self.runtime, self._arguments
            self._arguments = args, kwargs | {"prior": "transformer", "enumerate": None}
            self.stage(True, None, self.backend, before.intake.binarize, before.seed)
            self.runtime.store.assign(
                self.ppl.to_numpy(before.store.weights | before.store.buffers)
            )
            self.runtime.steps_trained, self.runtime.calls = before.steps_trained, before.calls
            self.runtime.column_names = before.column_names


@dataclass(frozen=True)
class _Decoding:
    vae: VQVAE
    mean: bool

    def __call__(self, codes: Array, *given: Array) -> Array:
        vae = self.vae
        decoder = vae.decoded(vae.bound_quantizer().lookup(codes), given)
        return vae.tiling.joined(vae.ppl.xp, vae.drawn(decoder, self.mean))
