"""The lecture's hierarchy, of which diffusion and autoregressive models are instances."""

import warnings
from abc import ABC, abstractmethod
from typing import Any

from ppl_vae.backends import Array, Batch
from ppl_vae.errors import DataError
from ppl_vae.vae import VAE

MOST_UNROLLED_LEVELS = 32
"""For a chain with shortcuts, the depth up to which ppl_vae also runs it site by site."""


class Chain(VAE, ABC):
    """y <-> z1 <-> ... <-> zN, with y as level 0.

    P_enc = P_enc(z1 | y) ... P_enc(zN | z(N-1)), and P_gen = P_pri(zN) ... P_dec(y | z1).
    Each step returns a distribution, and gets the data's further arguments as `given`.

    Args:
        levels: N.
        backend: "pyro" or "numpyro".
        **options: as for `VAE`, such as `example` and `seed`.
    """

    def __init__(self, levels: int, backend: str = "pyro", **options: Any) -> None:
        self.levels = levels
        super().__init__(self.model, self.guide, backend, **options)

    @abstractmethod
    def prior(self, like: Array, *given: Array) -> Any:
        """P_pri(zN), on the device of the batch `like`."""

    @abstractmethod
    def encoder_step(self, level: int, below: Array, *given: Array) -> Any:
        """P_enc(z_level | z_(level - 1))"""

    @abstractmethod
    def decoder_step(self, level: int, above: Array, *given: Array) -> Any:
        """P_dec(z_level | z_(level + 1))"""

    def model(self, y: Array, *given: Array) -> Array:
        """P_pri(zN) P_dec(z(N-1) | zN) ... P_dec(y | z1), with one site a level"""
        with self.ppl.plate("data", y.shape[0]):
            step = self.prior(y, *given)
            for level in range(self.levels, 0, -1):
                step = self.decoder_step(level - 1, self.ppl.sample(f"z{level}", step), *given)
            return self.observe(step, y, given)

    def observe(self, output: Any, y: Array, given: Batch, batch_dims: int = 1) -> Array:
        """The last statement of the model. A `Family` masks missing values here."""
        return self.ppl.sample("y", output, obs=y)

    def guide(self, y: Array, *given: Array) -> None:
        """P_enc(z1 | y) ... P_enc(zN | z(N-1)), with one site a level"""
        if self.refusal:  # only a stock handler gets here
            warnings.warn(
                f"This runs {self.levels} levels one by one. pv.fit and pv.evaluate take one pass.",
                stacklevel=2,
            )
        with self.ppl.plate("data", y.shape[0]):
            z = y
            for level in range(1, self.levels + 1):
                z = self.ppl.sample(f"z{level}", self.encoder_step(level, z, *given))

    def lowest(self, latents: Any) -> tuple[int, Any]:
        """The level nearest to y among latents by name, and its value. It screens off the rest."""
        names = {f"z{level}": level for level in range(1, self.levels + 1)}
        if not (hasattr(latents, "keys") and latents and latents.keys() <= names.keys()):
            raise DataError(f"Pass latents as a dictionary, with names from z1 to z{self.levels}.")
        name = min(latents, key=names.__getitem__)
        return names[name], latents[name]


def no_latents(y: Array, *given: Array) -> None:
    """The guide of a shortcut that has integrated out every level."""
