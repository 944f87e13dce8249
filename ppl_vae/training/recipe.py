"""What a run is to do: the caller's options, completed by the family's defaults."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ppl_vae.backends.reachable import switched
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.ownership import SIDES
from ppl_vae.core.programs import PRECISIONS
from ppl_vae.core.runtime import derive_seed
from ppl_vae.errors import ProgramError, require_choice, require_count
from ppl_vae.objectives import ELBO, Objective
from ppl_vae.training.batches import Batches
from ppl_vae.training.plans import DEFAULT_RATE, Rates, read_schedule
from ppl_vae.vae import VAE

MOST_STEPS = 10**9
MOST_ACCUMULATED = 4096


@dataclass(frozen=True)
class Options:
    """The arguments of `fit` that decide its result."""

    epochs: int | None
    steps: int | None
    batch_size: int | None
    accumulate: int
    lr: Any
    schedule: str | None
    optimizer: Any
    average: float | None
    clip: float | None
    patience: int | None
    seed: int
    precision: str

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, PRECISIONS)
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("Give the length of the run as either epochs= or steps=.")
        for name in ("epochs", "steps", "batch_size", "accumulate", "patience", "seed"):
            if getattr(self, name) is not None or name == "accumulate":
                count = require_count(name, getattr(self, name), least=int(name != "seed"))
                object.__setattr__(self, name, count)
        if self.accumulate > MOST_ACCUMULATED:
            raise ValueError(f"accumulate is limited to {MOST_ACCUMULATED}. Use larger batches.")
        if self.optimizer is not None and (self.lr is not None or self.schedule is not None):
            raise ValueError("An optimizer brings its own rate. Leave lr= and schedule= out.")
        if self.average is not None and not 0 <= self.average < 1:
            raise ValueError(
                f"average must lie between 0 and 1, such as 0.999, not {self.average!r}."
            )
        if self.clip is not None and not 0 <= self.clip < math.inf:
            raise ValueError(f"clip must be a finite norm, or 0 for none, not {self.clip!r}.")

    def rows_needed(self, own_batch_size: int) -> float:
        return (self.steps or math.inf) * (self.batch_size or own_batch_size) * self.accumulate


@dataclass(frozen=True)
class Recipe:
    objective: Objective
    batches: Batches
    steps: int
    first_step: int
    """The steps that the VAE had taken before this run."""
    seed: int
    groups: dict[str, tuple[str, ...]]
    """The weights that share a rate and an optimizer state."""
    frozen: tuple[str, ...]
    rates: list[Rates]
    average: float | None
    clip: float | None
    patience: int | None
    precision: str
    facts: dict[str, Any]
    """What a resumed run must have in common with the one that was saved, as JSON."""


def make_recipe(
    vae: VAE,
    data: Admitted,
    batches: Batches,
    objective: Objective | None,
    options: Options,
    first_step: int,
    kept: dict[str, Any],
) -> Recipe:
    """`kept` are the defaults that a resumed run started under."""
    steps = options.steps or (options.epochs or 0) * batches.per_epoch
    if steps > MOST_STEPS:
        raise ValueError(f"{steps} steps exceed the limit of {MOST_STEPS} a call. Train in parts.")
    defaults = vae.fit_defaults(steps, first_step) | kept
    chosen = objective or defaults.get("objective", ELBO())
    average = defaults.get("average") if options.average is None else options.average
    clip = defaults.get("clip") if options.clip is None else options.clip
    with switched([(data.runtime, "steps_trained", first_step)]):
        prepared = chosen.prepared(data, steps, batches.part)
    groups, lrs = _groups(prepared, data, options.lr)
    groups = {g: tuple(n for n in groups[g] if not n.startswith(vae.frozen)) for g in groups}
    lrs = [lr for lr, names in zip(lrs, groups.values(), strict=True) if names]
    groups = {group: names for group, names in groups.items() if names}
    if not groups:
        raise ProgramError("All of the weights that this run would train are frozen.")
    peak = defaults.get("lr", DEFAULT_RATE)
    rates = [read_schedule(lr, options.schedule, steps, peak) for lr in lrs]
    facts = {
        "the data's length": batches.examples if batches.whole else None,
        "the data's checksum": batches.fingerprint,
        "the rows of a step": batches.rows,
        "objective": _label(chosen),
        "optimizer": None if options.optimizer is None else type(options.optimizer).__name__,
        "lr": None if options.optimizer is not None else [rate.label for rate in rates],
        "average": float(average or 0),
        "clip": float(clip or 0),
        "early stopping": options.patience is not None,
        "seed": options.seed,
        "precision": options.precision,
    }
    seed = derive_seed(options.seed, first_step)
    return Recipe(
        prepared, batches, steps, first_step, seed, groups, vae.frozen, rates, average, clip,
        options.patience, options.precision, facts,
    )  # fmt: skip


def _label(objective: Any) -> str:
    """Without default settings, so that a release may add one and still resume older runs."""
    fields = dataclasses.fields(objective) if dataclasses.is_dataclass(objective) else ()
    settings = ((field, getattr(objective, field.name)) for field in fields if field.repr)
    shown = ", ".join(f"{f.name}={value!r}" for f, value in settings if value != f.default)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", f"{type(objective).__name__}({shown})")


def _groups(
    objective: Objective, data: Admitted, lr: Any
) -> tuple[dict[str, tuple[str, ...]], list[Any]]:
    """The weights that are updated together, and each group's rate."""
    groups = objective.groups()
    if not isinstance(lr, Mapping):
        groups = groups or {"all": tuple(data.runtime.store.weights)}
        return groups, [lr] * len(groups)
    if set(lr) != set(SIDES):
        raise ValueError(f"A dictionary of rates needs the keys {SIDES}, not {tuple(lr)}.")
    if groups is None:
        owners = data.ownership()._asdict()
        groups = {side: owners[side] for side in SIDES if owners[side]}
    return groups, [lr[side] for side in groups]
