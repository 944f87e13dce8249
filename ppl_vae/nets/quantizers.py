"""Codebooks, which map each vector h of an encoder to one of K codes."""

import math
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array, Arrays, Backend
from ppl_vae.errors import require_choice, require_count, require_number
from ppl_vae.nets.arithmetic import constant, straight_through
from ppl_vae.nets.layers import MOST_WEIGHTS, Layer

UNSEEN = 2.0**-20
"""The least running count, which keeps a code's vector as sums / counts."""
DEAD, REVIVED = 0.02, 0.1
"""A code is dead below this part of an even share, and starts again with that one."""
CODES_A_BLOCK = 64
MOST_STEPS = 8
"""Of one scalar under finite scalar quantization."""


def note_usage(ppl: Backend, counts: Array) -> None:
    """The share of codes that are alive, and the exponential of the codes' entropy."""
    xp, shares = ppl.xp, counts / ppl.xp.sum(counts)
    ppl.record("usage", xp.mean(xp.astype(shares * len(shares) >= DEAD, shares.dtype)))
    ppl.record("perplexity", xp.exp(-xp.sum(shares * xp.log(shares + 1e-30))))


def _random_vectors(rng: np.random.Generator, codes: int, size: int) -> np.ndarray:
    if codes * size > MOST_WEIGHTS:
        raise ValueError(f"A codebook of {codes} x {size} has over 2^30 values. Use fewer codes.")
    return 0.5 * rng.standard_normal((codes, size), dtype=np.float32)


