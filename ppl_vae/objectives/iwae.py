"""The importance-weighted bound of Burda, Grosse and Salakhutdinov (2016)."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ppl_vae.backends import Array, Batch
from ppl_vae.backends.site import Site, pad_right
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.enumeration import logsumexp
from ppl_vae.core.programs import Programs
from ppl_vae.core.table import Table, gradient_only, tabulate, total
from ppl_vae.errors import ProgramError, require_count
from ppl_vae.objectives.base import Context, Objective, normalized_weights
from ppl_vae.objectives.elbo import has_fixed_support


@dataclass(frozen=True)
class IWAE(Objective):
    """loss = -E ln (w_1 + ... + w_K) / K for each example, with w = P_gen(y, z) / P_enc(z | y).

    Continuous latents get the doubly reparameterized gradient (Tucker et al. 2019) wherever it is
    unbiased, and the plain reparameterized one elsewhere. Discrete ones get VIMCO (Mnih and
    Rezende 2016), or are summed out if they are marked.
    """

    particles: int
    doubly: bool = field(default=False, repr=False, kw_only=True)
    """Set by `prepared`."""

    def __post_init__(self) -> None:
        require_count("particles", self.particles)

    def prepared(self, data: Admitted, steps: int | None, batch_size: int) -> Objective:
        data.layout.require_per_example("pv.IWAE")
        guide = data.layout.run.guide
        if self.particles == 1 and any(map(_needs_score, guide.of_kind("latent").values())):
            raise ProgramError("VIMCO needs at least 2 particles. For one, use pv.ELBO().")
        # The identity behind it needs z to come from a smooth density that a replay reproduces.
        smooth = all(
            site.training_only or (site.reparameterized and has_fixed_support(site))
            for site in guide.scored.values()
        )
        plain = data.layout.marked or guide.of_kind("factor") or data.unreplayable()
        return replace(
            self, doubly=smooth and bool(guide.scored) and not (plain or data.ownership().noisy)
        )

    def loss_and_table(
        self, programs: Programs, batch: Batch, context: Context
    ) -> tuple[Array, Table]:
        ppl, xp = programs.ppl, programs.ppl.xp
        table = tabulate(programs, batch, self.particles)
        weights, parts = normalized_weights(table), table.importance
        bound = logsumexp(ppl, parts.log_weight, 0)[0] - math.log(self.particles)
        if self.doubly:
            surrogate = weights * self.replayed(programs, batch, table, weights).log_weights
        else:
            # A marked site is no part of the bound, so its guide is fitted to its posterior.
            surrogate = weights * (parts.model - parts.drawn + parts.summed)
            drawn = {name: site for name, site in table.guide.items() if _needs_score(site)}
            if drawn:
                signal = bound - self.left_out(programs, parts.log_weight)
                signal = signal + _side_reward(table, drawn)
                surrogate = surrogate + signal * total(table.terms(drawn).values())
        per_example = bound + xp.sum(gradient_only(ppl, surrogate), axis=0)
        return context.sum_rows(table, -per_example) + context.side_terms(table), table

    def replayed(self, programs: Programs, batch: Batch, table: Table, weights: Array) -> Table:
        """The same draws, with the guide's density held fixed and each path weighted once more.

        All latents are replayed together, so a level's pull on the density of the next one counts.
        """
        ppl, latents = programs.ppl, {}
        for name, site in table.guide.items():
            right = -1 - site.row_axis(table.plate)
            between = (1,) * (site.value.ndim - 2 - right)
            shaped = pad_right(ppl.xp.reshape(weights, (self.particles, *between, -1)), right)
            latents[name] = ppl.stop_gradient(site.value) + shaped * gradient_only(ppl, site.value)
        fixed = replace(programs, detached_in_guide=tuple(programs.weights))
        return tabulate(fixed, batch, self.particles, latents)

    def left_out(self, programs: Programs, log_weight: Array) -> Array:
        """For each particle, the bound with its weight replaced by the others' geometric mean."""
        xp, count = programs.ppl.xp, self.particles
        others = (xp.sum(log_weight, axis=0) - log_weight) / (count - 1)
        own = programs.constant(np.eye(count)[:, :, None], xp.bool)
        replaced = xp.where(own, others[:, None], log_weight[None])
        return logsumexp(programs.ppl, replaced, 1)[:, 0] - math.log(count)


def _needs_score(site: Site) -> bool:
    return site.kind == "latent" and not (site.reparameterized or site.enumerated)


def _side_reward(table: Table, drawn: dict[str, Site]) -> Array:
    """Training-only terms are means over particles, and may depend on a discrete draw too."""
    scale, rewards = next(iter(drawn.values())).scale, []
    for sign, sites in ((1, table.model), (-1, table.guide)):
        for site in sites.values():
            if site.training_only and table.is_local(site):
                term = table.per_example(site, site.scale * site.log_density)
                rewards.append(sign * table.ppl.stop_gradient(term) / (scale * len(term)))
    return total(rewards)
