"""Families for P_enc(z | y) that are richer than a diagonal Normal."""

import math
from typing import Any

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.errors import ProgramError, require_choice, require_count
from ppl_vae.nets.arithmetic import positive
from ppl_vae.nets.flows import CouplingFlow
from ppl_vae.nets.layers import Layer


class Head(Layer):
    """Reads an encoder's output as loc, scale and `extra` further numbers."""

    def __init__(self, size: int, extra: int) -> None:
        self.size, self.extra = size, extra

    def parts(self, output: Any) -> tuple[Array, Array, Array]:
        size = self.size
        if isinstance(output, tuple | list):
            if [part.shape[-1] for part in output] == [size, size, self.extra]:
                return tuple(output)
        elif getattr(output, "ndim", 0) and output.shape[-1] == 2 * size + self.extra:
            loc, scale = output[..., :size], output[..., size : 2 * size]
            extra = output[..., 2 * size :]
            return loc, positive(self.ppl, scale), extra
        raise ProgramError(
            f"This guide needs {self.extra} further numbers from the encoder. Return (loc, scale, "
            f"extra), with {size}, {size} and {self.extra} values for each example."
        )


class LowRankHead(Head):
    """N(loc, S (I + U U') S), for S = diag(scale) and U of shape (size, rank)."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__(size, size * rank)
        self.rank = rank

    def __call__(self, output: Any) -> Any:
        loc, scale, extra = self.parts(output)
        # With the scale factored out, the rank x rank matrix that is inverted is I + U'U, and safe.
        factor = scale[..., None] * extra.reshape(*loc.shape, self.rank) / math.sqrt(self.rank)
        return self.ppl.dist.LowRankMultivariateNormal(loc, factor, scale**2)


class FlowHead(Head):
    """z = loc + scale * flow(eps, context), with the context from the encoder."""

    def __init__(self, rng: np.random.Generator, size: int, layers: int) -> None:
        super().__init__(size, max(16, size))
        self.flow = CouplingFlow(rng, size, self.extra, layers, max(32, 2 * size))

    def __call__(self, output: Any) -> Any:
        return self.ppl.calculus.flow(*self.parts(output), self.flow)


def make_head(
    name: str, rng: np.random.Generator, size: int, rank: int, layers: int
) -> Head | None:
    """The head that a family's `guide=` names; None for a diagonal Normal."""
    require_choice("guide", name, ["diagonal", "low_rank", "flow"])
    if name == "low_rank":
        return LowRankHead(size, min(require_count("rank", rank), size))
    if name == "flow" and size < 2:
        raise ValueError("A coupling flow moves some units by others. It needs latent >= 2.")
    return FlowHead(rng, size, require_count("flow_layers", layers)) if name == "flow" else None