class Quantizer(Layer, ABC):
    size: int
    vectors: Array

    def closeness(self, h: Array) -> Array:
        """-|h - vector|^2 for each code, up to a term that all codes share."""
        xp = self.ppl.xp
        middle = self.ppl.stop_gradient(xp.mean(self.vectors, axis=0))  # so that little cancels
        vectors = self.vectors - middle
        return self.ppl.nn.exact_linear(
            h - middle, 2 * vectors.T, -xp.sum(vectors * vectors, axis=1)
        )

    def nearest(self, h: Array) -> Array:
        """argmax is several times slower than max, so first find the best block of codes."""
        xp, closeness = self.ppl.xp, self.closeness(h)
        codes = closeness.shape[-1]
        width = max(n for n in range(1, CODES_A_BLOCK + 1) if codes % n == 0)
        if codes < 4 * CODES_A_BLOCK or width < CODES_A_BLOCK // 4:
            return xp.argmax(closeness, axis=-1)
        blocks = closeness.reshape(-1, codes // width, width)
        best = xp.argmax(xp.max(blocks, axis=-1), axis=-1)
        rows = xp.arange(len(blocks), device=device(h)) * (codes // width)
        within = xp.argmax(self.ppl.nn.embed(blocks.reshape(-1, width), rows + best), axis=-1)
        return (best * width + within).reshape(h.shape[:-1])

    def lookup(self, codes: Array) -> Array:
        return self.ppl.nn.embed(self.vectors, codes)

    @abstractmethod
    def holding(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """The stored arrays that make these the codes, by the ends of their names."""


class Soft(Quantizer):
    """Its vectors are weights, which gradients train."""

    def __init__(self, rng: np.random.Generator, codes: int, size: int) -> None:
        self.size, self.vectors = size, _random_vectors(rng, codes, size)

    def holding(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        return {".vectors": vectors}


class Hard(Quantizer):
    """It keeps running means over the batches, each new batch with weight 1 - `decay`."""

    state: Arrays

    def __init__(self, codes: int, size: int, decay: float) -> None:
        self.codes, self.size, self.decay = codes, size, decay
        self.initial = {"hits": np.zeros(codes, np.float32)}

    def bind_weights(self, ppl: Backend, name: str) -> Self:
        bound = super().bind_weights(ppl, name)
        bound.state = ppl.state(name, self.initial)
        bound.vectors = bound.read_vectors()
        return bound

    @abstractmethod
    def read_vectors(self) -> Array: ...

    @abstractmethod
    def learn(self, h: Array, codes: Array) -> tuple[Array, Array]:
        """Update the state. Return the codes' vectors with h's gradient, and h's distance^2."""

    def running(self, name: str, codes: Array, values: Array) -> Array:
        """Of each code's sum of values, in units in which an even share of the rows counts 1."""
        sums = self.ppl.nn.sum_by(codes, values, self.codes) * (self.codes / len(codes))
        return self.decay * self.state[name] + (1 - self.decay) * sums

    def count_hits(self, codes: Array, ones: Array) -> None:
        """Revival does not touch these, so a code counts as used only when it is."""
        self.state["hits"] = self.running("hits", codes, ones)
        note_usage(self.ppl, self.state["hits"])


class Nearest(Hard):
    """Online K-means (van den Oord, Vinyals and Kavukcuoglu 2017): a code is sums / counts."""

    def __init__(
        self, rng: np.random.Generator, codes: int, size: int, decay: float, revive: bool
    ) -> None:
        vectors, self.revive = _random_vectors(rng, codes, size), revive
        super().__init__(codes, size, decay)
        self.initial |= {"sums": UNSEEN * vectors, "counts": np.full(codes, UNSEEN, np.float32)}

    def holding(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        return {"/sums": vectors, "/counts": np.ones(len(vectors), np.float32)}

    def read_vectors(self) -> Array:
        return self.state["sums"] / self.state["counts"][:, None]

    def learn(self, h: Array, codes: Array) -> tuple[Array, Array]:
        ppl, xp, chosen = self.ppl, self.ppl.xp, self.lookup(codes)
        distances = xp.sum((h - chosen) ** 2, axis=-1)
        points, codes = ppl.stop_gradient(h).reshape(-1, self.size), codes.reshape(-1)
        ones = xp.ones_like(points[:, 0])
        self.count_hits(codes, ones)
        counts, sums = self.running("counts", codes, ones), self.running("sums", codes, points)
        lost, least, refill = counts < UNSEEN, UNSEEN, self.vectors
        if self.revive:  # at a point that is drawn by its distance, as in k-means++
            edges = xp.cumulative_sum(ppl.stop_gradient(distances).reshape(-1))
            picks = xp.searchsorted(edges, ppl.uniform(counts) * edges[-1])
            # Where codes outnumber the points that the means remember, a low count is plain luck.
            remembered = min(1, len(codes) / self.codes / (1 - self.decay))
            lost, least = counts < DEAD ** (1 / remembered) + UNSEEN, REVIVED
            refill = ppl.nn.embed(points, xp.where(picks < len(points), picks, 0))
        self.state["sums"] = xp.where(lost[:, None], least * refill, sums)
        self.state["counts"] = xp.where(lost, least, counts)
        return straight_through(ppl, chosen, h), distances


class FiniteScalar(Hard):
    """Each entry of tanh(h) is rounded to a few even steps (Mentzer et al. 2023)."""

    def __init__(self, codes: int, decay: float) -> None:
        self.steps = _factors(codes)
        super().__init__(codes, len(self.steps), decay)

    def holding(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        raise ValueError("The codes of quantizer='fsq' are a fixed grid. Only others can be set.")

    def read_vectors(self) -> Array:
        like = self.state["hits"]
        steps, strides = self.radix(like)
        digits = self.ppl.xp.arange(self.codes, device=device(like))[:, None] // strides % steps
        return 2 * (digits + 0.5) / steps - 1

    def radix(self, like: Array) -> tuple[Array, Array]:
        strides = [math.prod(self.steps[:i]) for i in range(self.size)]
        return constant(self.ppl, self.steps, like), constant(self.ppl, strides, like)

    def nearest(self, h: Array) -> Array:
        xp, (steps, strides) = self.ppl.xp, self.radix(h)
        digits = xp.minimum(xp.floor((xp.tanh(h) + 1) / 2 * steps), steps - 1)
        return xp.astype(xp.sum(digits * strides, axis=-1), xp.arange(0).dtype)

    def learn(self, h: Array, codes: Array) -> tuple[Array, Array]:
        xp, unmoved = self.ppl.xp, self.ppl.xp.zeros_like(h[..., 0])
        self.count_hits(codes.reshape(-1), 1 + unmoved.reshape(-1))
        return straight_through(self.ppl, self.lookup(codes), xp.tanh(h)), unmoved


def make_quantizer(
    name: str, rng: np.random.Generator, codes: int, size: int, decay: float, revive: bool
) -> Quantizer:
    """The codebook that a family's `quantizer=` names."""
    require_choice("quantizer", name, ["nearest", "fsq", "soft"])
    size, decay = require_count("code_size", size), require_number("decay", decay, below=1)
    if name == "nearest":
        return Nearest(rng, codes, size, decay, revive)
    return Soft(rng, codes, size) if name == "soft" else FiniteScalar(codes, decay)


def _factors(codes: int) -> tuple[int, ...]:
    """The fewest and most even numbers of steps whose product is `codes`."""

    def splits(rest: int, most: int) -> list[tuple[int, ...]]:
        fits = [step for step in range(2, most + 1) if rest % step == 0]
        return [()] if rest == 1 else [(n, *tail) for n in fits for tail in splits(rest // n, n)]

    if not (options := splits(codes, MOST_STEPS)):
        raise ValueError(
            f"For quantizer='fsq', codes must be a product of numbers up to {MOST_STEPS}, such as "
            f"512 or 1000, not {codes}."
        )
    return min(options, key=lambda steps: (len(steps), -min(steps)))
