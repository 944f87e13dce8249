"""Real values with outliers."""

import math
from dataclasses import dataclass, field
from typing import Any

from array_api_compat import array_namespace

from ppl_vae.backends import Array, Backend
from ppl_vae.backends.density import Density
from ppl_vae.likelihoods.normal import Normal

LARGEST_DF = 1e8


class StudentValues(Density):
    """Its constant is computed in double precision: in float32 it cancels at a large df."""

    def __init__(self, ppl: Backend, df: float, loc: Array, scale: Array) -> None:
        self.ppl, self.df, self.loc, self.scale = ppl, df, loc, scale
        self.batch_shape = tuple(loc.shape)

    def support(self, constraints: Any) -> Any:
        return constraints.real

    def log_prob(self, value: Array) -> Array:
        xp, df = self.ppl.xp, self.df
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        distance = (value - self.loc) / (self.scale * math.sqrt(df))
        return constant - xp.log(self.scale) - (df + 1) / 2 * xp.log1p(distance**2)

    def draw(self, shape: tuple[int, ...]) -> Array:
        ppl, loc = self.ppl, self.ppl.xp.broadcast_to(self.loc, shape)
        half = ppl.xp.full_like(loc, self.df / 2)
        precision = ppl.calculus.draw(ppl.dist.Gamma(half, half))
        return loc + self.scale * ppl.normal(loc) / ppl.xp.sqrt(precision)

    def mean(self) -> Array:
        return self.loc


@dataclass
class StudentT(Normal, name="student_t"):
    """As `Normal`, with Student's tails: p(y) is proportional to (1 + t^2 / df)^(-(df + 1) / 2).

    Here t = (y / unit - output) / scale.

    Args:
        df: the degrees of freedom, from 1 to 10^8.
    """

    df: float = field(default=4.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.df <= LARGEST_DF:
            raise ValueError(f"df must lie between 1 and {LARGEST_DF:g}, not {self.df!r}.")

    def features(self, y: Array) -> Array:
        """Outliers are drawn in, so that they do not swamp the encoder."""
        return array_namespace(y).asinh(super().features(y))

    def elementwise(self, output: Array) -> Any:
        return self.ppl.distribution(StudentValues(self.ppl, self.df, *self.loc_and_scale(output)))
