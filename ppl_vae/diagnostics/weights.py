"""Importance weights from the encoder, a bounded block at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ppl_vae.backends import Array, Batch
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.layout import Layout
from ppl_vae.core.programs import Programs
from ppl_vae.core.runtime import derive_seed
from ppl_vae.core.sampling import chunk_room
from ppl_vae.core.table import tabulate
from ppl_vae.errors import ProgramError
from ppl_vae.vae import VAE

CHUNKS_A_BLOCK = 2
"""Each block runs the encoder anew. Larger ones than this fall out of a CPU's cache."""
MOST_ROWS_A_BLOCK = 2**16
MOST_HELD_VALUES = 2**27
SECONDS_BEFORE_A_BAR = 2


def admit_for_scoring(
    vae: VAE, data: Any, routine: str, role: str, whole: bool = False
) -> Admitted:
    """Inspect the programs on the data; `whole` is for routines that hold all of it at once."""
    if not isinstance(vae, VAE):
        raise TypeError(f"{routine} takes a VAE. Wrap your programs in pv.VAE(model, guide).")
    admitted = vae.runtime.admit(data, role)
    admitted.layout.require_per_example(routine)
    most = MOST_HELD_VALUES // admitted.layout.drawn_per_example
    if whole and len(admitted) > most:
        raise ValueError(
            f"{routine} holds its examples at once, up to 2^27 values: {most} of these examples, "
            f"not {len(admitted)}. A few hundred suffice; pv.evaluate scores any number."
        )
    admitted.check_values()
    admitted.check_coupling(scoring=True)
    return admitted


def role_of(vae: object) -> str:
    """A diagnosis takes a family's bound where the full programs are too deep, or add nothing."""
    return "bound" if isinstance(vae, VAE) and (vae.refusal or vae.exact_encoder) else "full"


def deterministic_latents(layout: Layout) -> list[str]:
    """The latents that the guide computes from the data, with no draw behind them."""
    guide = layout.run.guide.of_kind("latent")
    if any(site.auxiliary for site in guide.values()):  # an autoguide transforms its own draws
        return []
    return [name for name, site in guide.items() if site.point_mass]


def all_summed(layout: Layout) -> bool:
    """Whether every latent is enumerated, so that nothing is left to draw."""
    names = {*layout.latents(local=True), *layout.run.guide.of_kind("latent")}
    return names <= {mark.name for mark in layout.marked}


def nothing_drawn(vae: VAE, data: Admitted) -> bool:
    """Whether every run gives the same log weight. A family's bound may draw noise of its own."""
    if data.role == "bound" and not vae.exact_encoder:
        return False
    latents = data.layout.run.guide.of_kind("latent").values()
    return all(site.enumerated or site.point_mass for site in latents)


def require_density(layout: Layout, routine: str) -> None:
    for name in deterministic_latents(layout):
        prior = layout.run.model.sites[name]
        if not (prior.discrete or prior.point_mass):
            raise ProgramError(
                f"{routine} needs a density for {name!r}, and the guide gives this continuous "
                "latent a single point, so its ELBO bounds nothing. Give it a scale."
            )


def kl_sites(layout: Layout) -> list[str]:
    sites = layout.run.model.scored.items()
    return [n for n, s in sites if s.in_kl and layout.is_local(s) and not s.training_only]


def _log_weights(programs: Programs, particles: int, batch: Batch) -> Array:
    table = tabulate(programs, batch, particles)
    model, guide = table.terms(table.model), table.terms(table.guide)
    kl = [guide.get(name, 0) - model[name] for name in model if table.model[name].in_kl]
    return programs.ppl.xp.stack([table.log_weights, table.log_importance, *kl])


def blocks(
    data: Admitted, draws: int, seed: int, progress: bool
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield rows and a float64 block of shape (terms, some draws, those rows), until all are drawn.

    It holds the ELBO's terms and the log importance weights, which differ if sites are enumerated,
    and then the KL term of each of `kl_sites`.
    """
    room = CHUNKS_A_BLOCK * chunk_room(data) // data.layout.values_per_example
    room = min(max(room, 1), MOST_ROWS_A_BLOCK)
    # The encoder runs once a block, so many draws of few rows cost the least.
    size = min(max(min(8, room), room // draws), 2 ** (len(data) - 1).bit_length())
    rounds = math.ceil(draws / max(1, room // size))
    particles = math.ceil(draws / rounds)
    calls = math.ceil(len(data) / size) * math.ceil(draws / particles)
    call = data.compiled(_log_weights, particles, calls=calls if size > 1 else 1)
    with tqdm(
        total=len(data), desc="scoring", unit="example", delay=SECONDS_BEFORE_A_BAR,
        disable=not progress, leave=False,
    ) as bar:  # fmt: skip
        for rows, batch in data.chunks(size, seed):
            for done in range(0, draws, particles):
                block = call(derive_seed(seed, rows.start, done), batch)
                block = block[:, : draws - done, : rows.stop - rows.start].astype(np.float64)
                _require_defined(block[:2], rows)
                yield rows, block
            bar.update(rows.stop - rows.start)


def _require_defined(block: np.ndarray, rows: slice) -> None:
    undefined = (np.isnan(block) | (block == np.inf)).any(axis=(0, 1))
    if undefined.any():
        raise FloatingPointError(
            f"Row {rows.start + undefined.argmax()} has a log weight that is NaN or +inf. Look for "
            "an overflow or a zero scale; pv.log_densities on that row shows the site."
        )
