"""One run's log-densities, added up for each example."""

from __future__ import annotations

from dataclasses import replace

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.backends.site import Kind, Trace
from ppl_vae.core.enumeration import normalized, run_states
from ppl_vae.core.programs import Programs, Run
from ppl_vae.core.table import counts_for_rows, row_sum, sum_to_plate, total

JOINT: tuple[Kind, ...] = ("latent", "observed", "factor")
PRIOR: tuple[Kind, ...] = ("latent",)


def model_density(
    programs: Programs, batch: Batch, values: Arrays, kinds: tuple[Kind, ...] = JOINT
) -> tuple[Array, Trace]:
    """ln P_gen(y, z), or ln P_pri(z), at the guide's latents, and a trace of the model there.

    Marked sites that only the model has are summed out, and drawn in the trace.
    """
    xp, plate = programs.ppl.xp, programs.plate
    trace = programs.trace(programs.model, batch, given=values)
    if all(mark.name in values for mark in programs.marked):
        return row_sum(xp, trace.of_kind(*kinds).values(), plate), trace

    def densities(run: Run) -> Arrays:
        sites = [
            site for site in run.model.of_kind(*kinds).values() if counts_for_rows(site, plate)
        ]
        return {site.name: normalized(xp, site, programs.marked) for site in sites}

    grid = run_states(replace(programs, guide=lambda *_: None), batch, values, densities)
    terms = [grid.term(trace.sites[name], x) for name, x in grid.arrays.items()]
    rest = grid.eliminate(terms, range(len(grid.marked)))[0]
    local = trace.sites[grid.marked[0].name]
    return total(sum_to_plate(xp, local, term.array[None], plate)[0] for term in rest), trace
