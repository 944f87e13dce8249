"""The table of log-densities, for users."""

from typing import Any, NamedTuple

import numpy as np

from ppl_vae.backends import Arrays, Batch
from ppl_vae.backends.site import move_axis
from ppl_vae.core import sampling
from ppl_vae.core.programs import Programs
from ppl_vae.core.table import tabulate
from ppl_vae.diagnostics.weights import admit_for_scoring
from ppl_vae.errors import DataError, require_count
from ppl_vae.vae import VAE


class LogDensities(NamedTuple):
    """Each site's unscaled log-density, as (particles, examples)."""

    model: dict[str, np.ndarray]
    guide: dict[str, np.ndarray]

    @property
    def log_weights(self) -> np.ndarray:
        """log P_gen(y, z) - log P_enc(z | y)"""
        return np.asarray(sum(self.model.values()) - sum(self.guide.values()))


def _terms(
    programs: Programs, particles: int, axes: tuple[tuple[str, int], ...], batch: Batch, z: Arrays
) -> Arrays:
    xp = programs.ppl.xp
    given = {name: xp.stack([move_axis(xp, z[name], 0, axis)] * particles) for name, axis in axes}
    table = tabulate(programs, batch, particles, given)
    sides = {"model": table.model, "guide": table.guide}
    return {f"{side} {n}": x.T for side in sides for n, x in table.terms(sides[side]).items()}


def log_densities(
    vae: VAE, data: Any, latents: Any = None, *, particles: int = 1, seed: int = 0
) -> LogDensities:
    """Score each site at draws from the encoder, or at `latents` as `encode` gives them."""
    admitted = admit_for_scoring(vae, data, "log_densities", "full")
    given = {} if latents is None else sampling.read_latents(admitted, latents)
    if any(len(z) != len(admitted) for z in given.values()):
        raise DataError(f"The data has {len(admitted)} examples. Pass one latent for each.")
    settings = (require_count("particles", particles), sampling.row_axes(admitted, given))
    seed = require_count("seed", seed, least=0)
    terms = sampling.over_rows(admitted, _terms, settings, given, seed, particles)
    guide, model = (
        {name: terms[key].T for name in trace.sites if (key := f"{side} {name}") in terms}
        for side, trace in admitted.layout.run._asdict().items()
    )
    return LogDensities(model, guide)
