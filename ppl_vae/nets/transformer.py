"""A causal transformer, with rotary positions (Su et al. 2021) and gated units (Shazeer 2020)."""

import math
from collections.abc import Callable

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array
from ppl_vae.errors import require_count
from ppl_vae.nets.attention import Attention, Cache
from ppl_vae.nets.layers import Embedding, Layer, Linear, Norm

LONGEST_WAVE = 10_000.0


def require_heads(width: int, heads: int) -> None:
    if require_count("width", width) % (2 * require_count("heads", heads)):
        raise ValueError(f"width must be a multiple of 2 * heads = {2 * heads}, not {width}.")


class FeedForward(Layer):
    def __init__(self, rng: np.random.Generator, width: int, gain: float) -> None:
        self.norm = Norm(width)
        self.gate, self.up = Linear(rng, width, 3 * width), Linear(rng, width, 3 * width)
        self.down = Linear(rng, 3 * width, width, gain)

    def __call__(self, x: Array) -> Array:
        x = self.norm(x)
        return self.down(self.silu(self.gate(x)) * self.up(x))


class Transformer(Layer):
    """Maps (rows, positions) of tokens to the logits of each next one. `vocab` is the start."""

    def __init__(
        self, rng: np.random.Generator, vocab: int, length: int, width: int, depth: int, heads: int
    ) -> None:
        require_heads(width, heads)
        gain = 1 / math.sqrt(8 * require_count("depth", depth))
        self.heads, self.head_width = heads, width // heads
        self.tokens = Embedding(rng, vocab + 1, width, scale=0.3)
        self.positions = Embedding(rng, length, width, scale=0.02)
        self.attend = [Attention(rng, width, heads, gain) for _ in range(depth)]
        self.think = [FeedForward(rng, width, gain) for _ in range(depth)]
        self.norm, self.head = Norm(width), Linear(rng, width, vocab, gain=0.2)

    def __call__(self, tokens: Array, dropout: float = 0.0) -> Array:
        def thinned(x: Array) -> Array:
            return x * (self.ppl.uniform(x) >= dropout) / (1 - dropout) if dropout else x

        x, turn = self.embed(tokens, self.ppl.xp.arange(tokens.shape[1], device=device(tokens)))
        x = thinned(x)
        for attend, think in zip(self.attend, self.think, strict=True):
            x = x + thinned(attend(x, turn))
            x = x + thinned(think(x))
        return self.head(self.norm(x))

    def empty_cache(self, rows: int, length: int) -> list[Cache]:
        like, shape = self.norm.gain, (rows, self.heads, length, self.head_width)

        def zeros() -> Array:
            return self.ppl.xp.zeros(shape, dtype=like.dtype, device=device(like))

        return [(zeros(), zeros()) for _ in self.attend]

    def step(self, token: Array, position: Array, cache: list[Cache]) -> tuple[Array, list[Cache]]:
        """The logits after one more token a row."""
        seen = self.ppl.xp.arange(cache[0][0].shape[-2], device=device(token)) <= position
        updated = []
        x, turn = self.embed(token[:, None], position[None])
        for attend, think, held in zip(self.attend, self.think, cache, strict=True):
            attended, held = attend.step(x, turn, held, position, seen)
            x = x + attended
            x = x + think(x)
            updated.append(held)
        return self.head(self.norm(x))[:, 0], updated

    def embed(self, tokens: Array, positions: Array) -> tuple[Array, Callable[[Array], Array]]:
        xp, half = self.ppl.xp, self.head_width // 2
        x = self.tokens(tokens) + self.positions(positions)
        units = xp.arange(2 * half, dtype=x.dtype, device=device(x))
        angles = positions[:, None] * LONGEST_WAVE ** (-(units % half) / half)
        cos, sin = xp.cos(angles), xp.where(units < half, -xp.sin(angles), xp.sin(angles))
        return x, lambda q: q * cos + xp.roll(q, half, axis=-1) * sin
