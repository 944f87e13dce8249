"""Each site's log-density for each particle and each example."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ppl_vae.backends import Array, Arrays, Backend, Batch
from ppl_vae.backends.site import RECORD, Site, Trace
from ppl_vae.core.enumeration import Grid, normalized, run_states
from ppl_vae.core.programs import Programs, Run


class Importance(NamedTuple):
    """The parts of an importance weight, each as (particles, examples).

    Marked sites are summed out, and the parts are means over their posterior, held fixed.
    """

    log_weight: Array
    """Carries no gradient."""
    model: Array
    drawn: Array
    """The guide's terms for sites that it draws."""
    summed: Array
    """The guide's terms for marked sites, which are no part of the weight."""


@dataclass(frozen=True)
class Table:
    """Sites whose `value`, `log_density` and any array `scale` have the particle as first axis.

    Their distributions and masks belong to no particle, and serve for shapes alone. When sites
    are `summed` out, log-densities are exact means over their states, and there are no values;
    a marked site that the guide lacks holds -KL(its posterior, its prior).
    """

    ppl: Backend
    plate: frozenset[str]
    guide: dict[str, Site]
    model: dict[str, Site]
    extras: Arrays
    buffers: Arrays
    summed: frozenset[str] = frozenset()
    marginal: Importance | None = None
    records: Arrays = field(default_factory=dict)

    @property
    def xp(self) -> Any:
        return self.ppl.xp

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
        """log P_gen(y, z) - log P_enc(z | y), as (particles, examples). Its mean is the ELBO."""
        return total(self.terms(self.model).values()) - total(self.terms(self.guide).values())

    @property
    def importance(self) -> Importance:
        if self.marginal:
            return self.marginal
        model, drawn = (total(self.terms(sites).values()) for sites in (self.model, self.guide))
        zero = self.xp.zeros_like(model)
        return Importance(self.ppl.stop_gradient(model - drawn), model, drawn + zero, zero)

    @property
    def log_importance(self) -> Array:
        """The log weight with marked sites summed out. The weight's mean is p(y)."""
        if self.marginal is None:
            return self.log_weights
        value, model, drawn, _ = self.marginal
        return value + gradient_only(self.ppl, model - drawn)


def total(arrays: Iterable[Array]) -> Array:
    first, *rest = list(arrays) or [0.0]
    return sum(rest, first)


def gradient_only(ppl: Backend, x: Array) -> Array:
    """Zero, with the gradient of `x`."""
    return x - ppl.stop_gradient(x)


def sum_to_plate(xp: Any, site: Site, array: Array, plate: frozenset[str]) -> Array:
    found = site.plate(plate)
    keep = array.ndim + found.dim if found else None
    others = tuple(axis for axis in range(1, array.ndim) if axis != keep)
    summed = xp.sum(array, axis=others) if others else array
    return summed if found else summed[:, None]


def counts_for_rows(site: Site, plate: frozenset[str]) -> bool:
    return site.plate(plate) is not None and not site.training_only


def row_sum(xp: Any, sites: Iterable[Site], plate: frozenset[str]) -> Array:
    """One run's reported log-densities, added up for each example."""
    counted = (site for site in sites if counts_for_rows(site, plate))
    return total(sum_to_plate(xp, site, site.log_density[None], plate)[0] for site in counted)


def _arrays(xp: Any, trace: Trace) -> dict[str, Arrays]:
    arrays = {}
    for name, site in trace.scored.items():
        arrays[name] = {"value": site.value, "log_density": site.log_density}
        if not isinstance(site.scale, int | float):
            arrays[name]["scale"] = site.scale + xp.zeros_like(site.log_density)
    return arrays


def _merged(xp: Any, buffers: Arrays) -> Arrays:
    """Each buffer from those of many runs: the mean statistic, or the common count."""
    return {
        name: xp.mean(x, axis=0) if len(x) > 1 and xp.isdtype(x.dtype, "real floating") else x[0]
        for name, x in buffers.items()
    }


