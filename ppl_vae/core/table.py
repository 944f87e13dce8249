"""Each site's log-density for each particle and each example."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.backends.site import Site, Trace
from ppl_vae.core.programs import Programs, Run


@dataclass(frozen=True)
class Table:
    """Sites whose `value`, `log_density` and any array `scale` have the particle as first axis.

    Their distributions and masks belong to no particle, and serve for shapes alone.
    """

    xp: Any
    plate: frozenset[str]
    guide: dict[str, Site]
    model: dict[str, Site]
    extras: Arrays
    buffers: Arrays

    def is_local(self, site: Site) -> bool:
        return site.plate(self.plate) is not None

    def per_example(self, site: Site, array: Array) -> Array:
        """Sum an array shaped like the site's log-density down to (particles, examples).

        A site outside the data plate gives (particles, 1).
        """
        return sum_to_plate(self.xp, site, array, self.plate)

    def terms(self, sites: dict[str, Site], local: bool = True) -> Arrays:
        """The reported log-densities: no training weight, and no training-only site."""
        return {
            name: self.per_example(site, site.log_density) * site.subsampling(self.plate)
            for name, site in sites.items()
            if self.is_local(site) == local and not site.training_only
        }

    @property
    def log_weights(self) -> Array:
        """log P_gen(y, z) - log P_enc(z | y) over the data plate, as (particles, examples)."""
        return total(self.terms(self.model).values()) - total(self.terms(self.guide).values())


def total(arrays: Iterable[Array]) -> Array:
    first, *rest = list(arrays) or [0.0]
    return sum(rest, first)


def sum_to_plate(xp: Any, site: Site, array: Array, plate: frozenset[str]) -> Array:
    found = site.plate(plate)
    keep = array.ndim + found.dim if found else None
    others = tuple(axis for axis in range(1, array.ndim) if axis != keep)
    summed = xp.sum(array, axis=others) if others else array
    return summed if found else summed[:, None]


def _arrays(xp: Any, trace: Trace) -> dict[str, Arrays]:
    arrays = {}
    for name, site in trace.scored.items():
        arrays[name] = {"value": site.value, "log_density": site.log_density}
        if not isinstance(site.scale, int | float):
            arrays[name]["scale"] = site.scale + xp.zeros_like(site.log_density)
    return arrays


def _merged(xp: Any, stacked: Array) -> Array:
    """One buffer from those of all particles: the mean statistic, or the common count."""
    floating = xp.isdtype(stacked.dtype, "real floating")
    return xp.mean(stacked, axis=0) if floating and stacked.shape[0] > 1 else stacked[0]


def tabulate(
    programs: Programs,
    batch: Batch,
    particles: int,
    latents: Arrays | None = None,
    extra: Callable[[Run], Arrays] | None = None,
) -> Table:
    """Run both programs for each particle. Networks see one batch axis, as they were written.

    `latents` fixes sites' values, with the particle as first axis. `extra` computes further
    arrays from one particle's run, while its distributions can still be used.
    """
    xp = programs.ppl.xp
    runs: list[Run] = []

    def one(given: Arrays) -> Any:
        run = programs.run(batch, given)
        runs[:] = [run]
        buffers = run.model.buffers if programs.training else {}
        return _arrays(xp, run.guide), _arrays(xp, run.model), extra(run) if extra else {}, buffers

    *arrays, extras, buffers = programs.ppl.vectorize(one, latents or {}, particles, "different")
    guide, model = (
        {name: replace(site, **found[name]) for name, site in trace.scored.items()}
        for trace, found in zip(runs[0], arrays, strict=True)
    )
    merged = {name: _merged(xp, stacked) for name, stacked in buffers.items()}
    return Table(xp, programs.plate, guide, model, extras, programs.buffers | merged)
