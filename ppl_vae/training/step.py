"""One training step, as a pure function of the state and a batch."""

from collections.abc import Mapping
from typing import Any

from array_api_compat import array_namespace

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.backends.protocol import Gradient, Loss, Optimizer, State, Step
from ppl_vae.backends.site import RECORD
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.table import Table, total
from ppl_vae.objectives.base import Context, Objective


def make_loss(data: Admitted, objective: Objective, batch_size: int) -> Loss:
    """The objective's loss for one example, with the step's metrics and new buffers."""
    ppl, scaling = data.runtime.ppl, data.layout.scaling(batch_size, len(data))

    def loss(
        weights: Arrays, buffers: Arrays, batch: Batch, row_mask: Array, counter: Array
    ) -> Any:
        batch = data.intake.prepare(ppl.xp, batch, ppl.uniform, data.runtime.store.float_dtype)
        share = ppl.xp.mean(row_mask)
        context = Context(row_mask, scaling.outside * share, counter)
        programs = data.programs(weights, buffers, training=True)
        summed, table = objective.loss_and_table(programs, batch, context)
        # A short batch keeps the weight of each row, and so has a smaller gradient.
        value = summed * scaling.row
        metrics = {"loss": value / share, **_metrics(table, row_mask, scaling.examples)}
        return value, ({k: ppl.stop_gradient(x) for k, x in metrics.items()}, table.buffers)

    return loss


def _metrics(table: Table, row_mask: Array, examples: float) -> Arrays:
    """Unweighted terms for one example. Those that all examples share are split among them."""
    xp, row_weights = table.xp, row_mask / table.xp.sum(row_mask)

    def means(sites: dict[str, Any]) -> Arrays:
        local, shared = table.terms(sites), table.terms(sites, local=False)
        return {name: xp.sum(x * row_weights) / len(x) for name, x in local.items()} | {
            name: xp.mean(x) / examples for name, x in shared.items()
        }

    model, guide = means(table.model), means(table.guide)
    evidence = [name for name in model if not table.model[name].in_kl]
    metrics = {"reconstruction": total(model.pop(name) for name in evidence)}
    for name in model | guide:
        metrics[f"kl/{name}"] = guide.get(name, 0.0) - model.get(name, 0.0)
    return metrics | {RECORD + name: x for name, x in table.records.items()}


def _clipped(gradients: Arrays, most: float) -> Arrays:
    """g min(1, most / |g|), over all of the arrays together."""
    xp = array_namespace(*gradients.values())
    norm = xp.linalg.vector_norm(xp.stack([xp.linalg.vector_norm(g) for g in gradients.values()]))
    factor = most / xp.maximum(norm, xp.full_like(norm, most))
    return {name: factor * g for name, g in gradients.items()}


def make_step(
    gradient: Gradient,
    objective: Objective,
    optimizer: Optimizer,
    groups: Mapping[str, tuple[str, ...]],
    average: float | None,
    clip: float | None,
    first_step: int,
) -> Step:
    """`groups` names the weights that share a rate and an optimizer state."""

    def step(state: State, batch: Batch, row_mask: Array, rates: Array) -> tuple[State, Arrays]:
        gradients, (metrics, buffers) = gradient(
            state.weights, state.buffers, batch, row_mask, state.counter
        )
        weights, optimizers = dict(state.weights), {}
        for index, (group, names) in enumerate(groups.items()):
            own = {name: weights[name] for name in names}
            own, optimizers[group] = optimizer.update(
                own,
                _clipped({name: gradients[name] for name in names}, clip) if clip else gradients,
                state.optimizer[group],
                rates[index],
                objective.active(group, state.counter),
            )
            weights |= own
        counter, averages = state.counter + 1, {}
        if average:
            # The mean of this run's weights with exponential weights that sum to 1.
            share = (1 - average) / (1 - average ** (counter - first_step))
            for name, old in state.averages.items():
                new = old + share * (weights[name] - old)
                averages[name] = array_namespace(new).astype(new, old.dtype)
        return State(weights, buffers, optimizers, averages, counter, state.seed), metrics

    return step
