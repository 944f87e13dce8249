"""A language model as the hierarchy whose encoder deletes the last token."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array
from ppl_vae.core.runtime import derive_seed
from ppl_vae.core.sampling import MOST_DRAWN_VALUES
from ppl_vae.errors import ProgramError, require_count, require_number
from ppl_vae.models.chain import MOST_UNROLLED_LEVELS, Chain, no_latents
from ppl_vae.models.discrete import read_sequences
from ppl_vae.models.family import refuse
from ppl_vae.nets.arguments import seeded
from ppl_vae.nets.tokens import BLANK, OneMoreToken, Predictor
from ppl_vae.nets.transformer import Transformer
from ppl_vae.vae import Bound

NO_HOLES = (
    "each token is predicted from all before it. Pad the end with -1, or give an unknown token a "
    "number of its own"
)
NO_CONDITION = "its condition is its first tokens. Put the label there, and generate from prompt="


class Autoregressive(Chain):
    """z_l is y without its last l positions, so P_gen(y, z) = prod_t P(y_t | y_<t) = P_gen(y).

    The encoder is the true posterior, and the ELBO is the log-likelihood. A shorter sequence is
    scored by the probability that one starts with it.

    Args:
        vocab: tokens are the whole numbers below it.
        length: the most tokens in a sequence.
        pad: what fills the end of a shorter sequence, besides -1.
        width: of the transformer; a multiple of 2 * heads.
        depth: its number of layers.
        heads: of its attention.
        dropout: the share of its units that training drops.
        decoder: your own causal module, from (rows, positions) of tokens to each next one's logits.
        start: the token that your decoder reads first.

    `backend` and `seed` are GaussianVAE's; `missing` and `condition` are refused.
    """

    exact_encoder = True

    def __init__(
        self,
        vocab: int,
        length: int,
        *,
        pad: int = BLANK,
        width: int = 128,
        depth: int = 4,
        heads: int = 4,
        dropout: float = 0.0,
        decoder: Any = None,
        start: int | None = None,
        missing: bool = False,
        condition: Any = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        refuse("Autoregressive", "missing=", missing, NO_HOLES)
        refuse("Autoregressive", "condition=", condition, NO_CONDITION)
        self.vocab, self.length = require_count("vocab", vocab), require_count("length", length)
        self.pad = require_count("pad", pad, least=-(2**31))
        self.dropout = require_number("dropout", dropout, below=1)
        if (start is None) != (decoder is None) or (dropout and decoder is not None):
            raise ValueError(
                "Your own decoder= needs start=, the token that it reads first, and does its own "
                "dropout. Otherwise leave start= out."
            )
        self.first = self.vocab if start is None else require_count("start", start, least=0)
        rng = seeded(seed)
        if decoder is None:
            decoder = Transformer(rng, self.vocab, self.length, width, depth, heads)
        self.decoder, self.footprint = decoder, self.length * max(self.vocab, 3 * width)
        if length > MOST_UNROLLED_LEVELS:
            self.refusal = (
                f"This would run the decoder once for each of {length} levels, and the limit is "
                f"{MOST_UNROLLED_LEVELS}. pv.ELBO(), pv.evaluate and pv.diagnose are exact, and "
                "take one pass."
            )
        super().__init__(self.length, backend, example=np.zeros(length, np.int32), seed=seed)
        if not isinstance(decoder, Transformer):
            self.require_causal()

    def predictor(self) -> Predictor:
        return Predictor(self.ppl, self.ppl.module("decoder", self.decoder), self.vocab, self.first)

    def prior(self, like: Array, *given: Array) -> Any:
        """P_pri(zN) = 1 at the empty sequence"""
        empty = self.ppl.xp.full(like.shape, float(BLANK), device=device(like))
        return self.ppl.dist.Delta(empty, event_dim=1)

    def encoder_step(self, level: int, below: Array, *given: Array) -> Any:
        """P_enc(z_level | below) = 1 at `below` without its last position"""
        xp = self.ppl.xp
        kept = xp.arange(self.length, device=device(below)) < self.length - level
        return self.ppl.dist.Delta(xp.where(kept, 1.0 * below, BLANK), event_dim=1)

    def decoder_step(self, level: int, above: Array, *given: Array) -> Any:
        """P_dec(z_level | above) = P(the one more token of z_level | above)"""
        return self.ppl.distribution(OneMoreToken(self.predictor(), above, self.length - 1 - level))

    def all_levels(self, y: Array, **options: Any) -> None:
        """prod_t P(y_t | y_<t): a causal decoder gives every level's term in one pass."""
        ppl, predictor = self.ppl, self.predictor()
        tokens = ppl.dist.Categorical(logits=predictor.logits(y, **options))
        with ppl.plate("data", y.shape[0]):
            ppl.sample("y", tokens.mask(y != BLANK).to_event(1), obs=predictor.indices(y))

    def with_dropout(self, y: Array) -> None:
        self.all_levels(y, dropout=self.dropout)

    def training_programs(self) -> Any:
        """All levels in one pass, with any dropout."""
        return self.with_dropout if self.dropout else self.all_levels, no_latents

    def bound(self) -> Bound:
        """The log-likelihood itself, from one pass."""
        return Bound("the log-likelihood", self.all_levels, no_latents)

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """A decoder of the user's may be pretrained, which a high rate would undo."""
        ours = isinstance(self.decoder, Transformer)
        return {"lr": 0.4 / len(self.decoder.norm.gain) if ours else 1e-4, "clip": 1.0}

    def adapt(self, data: Any) -> np.ndarray:
        return read_sequences(data, self.vocab, self.length, self.pad)

    def generate(  # type: ignore[override]
        self,
        n: int | None = None,
        *,
        prompt: Any = None,
        length: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Draw `n` sequences, each token from softmax(logits / temperature).

        One that draws `pad` ends there. The built-in transformer uses a key-value cache.

        Args:
            prompt: the tokens that all of them start with, or those of each; rows repeat up to `n`.
            length: prompt included. Past the model's own, it goes on from the latest half.
            temperature: divides the logits; 0 takes the likeliest token.
            top_k: draws among that many likeliest tokens.
        """
        length = self.length if length is None else require_count("length", length)
        if prompt is not None and len(prompt) and np.ndim(prompt[0]) == 0:
            prompt = [prompt]
        known = np.full((1, length), BLANK)
        if prompt is not None and len(prompt):
            known = read_sequences(prompt, self.vocab, length, self.pad)
        rows = len(known) if n is None else require_count("n", n)
        if rows * length > MOST_DRAWN_VALUES:
            raise ValueError(f"{rows} sequences hold more than 2^32 tokens. Draw them in parts.")
        span = min(self.length, 2 ** (length - 1).bit_length())  # few sizes, so few compilations
        tokens = np.full((rows, max(length, span)), BLANK, np.int64)
        tokens[:, :length] = known[np.arange(rows) % len(known)]
        complete = Completion.checked(self, temperature, top_k)
        last = tokens.shape[1] - span
        for start in [*range(0, last, max(1, span // 2)), last]:
            window = tokens[:, start : start + span]
            if (window == BLANK).any():
                own = None if seed is None else derive_seed(require_count("seed", seed, 0), start)
                window[:] = self.apply(complete, window, seed=own)
        ended = np.logical_or.accumulate(tokens == self.pad, axis=1)
        return np.where(ended, self.pad, tokens)[:, :length]

    def impute(self, y: Any, **options: Any) -> Any:
        """Refused: a sequence takes no missing values."""
        refuse("Autoregressive", "missing values", True, NO_HOLES)

    def encode(self, y: Any, *, mean: bool = False, seed: int | None = None) -> Any:
        """Each level's prefix, with -1 for a deleted token."""
        y, positions = self.runtime.intake.read(y)[0][:], np.arange(self.length)
        if y.size * self.length > MOST_DRAWN_VALUES:
            raise ValueError(f"The prefixes of {len(y)} rows hold over 2^32 tokens. Take fewer.")
        levels = range(self.length, 0, -1)
        return {f"z{n}": np.where(positions < self.length - n, y, BLANK) for n in levels}

    def decode(self, z: Any, *, mean: bool = False, seed: int | None = None) -> Any:  # type: ignore[override]
        """Complete the longest of the prefixes; with `mean`, by the likeliest tokens."""
        return self.generate(prompt=self.lowest(z)[1], temperature=0 if mean else 1, seed=seed)

    def reconstruct(self, y: Any, *, mean: bool = False, seed: int | None = None) -> Any:
        """Delete the last token of each sequence, and draw it again."""
        y = self.runtime.intake.read(y)[0][:]
        blank = np.c_[y == BLANK, np.ones(len(y), bool)]
        drawn = self.decode({"z1": np.where(blank[:, 1:], BLANK, y)}, mean=mean, seed=seed)
        return np.where(y == BLANK, self.pad, drawn)

    def require_causal(self) -> None:
        """A decoder that sees ahead would give a plausible number that is no likelihood."""
        tokens = np.random.default_rng(0).integers(self.vocab, size=(1, min(self.length, 8)))
        later = np.arange(tokens.size) >= tokens.size // 2
        first, second = self.apply(self._logits, np.r_[tokens, (tokens + later) % self.vocab])
        if np.isnan(first).any():
            raise ProgramError(f"The decoder gives NaN. Check that it can read start={self.first}.")
        early = slice(tokens.size // 2 + 1)
        if not np.allclose(first[early], second[early], rtol=1e-3, atol=1e-4):
            raise ProgramError(
                "The decoder is not causal: its logits at a position change with later tokens, or "
                "from run to run. Mask its attention, and give its dropout an evaluation mode."
            )

    def _logits(self, tokens: Array) -> Array:
        return self.predictor().logits(tokens)


@dataclass(frozen=True)
class Completion:
    """A program that fills the blanks of its prompts, by a VAE's `predictor()`."""

    vae: Any
    temperature: float
    top_k: int

    @classmethod
    def checked(cls, vae: Any, temperature: float, top_k: int | None) -> "Completion":
        top_k = 0 if top_k is None else require_count("top_k", top_k)
        return cls(vae, require_number("temperature", temperature), top_k)

    def __call__(self, prompt: Array) -> Array:
        return self.vae.predictor().complete(prompt, self.temperature, self.top_k)
