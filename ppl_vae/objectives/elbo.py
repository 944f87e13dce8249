"""The evidence lower bound."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

from ppl_vae.backends import Array, Arrays, Backend, Batch
from ppl_vae.backends.site import Site, pad_right, sum_last
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.programs import Programs, Run
from ppl_vae.core.table import Table, gradient_only, tabulate, total
from ppl_vae.errors import require_count
from ppl_vae.objectives.base import Context, Objective, require_counter

SMALLEST_BALANCED_KL = 0.01


@dataclass(frozen=True)
class ELBO(Objective):
    """loss = E_{z ~ P_enc} [-ln P_dec(y | z) + beta (ln P_enc(z | y) - ln P_pri(z))]

    With its defaults this is Trace_ELBO's estimator: reparameterized where a site allows it, and
    by the score function elsewhere. Marked sites are summed out, as by TraceEnum_ELBO. No option
    changes a reported score.

    Args:
        particles: draws of z for each example.
        beta: the weight of the KL terms.
        warmup: the number of steps over which that weight rises from 0.
        free_bits: nats a latent unit below which its batch-mean KL costs nothing (Kingma et al.
            2016).
        closed_form_kl: use the closed-form KL at each site where it is exact.
        path_derivative: drop the zero-mean score term of the gradient (Roeder et al. 2017).
        balance: during the warm-up, weigh each site's KL in proportion to its batch mean, so that
            every level of a hierarchy stays in use (Vahdat et al. 2018).
    """

    particles: int = 1
    beta: float = 1.0
    warmup: int = 0
    free_bits: float = 0.0
    closed_form_kl: bool = False
    path_derivative: bool = False
    balance: bool = False

    def __post_init__(self) -> None:
        require_count("particles", self.particles)
        require_count("warmup", self.warmup, least=0)
        if not (0 <= self.beta < float("inf") and 0 <= self.free_bits < float("inf")):
            raise ValueError("beta and free_bits must be finite and not negative.")
        if self.balance and not self.warmup:
            raise ValueError("balance= acts during the warm-up. Pass warmup= too.")

    @property
    def takes_shortcuts(self) -> bool:
        return not self.free_bits

    def prepared(self, data: Admitted, steps: int | None, batch_size: int) -> Objective:
        if self.warmup:
            require_counter("warmup=", steps, "Pass pv.ELBO(beta=...) anew as the weight rises")
        last = data.runtime.steps_trained + (steps or 0)
        if self.warmup > last:
            warnings.warn(
                f"warmup={self.warmup} outlasts the run: the KL weight reaches only "
                f"{last / self.warmup:.0%} of beta. Shorten it, or train longer.",
                stacklevel=3,
            )
        if self.path_derivative:
            data.require_replay("path_derivative=")
        return self

    def loss_and_table(
        self, programs: Programs, batch: Batch, context: Context
    ) -> tuple[Array, Table]:
        ppl, xp = programs.ppl, programs.ppl.xp
        divergences = functools.partial(self.divergences, ppl)
        table = tabulate(programs, batch, self.particles, extra=divergences)
        beta: Any = self.beta
        if self.warmup and context.counter is not None:
            beta = beta * xp.clip(context.counter / self.warmup, 0.0, 1.0)
        costs, shares = [], self.shares(table, context) if self.balance else {}
        for name, site in (table.model | table.guide).items():
            if name in table.extras:
                kl = table.extras[name]
                if self.free_bits and name in table.model:
                    kl = self.floored(table, site, kl, context)
                cost = sum_last(xp, kl, kl.ndim - site.log_density.ndim)
                cost = shares[name] * cost if name in shares else cost
                cost = cost if site.training_only else beta * cost
            else:
                cost = -site.scale * site.log_density
                cost = beta * cost if site.in_kl else cost
            costs.append((site, context.weigh(table, site, cost)))
        loss = total(xp.sum(cost) for _, cost in costs)
        for site in table.guide.values():
            if site.kind == "latent" and not (site.reparameterized or site.name in table.summed):
                reward = total(_within_plates(xp, site, *pair) for pair in costs)
                score = gradient_only(ppl, site.log_density)
                loss = loss + xp.sum(score * ppl.stop_gradient(reward))
        return loss / self.particles, table

    def shares(self, table: Table, context: Context) -> Arrays:
        """For each local latent, its batch-mean KL over the mean of all; 1 after the warm-up."""
        assert context.counter is not None
        xp, sizes = table.xp, {}
        for name, site in table.guide.items():
            if site.kind == "latent" and name in table.model and table.is_local(site):
                kl = table.ppl.stop_gradient(table.extras[name])
                rows = table.per_example(site, sum_last(xp, kl, kl.ndim - site.log_density.ndim))
                sizes[name] = xp.abs(xp.mean(rows)) + SMALLEST_BALANCED_KL
        mean, warming = total(sizes.values()) / max(1, len(sizes)), context.counter < self.warmup
        return {name: xp.where(warming, size / mean, 1.0) for name, size in sizes.items()}

    def divergences(self, ppl: Backend, run: Run) -> Arrays:
        """For each guide site, one particle's scaled ln q - ln p, by unit where the units match."""
        terms = {}
        for name, q in run.guide.scored.items():
            p = run.model.sites.get(name) if q.kind == "latent" else None
            by_unit = p is not None and p.unit_log_density.shape == q.unit_log_density.shape
            by_unit = by_unit and p is not None and p.unit_dims == q.unit_dims
            dims = q.unit_dims if by_unit else 0
            log_q = sum_last(ppl.xp, self.log_q(ppl, q), q.unit_dims - dims)
            q_scale = _scale(q, dims)
            if p is None:
                terms[name] = q_scale * log_q
                continue
            log_p = p.unit_log_density if by_unit else p.log_density
            terms[name] = q_scale * log_q - _scale(p, dims) * log_p
            if self.closed_form_kl and by_unit and closed_form_is_exact(run, name):
                kl = ppl.closed_form_kl(q.base, p.base)
                if kl is not None and p.mask is not False and q.mask is not False:
                    exact = q_scale * kl + (q_scale - _scale(p, dims)) * log_p
                    for mask in (mask for mask in (q.mask, p.mask) if mask is not None):
                        exact = ppl.xp.where(mask, exact, terms[name])
                    terms[name] = exact
        return terms

    def log_q(self, ppl: Backend, q: Site) -> Array:
        """ln q(z), without the part of its gradient whose mean is zero, where that is wanted."""
        if q.kind != "latent":
            return q.unit_log_density
        if not q.reparameterized:
            return ppl.stop_gradient(q.unit_log_density)
        if not (self.path_derivative and has_fixed_support(q)):
            return q.unit_log_density
        score = ppl.rescore(q, ppl.stop_gradient(q.value)).unit_log_density
        return q.unit_log_density - gradient_only(ppl, score)

    def floored(self, table: Table, site: Site, kl: Array, context: Context) -> Array:
        """max(free_bits, a unit's mean KL over particles and examples), spread over both."""
        xp, unit_dims = table.xp, kl.ndim - site.log_density.ndim
        scale = _scale(site, unit_dims)
        mean = xp.mean(kl / scale, axis=0, keepdims=True)
        if plate := site.plate(table.plate):
            axis = plate.dim - unit_dims
            rows = xp.ones(plate.size) if context.row_mask is None else context.row_mask
            counted = pad_right(rows, -1 - axis)
            mean = xp.sum(mean * counted, axis=axis, keepdims=True) / xp.sum(counted)
        return xp.where(mean > self.free_bits, kl, self.free_bits * scale)


