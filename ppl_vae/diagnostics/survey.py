"""Draws from the encoder, with what the checks read off each of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl_vae.backends import Array, Arrays
from ppl_vae.backends.site import Site, Trace, counted_values, move_axis
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.enumeration import complete_run
from ppl_vae.core.table import row_sum
from ppl_vae.diagnostics.subject import Block, Inputs, Kernels, Subject, joined

PARTICLES = 25
MOST_ROWS = 256


class Draws(NamedTuple):
    """Arrays of shape (draws, examples, ...), by site where they are dictionaries."""

    latents: Arrays
    prior: Arrays
    """Independent draws from the prior, under each example's conditioning."""
    divergence: Arrays
    """ln P_enc - ln P_pri: for each site of the guide: by unit, if both programs score units."""
    counted: Arrays
    """For each padded site, the entries that no mask hides."""
    likelihood: Array
    """ln P_dec(y | z)"""

    def present(self, name: str) -> np.ndarray:
        """Whether an example has each entry of a site, as (examples, ...)."""
        if name in self.counted:
            return self.counted[name].any(axis=0)
        return np.ones(self.latents[name].shape[1:], bool)


class Surveyor(Kernels):
    def __init__(self, data: Admitted) -> None:
        super().__init__(data)
        self.names = list(self.layout.latents(local=True))
        self.draw, self.score = self.compile(self.stage(self._draw)), self.compile(self._score)

    def _likelihood(self, model: Trace) -> Array:
        return row_sum(self.xp, model.of_kind("observed", "factor").values(), self.layout.plate)

    def _divergence(self, q: Site, p: Site) -> Array:
        xp, plate = self.xp, p.plate(self.layout.plate)
        assert plate is not None
        if (q.unit_log_density.shape, q.unit_dims) == (p.unit_log_density.shape, p.unit_dims):
            return move_axis(
                xp, q.unit_log_density - p.unit_log_density, plate.dim - p.unit_dims, 0
            )
        return row_sum(xp, [q], self.layout.plate) - row_sum(xp, [p], self.layout.plate)

    def _values(self, trace: Trace) -> Arrays:
        return {n: self.by_row(trace.sites[n]) for n in self.names}

    def _counted(self, site: Site) -> Array:
        return self.by_row(replace(site, value=counted_values(self.xp, site)))

    def _draw(self, inputs: Inputs) -> Draws:
        programs = self.programs(inputs)

        def one(_: Any) -> Draws:
            guide, model = complete_run(programs, inputs.batch, {})
            drawn = [name for name in self.names if name in guide.sites]
            return Draws(
                self._values(model),
                self._values(programs.trace(programs.model, inputs.batch, score=False)),
                {n: self._divergence(guide.sites[n], model.sites[n]) for n in drawn},
                {n: self._counted(model.sites[n]) for n in self.layout.padded},
                self._likelihood(model),
            )

        return self.ppl.vectorize(one, {}, PARTICLES, "different")

    def _score(self, inputs: Inputs, latents: Arrays) -> tuple[Array, Arrays]:
        """ln P_dec(y | z) at latents that have the examples first, and the observed values."""
        programs, sites, plate = (
            self.programs(inputs),
            self.layout.run.model.sites,
            self.layout.plate,
        )
        given = {n: move_axis(self.xp, z, 0, sites[n].row_axis(plate)) for n, z in latents.items()}
        model = programs.trace(programs.model, inputs.batch, given=given)
        observed = {n: self.by_row(self._with_holes(model.sites[n])) for n in self.layout.observed}
        return self._likelihood(model), observed

    def _with_holes(self, site: Site) -> Site:
        """A masked entry holds some filling, which must not be reported as data."""
        if site.mask is None:
            return site
        counted = counted_values(self.xp, site)
        return replace(site, value=self.xp.where(counted, 1.0 * site.value, math.nan))


def block_size(subject: Subject) -> int:
    """The same for real and simulated examples, which then share their compiled code."""
    return min(max(1, subject.room // PARTICLES), MOST_ROWS)


def survey(subject: Subject, draws: int, what: str) -> Iterator[tuple[Block, Draws]]:
    surveyor: Surveyor = subject.kernels(Surveyor)
    size, rounds = block_size(subject), math.ceil(draws / PARTICLES)
    with subject.bar(what, 1, size) as bar:
        for block in subject.blocks(size):
            parts = [
                surveyor.ppl.to_numpy(surveyor.draw(subject.seed(), block.inputs))
                for _ in range(rounds)
            ]
            kept = np.s_[:draws, : block.length]
            *by_site, likelihood = zip(*parts, strict=True)
            latents, prior, divergence, counted = (
                {name: whole[name][kept] for name in surveyor.names if name in whole}
                for whole in (joined(list(part), 0) for part in by_site)
            )
            likelihoods = np.concatenate(likelihood)[kept]
            yield block, Draws(latents, prior, divergence, counted, likelihoods)
            bar.update()


def score_at(subject: Subject, block: Block, latents: Arrays) -> tuple[np.ndarray, Arrays]:
    """`Surveyor.score` for host latents that hold the block's own rows."""
    surveyor: Surveyor = subject.kernels(Surveyor)
    rows = block.padded - block.rows.start
    given = {name: surveyor.place(latents[name][rows]) for name in surveyor.names}
    likelihood, observed = surveyor.ppl.to_numpy(surveyor.score(0, block.inputs, given))
    return likelihood[: block.length], {n: y[: block.length] for n, y in observed.items()}