def tabulate(
    programs: Programs,
    batch: Batch,
    particles: int,
    latents: Arrays | None = None,
    extra: Callable[[Run], Arrays] | None = None,
) -> Table:
    """Run both programs for each particle. Networks see one batch axis, as they were written.

    `latents` fixes sites' values, with the particle as first axis. `extra` computes an array for
    some guide sites from one run, while its distributions can still be used. Marked sites that
    are not fixed are summed out.
    """
    xp, latents = programs.ppl.xp, latents or {}
    names = frozenset(mark.name for mark in programs.marked) - latents.keys()
    runs: list[Run] = []

    def collect(run: Run) -> dict[str, Any]:
        runs[:] = [run]
        found = {side: _arrays(xp, trace) for side, trace in run._asdict().items()}
        for side, trace in run._asdict().items():
            for name in names & trace.sites.keys():
                found[side][name]["log_density"] = normalized(
                    xp, trace.sites[name], programs.marked
                )
        buffers = run.model.buffers if programs.training else {}
        noted = run.guide.values("deterministic").items()
        records = {n.removeprefix(RECORD): x for n, x in noted if n.startswith(RECORD)}
        extras = extra(run) if extra else {}
        return found | {"extras": extras, "buffers": buffers, "records": records}

    def one(given: Arrays) -> dict[str, Any]:
        if names:
            return _sum_out(programs, run_states(programs, batch, given, collect))
        return collect(programs.run(batch, given))

    found = programs.ppl.vectorize(one, latents, particles, "different")
    guide, model = (
        {n: replace(s, **{"value": None} | found[side][n]) for n, s in trace.scored.items()}
        for side, trace in runs[0]._asdict().items()
    )
    buffers = programs.buffers | _merged(xp, found["buffers"])
    marginal = Importance(*found["marginal"]) if names else None
    extras, records = found["extras"], _merged(xp, found["records"])
    return Table(
        programs.ppl, programs.plate, guide, model, extras, buffers, names, marginal, records
    )


def _sum_out(programs: Programs, grid: Grid) -> dict[str, Any]:
    """One particle's arrays, as means over the marked sites' states."""
    ppl, xp, found = programs.ppl, programs.ppl.xp, grid.arrays
    traces, axes = grid.run._asdict(), {mark.name: i for i, mark in enumerate(grid.marked)}

    def counted(side: str, marked: bool | None = None) -> list[tuple[Site, Array]]:
        return [
            (site, found[side][name]["log_density"])
            for name, site in traces[side].scored.items()
            if site.plate(programs.plate)
            and not site.training_only
            and marked in (None, name in axes)
        ]

    def fixed(pairs: list[tuple[Site, Array]], sign: int = 1) -> list[Any]:
        return [grid.term(site, sign * ppl.stop_gradient(x)) for site, x in pairs]

    # For the ELBO: the guide's probabilities, and the exact posterior where it has none.
    own = [axis for axis, mark in enumerate(grid.marked) if not mark.in_guide]
    log_q = grid.eliminate(fixed(counted("model")), own)[1]
    for site, x in counted("guide", marked=True):
        x = ppl.stop_gradient(x) if programs.detached_draws else x
        log_q[axes[site.name]] = grid.term(site, x).array
    q = {axis: xp.exp(x) for axis, x in log_q.items()}

    means: dict[str, Any] = {"guide": {}, "model": {}}
    for side, trace in traces.items():
        for name, site in trace.scored.items():
            x = found[side][name]["log_density"]
            if axes.get(name) in own:
                term = grid.term(site, x).array
                x = xp.reshape(term - xp.where(q[axes[name]] > 0, log_q[axes[name]], 0.0), x.shape)
            means[side][name] = {"log_density": grid.expect(site, x, q)}
            if "scale" in found[side][name]:
                means[side][name]["scale"] = found[side][name]["scale"][0]
    guide_sites = grid.run.guide.sites
    extras = {name: grid.expect(guide_sites[name], x, q) for name, x in found["extras"].items()}

    # For importance weights: every marked site is summed, whatever the guide says of it.
    terms = fixed(counted("model")) + fixed(counted("guide", marked=False), -1)
    rest, log_posterior = grid.eliminate(terms, list(axes.values()))
    posterior = {axis: xp.exp(x) for axis, x in log_posterior.items()}
    row = next(site for site, _ in counted("model"))

    def by_row(site: Site, x: Array) -> Array:
        return sum_to_plate(xp, site, x[None], programs.plate)[0]

    value = total(by_row(row, term.array) for term in rest)
    parts = [
        total([0 * value, *(by_row(site, grid.expect(site, x, posterior)) for site, x in pairs)])
        for pairs in (counted("model"), counted("guide", False), counted("guide", True))
    ]
    merged = {part: _merged(xp, found[part]) for part in ("buffers", "records")}
    return means | merged | {"extras": extras, "marginal": (value, *parts)}