def _scale(site: Site, unit_dims: int) -> Any:
    return site.scale if isinstance(site.scale, int | float) else pad_right(site.scale, unit_dims)


def has_fixed_support(site: Site) -> bool:
    """Whether the score has mean zero, which fails if the support moves with the parameters."""
    moving = ("Delta", "Uniform", "Pareto", "AffineBeta", "Truncated", "Trapezoid", "LogUniform")
    return not any(word in type(site.base).__name__ for word in moving)


def closed_form_is_exact(run: Run, name: str) -> bool:
    """The prior of a site may depend only on latents that the guide draws before that site."""

    def earlier(names: list[str]) -> set[str]:
        return set(names[: names.index(name)])

    in_guide, in_model = (list(trace.of_kind("latent")) for trace in run)
    return earlier(in_model) <= earlier(in_guide) and not run.guide.sites[name].point_mass


def _within_plates(xp: Any, target: Site, site: Site, cost: Array) -> Array:
    """Sum a cost over the plates that `target` is not in: only the rest can depend on its draw."""
    shared = {plate.dim for plate in set(target.plates) & set(site.plates)}
    others = tuple(axis for axis in range(1 - cost.ndim, 0) if axis not in shared)
    cost = xp.sum(cost, axis=others, keepdims=True) if others else cost
    dims = target.log_density.ndim - 1
    shape = ((1,) * dims + tuple(cost.shape[1:]))[-dims:] if dims else ()
    return xp.reshape(cost, (cost.shape[0], *shape))
