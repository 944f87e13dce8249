"""Keeping the whole state of a run in a checkpoint, and going on from it."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from ppl_vae import checkpoint
from ppl_vae.backends.protocol import Exported, Optimizer, State
from ppl_vae.backends.team import Team
from ppl_vae.core.admitted import Admitted
from ppl_vae.data import source_of
from ppl_vae.errors import CheckpointError, require_count
from ppl_vae.objectives import ELBO
from ppl_vae.training.batches import fingerprint
from ppl_vae.training.loop import Loop, joined
from ppl_vae.training.plans import DEFAULT_RATE
from ppl_vae.training.recipe import Recipe
from ppl_vae.training.start import fresh_state
from ppl_vae.training.validation import Validation
from ppl_vae.vae import VAE

SECONDS_BETWEEN_SAVES = 60
MOST_TIME_SPENT_SAVING = 0.05
ELSEWHERE = "To train on from its weights, load them, and give fit a new checkpoint folder."


class Keeper:
    """Noise, rates and the place in the data all follow from the seed and the number of steps."""

    def __init__(self, folder: Path | None, every: int | None) -> None:
        if folder is None and every is not None:
            raise ValueError("checkpoint_every= needs a folder. Pass checkpoint= too.")
        self.folder = folder
        self.every = None if every is None else require_count("checkpoint_every", every)
        self.arrays: dict[str, np.ndarray] = {}
        self.notes: dict[str, Any] = {}
        self.next_save = 0.0
        manifest = folder and checkpoint.existing(folder)
        if folder and manifest:
            if "run_sha256" not in manifest:
                raise CheckpointError(f"{folder} holds a saved VAE, and no run. {ELSEWHERE}")
            self.arrays, _ = checkpoint.read(folder, (), "run")
            self.notes = json.loads(self.arrays.pop("notes").tobytes())
            if self.notes["done"] == 0:  # nothing would be lost, so any run may take its place
                self.arrays, self.notes = {}, {}

    def first_step(self, steps_trained: int) -> int:
        return self.notes.get("first_step", steps_trained)

    def defaults(self) -> dict[str, Any]:
        """A run on the general defaults keeps them, though its family has since gained its own."""
        facts, kept = self.notes.get("facts", {}), dict[str, Any]()
        if facts.get("objective in fit") == "ELBO()":
            kept["objective"] = ELBO()
        if f"a cosine from {DEFAULT_RATE} " in str(facts.get("lr in fit")):
            kept["lr"] = DEFAULT_RATE
        return kept

    def require_same_run(
        self, vae: VAE, recipe: Recipe, held_out: Admitted | None, team: Team
    ) -> None:
        description = vae.description()
        ours = {key: description[key] for key in ("family", "backend")}
        ours |= vae.settings()
        validated, source = held_out is not None, held_out and source_of(held_out.columns)
        if held_out is not None and team.size == 1:  # users' code may give other rows each time
            checksum = 0 if source and source.runs_code else fingerprint(held_out)
            ours["the length and checksum of validation="] = [len(held_out), checksum]
        self.facts = ours | {f"{key} in fit": value for key, value in recipe.facts.items()}
        for key, theirs in self.notes.get("facts", {}).items():
            if self.facts.get(key, theirs) != theirs:
                raise CheckpointError(
                    f"{self.folder} holds another run: {key} is {theirs!r:.200} there, and "
                    f"{self.facts[key]!r:.200} here. Repeat that call to resume it. {ELSEWHERE}"
                )
        if self.notes.get("done", 0) > recipe.steps:
            raise CheckpointError(
                f"The run in {self.folder} has taken {self.notes['done']} steps, more than the "
                f"{recipe.steps} asked for. Load it, or ask for more."
            )
        agreed = team.gather([self.notes.get("done", -1), recipe.steps, recipe.seed, validated])
        if (agreed != agreed[0]).any():
            raise CheckpointError(
                "The processes differ in their checkpoint, length, seed or validation. Give all of "
                "them the same arguments, and a checkpoint folder that all of them can read."
            )

    def section(self, name: str) -> dict[str, np.ndarray]:
        pairs = (key.partition("/") for key in self.arrays)
        return {key: self.arrays[f"{name}/{key}"] for part, _, key in pairs if part == name}

    def resume(self, vae: VAE, rule: Optimizer, recipe: Recipe) -> State | None:
        if not (self.folder and self.notes):
            return None
        ppl, store = vae.ppl, vae.runtime.store
        trained = {group: list(names) for group, names in recipe.groups.items()}
        if trained != self.notes["groups"]:
            raise CheckpointError(f"The run in {self.folder} trains other weights. {ELSEWHERE}")
        vae.load_weights(self.folder)
        optimizer = {}
        for group, fresh in fresh_state(vae, rule, recipe).optimizer.items():
            arrays = self.section(f"optimizer {group}")
            ordered = [arrays[str(index)] for index in range(len(arrays))]
            try:
                optimizer[group] = rule.revive(fresh, Exported(self.notes["forms"][group], ordered))
            except ValueError as error:
                raise CheckpointError(
                    f"The run in {self.folder} has another optimizer. {ELSEWHERE}"
                ) from error
        store.assign(self.section("state"))
        averages = {name: ppl.asarray(x, store.device) for name, x in self.section("mean").items()}
        counter = ppl.asarray(np.array(recipe.first_step + self.notes["done"]), store.device)
        return State(store.weights, store.buffers, optimizer, averages, counter, recipe.seed)

    def recall(self, loop: Loop, validation: Validation) -> None:
        if metrics := self.section("history"):
            loop.record(metrics)
            loop.skips_in_a_row = self.notes["skips_in_a_row"]
            validation.scores = dict(self.notes["scores"])
            validation.best_step, validation.best = self.notes["best_step"], self.section("best")
        self.arrays = {}

    def due(self, done: int) -> bool:
        if self.every:
            return done % self.every == 0
        return time.monotonic() >= self.next_save

    def save(
        self, vae: VAE, recipe: Recipe, loop: Loop, validation: Validation, outcome: dict[str, Any]
    ) -> None:
        """`outcome` holds the weights and buffers that the VAE would have if the run ended now."""
        mark = [loop.done, len(validation.scores)]
        if self.folder is None or vae.runtime.rank or self.notes.get("mark") == mark:
            return
        started, ppl, state = time.monotonic(), vae.ppl, loop.engine.state
        exported = {group: loop.rule.export(own) for group, own in state.optimizer.items()}
        notes = {
            "facts": self.facts,
            "groups": recipe.groups,
            "forms": {group: own.form for group, own in exported.items()},
            "first_step": recipe.first_step,
            "done": loop.done,
            "skips_in_a_row": loop.skips_in_a_row,
            "scores": list(validation.scores.items()),
            "best_step": validation.best_step,
            "mode": loop.engine.mode,
            "mark": mark,
        }
        sections: dict[str, dict[Any, Any]] = {
            "state": ppl.to_numpy(state.weights | state.buffers),
            "mean": ppl.to_numpy(state.averages),
            "best": validation.best,
            "history": joined(loop.parts) if loop.parts else {},
        } | {f"optimizer {group}": dict(enumerate(own.arrays)) for group, own in exported.items()}
        run = {f"{name}/{key}": x for name, part in sections.items() for key, x in part.items()}
        run["notes"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        weights = ppl.to_numpy(outcome | vae.runtime.store.constants)
        unfinished = loop.done < recipe.steps and not validation.exhausted
        checkpoint.write(
            self.folder, vae.description() | {"unfinished": unfinished}, weights=weights, run=run
        )
        self.notes, now = notes, time.monotonic()
        self.next_save = now + max(SECONDS_BETWEEN_SAVES, (now - started) / MOST_TIME_SPENT_SAVING)
