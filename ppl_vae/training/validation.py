"""The held-out ELBO after each epoch, and stopping early by it."""

from typing import Any

import numpy as np

from ppl_vae.backends import Batch
from ppl_vae.backends.protocol import State
from ppl_vae.backends.team import Team
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.programs import Programs
from ppl_vae.core.runtime import derive_seed
from ppl_vae.core.table import tabulate
from ppl_vae.training.recipe import Recipe


def _elbo(programs: Programs, batch: Batch) -> Any:
    return tabulate(programs, batch, 1).log_weights[0]


class Validation:
    def __init__(self, data: Admitted | None, recipe: Recipe, team: Team) -> None:
        self.data, self.recipe, self.team = data, recipe, team
        self.scores: dict[int, float] = {}
        """By the number of steps done."""
        self.best_step: int | None = None
        self.best: dict[str, np.ndarray] = {}
        """The weights and buffers at `best_step`."""

    def visit(self, done: int, state: State) -> float | None:
        """Score the state, if an epoch or the run has just ended."""
        recipe = self.recipe
        due = done == recipe.steps or done % recipe.batches.per_epoch == 0
        if self.data is None or not (due and done) or done in self.scores:
            return None
        weights = state.averages or state.weights
        score = self.elbo(self.data, (weights, state.buffers))
        warm = recipe.first_step + done >= recipe.objective.warmup
        best = -np.inf if self.best_step is None else self.scores[self.best_step]
        if recipe.patience and warm and score > best:
            arrays = self.data.runtime.ppl.to_numpy(weights | state.buffers)
            self.best, self.best_step, self.scores[done] = arrays, done, score
        self.scores[done] = score
        return score

    @property
    def exhausted(self) -> bool:
        if self.best_step is None or self.recipe.patience is None:
            return False
        epochs = (next(reversed(self.scores)) - self.best_step) // self.recipe.batches.per_epoch
        return epochs >= self.recipe.patience

    def elbo(self, data: Admitted, at: Any) -> float:
        """The same noise each time, so that epochs differ by their weights alone."""
        call, seed, summed = data.compiled(_elbo), self.recipe.seed, 0.0
        for rows, batch in data.chunks(min(4 * self.recipe.batches.part, len(data)), seed):
            elbo = call(derive_seed(seed, rows.start), batch, at=at)
            summed += elbo[: rows.stop - rows.start].sum(dtype=np.float64)
        summed, count = self.team.gather([summed, len(data)]).sum(axis=0)
        return float(summed / count)
