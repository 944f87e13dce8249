"""One training step, as a pure function of the state and a batch."""

from typing import Any

from ppl_vae.backends import Array, Arrays, Backend, Batch
from ppl_vae.backends.protocol import Gradient, Loss, Optimizer, State, Step
from ppl_vae.backends.site import RECORD
from ppl_vae.backends.team import Team
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.table import Table
from ppl_vae.objectives.base import Context
from ppl_vae.training.recipe import Recipe

SHARE = "share"
"""The metric by which the others are to be divided: the share of the rows that are not masked."""


def make_loss(data: Admitted, recipe: Recipe, replicas: int) -> Loss:
    """The objective's loss for one example, with the step's metrics and new buffers."""
    ppl, batches = data.runtime.ppl, recipe.batches
    scaling = data.layout.scaling(batches.part, batches.examples)
    padding = batches.part * batches.accumulate * replicas / batches.rows

    def loss(
        weights: Arrays, buffers: Arrays, batch: Batch, row_mask: Array, counter: Array
    ) -> Any:
        batch = data.intake.prepare(ppl.xp, batch, ppl.uniform, data.runtime.store.float_dtype)
        share = ppl.xp.mean(row_mask)
        context = Context(row_mask, scaling.outside * share, counter)
        programs = data.programs(weights, buffers, training=True).at_precision(recipe.precision)
        summed, table = recipe.objective.loss_and_table(programs, batch, context)
        # A short batch keeps the weight of each row, and so has a smaller gradient.
        metrics = {
            "loss": summed * scaling.row,
            **_metrics(table, row_mask, share, scaling.examples),
        }
        metrics = {name: ppl.stop_gradient(x) for name, x in metrics.items()}
        return summed * (scaling.row * padding), (metrics, table.buffers)

    return loss


def _metrics(table: Table, row_mask: Array, share: Array, examples: float) -> Arrays:
    """Unweighted terms for one example. Those that all examples share are split among them."""
    xp = table.xp

    def means(sites: dict[str, Any]) -> Arrays:
        local, shared = table.terms(sites), table.terms(sites, local=False)
        return {name: xp.mean(x * row_mask) for name, x in local.items()} | {
            name: xp.mean(x) * share / examples for name, x in shared.items()
        }

    model, guide = means(table.model), means(table.guide)
    evidence = [name for name in model if not table.model[name].in_kl]
    metrics = {SHARE: share} | {f"observed/{name}": model.pop(name) for name in evidence}
    for name in model | guide:
        metrics[f"kl/{name}"] = guide.get(name, 0.0) - model.get(name, 0.0)
    return metrics | {RECORD + name: x * share for name, x in table.records.items()}


def accumulated(ppl: Backend, gradient: Gradient, parts: int) -> Gradient:
    """The mean over equal parts of the batch, which update the buffers in turn."""
    xp = ppl.xp

    def mean(
        weights: Arrays, buffers: Arrays, batch: Batch, row_mask: Array, counter: Array
    ) -> Any:
        def add(carry: tuple[Arrays, Arrays], part: Batch) -> Any:
            new, (metrics, buffers) = gradient(weights, carry[1], part[:-1], part[-1], counter)
            return ({name: x + new[name] / parts for name, x in carry[0].items()}, buffers), metrics

        zeros = {name: xp.zeros_like(x) for name, x in weights.items()}
        inputs = tuple(xp.reshape(x, (parts, -1, *x.shape[1:])) for x in (*batch, row_mask))
        (gradients, buffers), metrics = ppl.scan(add, (zeros, buffers), inputs)
        return gradients, (metrics, buffers)

    return mean if parts > 1 else gradient


def pooled(ppl: Backend, gradient: Gradient, team: Team) -> Gradient:
    """The mean over the replicas, of their buffers too. Whole numbers take their maximum."""
    xp = ppl.xp

    def mean(weights: Arrays, buffers: Arrays, *inputs: Any) -> Any:
        gradients, (metrics, new) = gradient(weights, buffers, *inputs)
        whole = {name: x for name, x in new.items() if not xp.isdtype(x.dtype, "real floating")}
        # The mean of changes keeps a constant buffer to the bit, also an infinite one.
        changes = {
            name: xp.where(x == buffers[name], xp.zeros_like(x), x - buffers[name])
            for name, x in new.items()
            if name not in whole
        }
        parts = {"gradient": gradients, "metric": metrics, "change": changes}
        flat = {f"{kind} {name}": x for kind, part in parts.items() for name, x in part.items()}
        flat, whole = team.pool(flat, whole)
        gradients, metrics, changes = (
            {name: flat[f"{kind} {name}"] for name in part} for kind, part in parts.items()
        )
        new = {n: whole[n] if n in whole else buffers[n] + changes[n] for n in buffers}
        return gradients, (metrics, new)

    return mean if team.replicas > 1 else gradient


def _clipped(ppl: Backend, gradients: Arrays, most: float) -> Arrays:
    """g min(1, most / |g|), over all of the arrays together."""
    arrays = list(gradients.values())
    norm = ppl.nn.total_norm(arrays)
    factor = most / ppl.xp.maximum(norm, ppl.xp.full_like(norm, most))
    return dict(zip(gradients, ppl.nn.scaled(arrays, factor), strict=True))


def make_step(ppl: Backend, gradient: Gradient, optimizer: Optimizer, recipe: Recipe) -> Step:
    objective, groups, first_step = recipe.objective, recipe.groups, recipe.first_step
    average, clip = recipe.average, recipe.clip

    def step(state: State, batch: Batch, row_mask: Array, rates: Array) -> tuple[State, Arrays]:
        gradients, (metrics, buffers) = gradient(
            state.weights, state.buffers, batch, row_mask, state.counter
        )
        buffers = buffers | {n: x for n, x in state.buffers.items() if n.startswith(recipe.frozen)}
        weights, optimizers = dict(state.weights), {}
        for index, (group, names) in enumerate(groups.items()):
            own = {name: weights[name] for name in names}
            own, optimizers[group] = optimizer.update(
                own,
                _clipped(ppl, {n: gradients[n] for n in names}, clip) if clip else gradients,
                state.optimizer[group],
                rates[index],
                objective.active(group, state.counter),
            )
            weights |= own
        counter, averages = state.counter + 1, {}
        if average:
            # The mean of this run's weights with exponential weights that sum to 1.
            share = (1 - average) / (1 - average ** (counter - first_step))
            pair = list(state.averages.values()), [weights[name] for name in state.averages]
            averages = dict(zip(state.averages, ppl.nn.moved(*pair, share), strict=True))
        return State(weights, buffers, optimizers, averages, counter, state.seed), metrics

    return step
