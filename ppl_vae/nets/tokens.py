"""Distributions over sequences of tokens, from a network that predicts the next one."""

import math
from dataclasses import dataclass
from typing import Any

from array_api_compat import device

from ppl_vae.backends import Array, Backend
from ppl_vae.backends.density import Density
from ppl_vae.errors import ProgramError
from ppl_vae.nets.arithmetic import gumbel
from ppl_vae.nets.transformer import Transformer

BLANK = -1
"""A position that holds no token: padding, or one that the encoder has deleted."""


def draw_token(ppl: Backend, logits: Array, temperature: float = 1, top_k: int = 0) -> Array:
    """A draw from softmax(logits / temperature) over the `top_k` likeliest, by Gumbel's maximum."""
    xp = ppl.xp
    if 0 < top_k < logits.shape[-1]:
        least = xp.sort(logits, axis=-1)[..., -top_k, None]
        logits = xp.where(logits < least, -math.inf, logits)
    if temperature:
        logits = logits + temperature * gumbel(ppl, logits)
    return xp.argmax(logits, axis=-1)


@dataclass(frozen=True)
class Predictor:
    """A registered network, from tokens that follow `start` to the logits of each next one."""

    ppl: Backend
    net: Any
    vocab: int
    start: int

    def logits(self, tokens: Array, **options: Any) -> Array:
        """(rows, positions, vocab): each position's logits given those before it, in one pass."""
        xp, known = self.ppl.xp, self.indices(tokens)
        shifted = xp.concat([xp.full_like(known[:, :1], self.start), known[:, :-1]], axis=1)
        logits = self.net(shifted, **options)
        logits = getattr(logits, "logits", logits)
        if tuple(logits.shape) != (*tokens.shape, self.vocab):
            raise ProgramError(
                f"The decoder maps tokens of shape {tuple(tokens.shape)} to {tuple(logits.shape)}. "
                f"Return logits of shape (rows, positions, {self.vocab})."
            )
        return logits

    def indices(self, tokens: Array) -> Array:
        """The tokens in the back end's index type, with 0 for a blank."""
        xp = self.ppl.xp
        return xp.astype(xp.where(tokens < 0, 0, tokens), xp.arange(0).dtype)

    def score(self, logits: Array, tokens: Array) -> Array:
        """ln softmax(logits)[token]; 0 for a blank, and -inf outside the vocabulary."""
        xp, nn = self.ppl.xp, self.ppl.nn
        known = (tokens >= 0) & (tokens < self.vocab)
        picked = nn.pick(nn.log_softmax(logits), xp.where(known, tokens, 0))
        return xp.where(known, picked, xp.where(tokens == BLANK, 0.0, -math.inf))

    def complete(self, prompt: Array, temperature: float = 1, top_k: int = 0) -> Array:
        """Draw the blanks of each row, from left to right."""
        ppl, xp, (rows, length) = self.ppl, self.ppl.xp, prompt.shape
        positions = xp.arange(length, device=device(prompt))
        cached = isinstance(self.net, Transformer)

        def extend(position: Array, state: Any) -> Any:
            tokens, last, cache = state
            here = positions == position
            if cached:
                logits, cache = self.net.step(last, position, cache)
            else:
                logits = xp.sum(xp.where(here[:, None], self.logits(tokens), 0.0), axis=1)
            drawn = draw_token(ppl, logits, temperature, top_k)
            tokens = xp.where(here & (tokens == BLANK), drawn[:, None], tokens)
            return tokens, xp.sum(xp.where(here, tokens, 0), axis=1), cache

        tokens = xp.astype(prompt, positions.dtype)
        cache = self.net.empty_cache(rows, length) if cached else []
        return ppl.loop(length, extend, (tokens, xp.full_like(tokens[:, 0], self.start), cache))[0]


class Tokens(Density):
    """prod_t P(token t | those before it), for whole sequences."""

    def __init__(self, predictor: Predictor, length: int, like: Array) -> None:
        self.predictor, self.device = predictor, device(like)
        self.batch_shape, self.event_shape = (like.shape[0],), (length,)

    def support(self, constraints: Any) -> Any:
        return constraints.integer_interval(0, self.predictor.vocab - 1)

    def log_prob(self, value: Array) -> Array:
        predictor, rows = self.predictor, value.reshape(-1, *self.event_shape)
        scores = predictor.score(predictor.logits(rows), rows)
        return predictor.ppl.xp.sum(scores, axis=-1).reshape(value.shape[:-1])

    def draw(self, shape: tuple[int, ...]) -> Array:
        xp = self.predictor.ppl.xp
        blank = xp.full((math.prod(shape), *self.event_shape), BLANK, device=self.device)
        return self.predictor.complete(blank).reshape(*shape, -1)


class OneMoreToken(Density):
    """The prefix with a token at `position`. A blank there has probability 1: it is summed out."""

    def __init__(self, predictor: Predictor, prefix: Array, position: int) -> None:
        self.predictor, self.prefix, self.position = predictor, prefix, position
        self.batch_shape, self.event_shape = tuple(prefix.shape[:-1]), (prefix.shape[-1],)
        self.here = predictor.ppl.xp.arange(prefix.shape[-1], device=device(prefix)) == position
        seen = prefix.reshape(-1, prefix.shape[-1])[:, : position + 1]
        self.logits = predictor.logits(seen)[:, position].reshape(*self.batch_shape, -1)

    def support(self, constraints: Any) -> Any:
        return constraints.integer_interval(BLANK, self.predictor.vocab - 1)

    def log_prob(self, value: Array) -> Array:
        xp = self.predictor.ppl.xp
        extends = xp.all(self.here | (value == self.prefix), axis=-1)
        score = self.predictor.score(self.logits, value[..., self.position])
        return xp.where(extends, score, -math.inf)

    def draw(self, shape: tuple[int, ...]) -> Array:
        ppl = self.predictor.ppl
        token = draw_token(ppl, ppl.xp.broadcast_to(self.logits, (*shape, self.predictor.vocab)))
        return ppl.xp.where(self.here, token[..., None], self.prefix)
