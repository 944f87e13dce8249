"""A run: stretches of steps, and what happens between them."""

import warnings
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ppl_vae.backends.site import RECORD
from ppl_vae.backends.team import Team
from ppl_vae.core.admitted import Admitted
from ppl_vae.training.callbacks import Callback, Progress
from ppl_vae.training.history import History
from ppl_vae.training.loop import Loop, Metrics, joined
from ppl_vae.training.recipe import Recipe
from ppl_vae.training.resuming import Keeper
from ppl_vae.training.supply import make_supply
from ppl_vae.training.validation import Validation
from ppl_vae.vae import VAE


class Run:
    def __init__(
        self,
        vae: VAE,
        data: Admitted,
        recipe: Recipe,
        loop: Loop,
        team: Team,
        validation: Validation,
        keeper: Keeper,
        callbacks: list[Callback],
    ) -> None:
        self.vae, self.data, self.recipe, self.loop, self.team = vae, data, recipe, loop, team
        self.validation, self.keeper, self.callbacks = validation, keeper, callbacks
        keeper.recall(loop, validation)
        self.resumed_at, self.stopped = loop.done, False
        self.pauses = [recipe.steps, *([keeper.every] if keeper.every else [])]
        if team.any(bool(callbacks)) or validation.data is not None:
            self.pauses.append(recipe.batches.per_epoch)
        self.supply = make_supply(data, recipe, loop.engine, team, min(self.pauses))
        self.where = vae.ppl.describe(vae.runtime.store.device)
        self.where += f" x {team.replicas}" if team.replicas > 1 else ""

    @property
    def over(self) -> bool:
        return self.loop.done == self.recipe.steps or self.stopped or self.validation.exhausted

    def finish(self, progress: bool) -> History:
        loop = self.loop
        if self.over and self.team.rank == 0:
            warnings.warn(
                f"The run in {self.keeper.folder} is finished, so its weights are restored and no "
                "step is taken. To train on, give fit a new checkpoint folder.",
                stacklevel=3,
            )
        bar = tqdm(
            desc=f"fit on {self.where}", total=self.recipe.steps, initial=loop.done, unit="step",
            disable=not progress or self.team.rank > 0,
        )  # fmt: skip
        try:
            self.pause(len(loop.parts))
            while not self.over:
                self.stretch(bar)
        finally:  # also after Ctrl-C or an error: the engine is then at its last good state
            bar.close()
            self.supply.close()
            self.leave()
        self.team.any(False)  # so that no process goes on before the checkpoint is written
        return self.history(joined(loop.parts))

    def stop_after(self, done: int) -> int:
        ends = [(done // every + 1) * every for every in self.pauses]
        return min(done + self.supply.longest, self.recipe.steps, *ends)

    def stretch(self, bar: tqdm) -> None:
        loop, start, known = self.loop, self.loop.done, len(self.loop.parts)
        stop = self.stop_after(start)

        def tick(steps: int) -> None:
            bar.update(start + steps - bar.n)
            self.supply.read_ahead(steps)

        loop.advance(self.supply.stretch(start, stop, self.stop_after(stop)), tick)
        self.pause(known)
        shown = {"loss": f"{loop.parts[-1]['loss'][-self.recipe.batches.per_epoch :].mean():.2f}"}
        if scores := self.validation.scores:
            shown["held_out_elbo"] = f"{next(reversed(scores.values())):.2f}"
        bar.set_postfix(shown, refresh=False)
        bar.update(stop - bar.n)

    def pause(self, known: int) -> None:
        """Score, save and report; `known` parts of the history have been reported before."""
        loop, runtime = self.loop, self.vae.runtime
        runtime.steps_trained = self.recipe.first_step + loop.done
        score = self.validation.visit(loop.done, loop.engine.state)
        if self.keeper.due(loop.done):
            self.save()
        if self.callbacks and self.team.rank == 0 and loop.parts[known:]:
            state = loop.engine.state
            runtime.store.assign(state.weights | state.buffers)
            recent = self.history(joined(loop.parts[known:]), whole=False)
            report = Progress(self.vae, loop.done, self.recipe.steps, recent, score)
            for callback in self.callbacks:
                callback(report)
            self.stopped = report.stopping
        self.stopped = self.team.any(self.stopped)

    def outcome(self) -> dict[str, Any]:
        state = self.loop.engine.state
        return self.validation.best or (state.averages or state.weights) | state.buffers

    def save(self) -> None:
        self.keeper.save(self.vae, self.recipe, self.loop, self.validation, self.outcome())

    def leave(self) -> None:
        runtime = self.vae.runtime
        runtime.steps_trained = int(self.loop.engine.state.counter)
        try:
            # An interrupt may have fallen between a stretch and its record.
            if runtime.steps_trained == self.recipe.first_step + self.loop.done:
                self.save()
        finally:
            runtime.store.assign(self.outcome())

    def history(self, metrics: Metrics, whole: bool = True) -> History:
        def of_kind(prefix: str) -> Metrics:
            return {n.removeprefix(prefix): x for n, x in metrics.items() if n.startswith(prefix)}

        kl, scores = of_kind("kl/"), self.validation.scores if whole else {}
        untaken = self.loop.done == self.resumed_at
        return History(
            metrics["loss"],
            np.sum([0 * metrics["loss"], *of_kind("observed/").values()], axis=0),
            {site.name: kl[site.name] for site in self.data.layout.sites() if site.name in kl},
            self.recipe.batches.per_epoch,
            self.where,
            self.keeper.notes["mode"] if untaken else self.loop.engine.mode,
            np.array(list(scores.values())),
            of_kind(RECORD),
            np.array(list(scores), int),
            self.validation.best_step,
            self.resumed_at,
            self.loop.done < self.recipe.steps and self.over,
            self.team.rank,
        )
