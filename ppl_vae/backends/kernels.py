"""The network arithmetic that each back end supplies."""

from typing import Any, Protocol

Array = Any


class Kernels(Protocol):
    """Images are channels-last, and any leading axes are a batch."""

    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        """x @ weight + bias"""

    def exact_linear(self, x: Array, weight: Array, bias: Array) -> Array:
        """The same, and never in bfloat16."""

    def conv(self, x: Array, weight: Array, bias: Array, stride: int) -> Array:
        """A convolution padded by half its size; `weight` is (out, height, width, in)."""

    def depthwise(self, x: Array, weight: Array, bias: Array) -> Array:
        """The same for each channel alone; `weight` is (channels, height, width)."""

    def layer_norm(self, x: Array, gain: Array, bias: Array) -> Array:
        """(x - mean) / sqrt(variance + 1e-5) * gain + bias, over the last axis."""

    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array:
        """softmax(q k' / sqrt(width)) v, for arrays of shape (rows, heads, positions, width)."""

    def embed(self, table: Array, index: Array) -> Array:
        """table[index], for indices in range."""

    def pick(self, table: Array, index: Array) -> Array:
        """table[..., index] for each leading position, for indices in range."""

    def sum_by(self, index: Array, rows: Array, count: int) -> Array:
        """For each k below `count`, the sum of the rows whose index is k."""

    def written(self, cache: Array, position: Array, new: Array) -> Array:
        """The cache with `new` at one position of its last axis but one; it may be overwritten."""

    def log_softmax(self, x: Array) -> Array:
        """Over the last axis."""

    def activation(self, name: str, x: Array) -> Array: ...

    # Over all weights or gradients at once, in few launches.
    def total_norm(self, arrays: list[Array]) -> Array: ...

    def scaled(self, arrays: list[Array], factor: Array) -> list[Array]: ...

    def moved(self, starts: list[Array], ends: list[Array], share: Array) -> list[Array]:
        """start + share (end - start)"""
