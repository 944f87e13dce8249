"""The state that a run starts from, and the engine that takes it on."""

import numpy as np

from ppl_vae.backends.protocol import Effort, Engine, Gradient, Optimizer, State, Step
from ppl_vae.backends.team import Team
from ppl_vae.core.admitted import Admitted
from ppl_vae.data import Extremes, source_of, spread, take
from ppl_vae.training.recipe import Recipe
from ppl_vae.training.step import accumulated, make_loss, make_step, pooled
from ppl_vae.vae import VAE

START_VALUES = 2**20
MOST_START_ROWS_OF_A_SOURCE = 4096


def start_state(
    vae: VAE, data: Admitted, rule: Optimizer, recipe: Recipe, team: Team, simulated: bool
) -> State:
    """The VAE's present weights, after its `start`; in a team, those of the first process."""
    store = vae.runtime.store
    if recipe.first_step == 0 and not simulated:
        count = min(len(data), max(1, START_VALUES // data.layout.drawn_per_example))
        source = source_of(data.columns)
        count = min(count, MOST_START_ROWS_OF_A_SOURCE) if source and source.runs_code else count
        rows = spread(data.columns, count)
        if source:
            data.check_rows(take(data.columns, rows), rows, Extremes())
        vae.start(data.batch(rows, recipe.seed))
    if team.size > 1:
        store.assign(
            team.broadcast(vae.ppl.to_numpy(store.weights | store.buffers | store.constants))
        )
    return fresh_state(vae, rule, recipe)


def fresh_state(vae: VAE, rule: Optimizer, recipe: Recipe) -> State:
    ppl, store = vae.ppl, vae.runtime.store
    weights = store.weights
    return State(
        weights,
        store.buffers,
        {
            group: rule.init({n: weights[n] for n in names})
            for group, names in recipe.groups.items()
        },
        {name: ppl.stop_gradient(x) * 1 for name, x in weights.items()} if recipe.average else {},
        ppl.asarray(np.array(recipe.first_step), store.device),
        recipe.seed,
    )


def make_engine(
    data: Admitted, rule: Optimizer, recipe: Recipe, state: State, team: Team, effort: Effort
) -> Engine:
    ppl, batches = data.runtime.ppl, recipe.batches

    def step_from(gradient: Gradient) -> Step:
        whole = pooled(ppl, accumulated(ppl, gradient, batches.accumulate), team)
        return make_step(ppl, whole, rule, recipe)

    loss = make_loss(data, recipe, team.replicas)
    return ppl.engine(loss, step_from, state, data.runtime.sources, effort, team, batches.part)
