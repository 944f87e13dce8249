"""The back ends' own ELBO objects as objectives, where they are right for the programs."""

from dataclasses import dataclass, replace
from typing import Any

from ppl_vae.backends import Array, Backend, Batch
from ppl_vae.backends.protocol import StockELBO, Weighting
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.layout import Layout
from ppl_vae.core.programs import Programs
from ppl_vae.core.table import Table, tabulate
from ppl_vae.errors import ProgramError
from ppl_vae.objectives.base import Context, Objective
from ppl_vae.objectives.elbo import ELBO, closed_form_is_exact


@dataclass(frozen=True)
class Stock(Objective):
    """It sees no row mask: the padding of a short batch is other rows, and simply counts."""

    elbo: Any
    facts: StockELBO
    outside: float = 1.0

    @property
    def takes_shortcuts(self) -> bool:
        return "RenyiELBO" not in self.facts.lineage

    def prepared(self, data: Admitted, steps: int | None, batch_size: int) -> Objective:
        fault = _fault(self.facts, data.layout)
        if fault:
            raise ProgramError(
                f"{self.facts.lineage[0]} would be wrong for these programs: {fault}. Use "
                "pv.ELBO(), which handles this."
            )
        if self.facts.plain:  # the same estimator, and ours can be traced
            return ELBO(self.facts.particles)
        return replace(self, outside=data.layout.scaling(batch_size, len(data)).outside)

    def loss_and_table(
        self, programs: Programs, batch: Batch, context: Context
    ) -> tuple[Array, Table]:
        loss = programs.store.stock_loss(
            self.elbo,
            lambda: programs.model(*batch),
            lambda: programs.guide(*batch),
            programs.weights,
            programs.buffers,
            Weighting(programs.plate, self.outside),
        )
        return loss, tabulate(programs, batch, 1)


def _fault(facts: StockELBO, layout: Layout) -> str | None:
    guide, model = layout.run
    latents = guide.of_kind("latent")
    if facts.lineage[0].startswith("Jit") and not facts.plain:
        return "it would keep one trace across batches, so pass the class without Jit"
    if "ReweightedWakeSleep" in facts.lineage:
        return "it normalizes its weights over the whole batch"
    for mark in layout.marked:
        if not (mark.in_guide or facts.plain or "TraceEnum_ELBO" in facts.lineage):
            return f"it does not sum out {mark.name!r}, which the guide lacks"
    for name, site in latents.items():
        if not (site.reparameterized or facts.has_score_term):
            return (
                f"it gives no gradient through the draw of {name!r}, which is not reparameterized"
            )
    if "TraceMeanField_ELBO" in facts.lineage:
        for name in latents.keys() & model.sites.keys():
            if not (closed_form_is_exact(layout.run, name) or latents[name].point_mass):
                return f"the guide draws {name!r} before latents that its prior may depend on"
            scales = [trace.sites[name].scale for trace in layout.run]
            if not all(isinstance(x, int | float) for x in scales) or scales[0] != scales[1]:
                return f"its closed-form KL ignores the model's own scale on {name!r}"
    if "RenyiELBO" in facts.lineage:
        for site in (*model.sites.values(), *guide.sites.values()):
            if not layout.is_local(site):
                return f"site {site.name!r} is outside the data plate, so it would pool the batch"
            if not (isinstance(site.scale, int | float) and site.scale == 1):
                return f"site {site.name!r} is scaled or subsampled, which changes its bound"
    return None


def as_objective(ppl: Backend, candidate: Any) -> Objective:
    if candidate is None:
        return ELBO()
    if isinstance(candidate, Objective):
        return candidate
    facts = ppl.stock_elbo(candidate)
    if facts is None:
        raise TypeError(
            f"The objective must be pv.ELBO(), pv.IWAE(...), pv.EMVAE() or one of "
            f"{ppl.name}'s own ELBO objects, not "
            f"{candidate!r}."
        )
    return Stock(candidate, facts)
