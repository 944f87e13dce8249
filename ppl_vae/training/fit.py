"""`fit`: from a VAE and data to trained weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ppl_vae.backends import Batch
from ppl_vae.backends.protocol import State
from ppl_vae.backends.site import RECORD
from ppl_vae.core import sampling
from ppl_vae.core.admitted import Admitted, spread
from ppl_vae.core.ownership import SIDES
from ppl_vae.core.programs import Programs
from ppl_vae.core.runtime import derive_seed
from ppl_vae.core.table import tabulate
from ppl_vae.errors import DataError, ProgramError, require_count
from ppl_vae.objectives import Objective
from ppl_vae.objectives.stock import as_objective
from ppl_vae.training.history import History
from ppl_vae.training.loop import Loop, joined
from ppl_vae.training.plans import DEFAULT_RATE, Planner, read_schedule
from ppl_vae.training.step import make_loss, make_step
from ppl_vae.vae import VAE

Rate = float | Callable[[int], float]
MOST_STEPS = 10**9
START_VALUES = 2**20


def fit(
    vae: VAE,
    data: Any,
    objective: Any = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    lr: Rate | Mapping[str, Rate] | None = None,
    schedule: str | None = None,
    optimizer: Any = None,
    average: float | None = None,
    clip: float | None = None,
    validation: Any = None,
    device: str | None = None,
    seed: int | None = None,
    fast: bool = True,
    progress: bool = True,
) -> History:
    """Train a VAE in place, from its present weights.

    Args:
        data: an array with one example a row, or a tuple of them for several arguments.
            `pv.EMVAE(phases="E")` learns from dreams alone, and also takes None.
        objective: `pv.ELBO()` (the default), `pv.IWAE`, `pv.EMVAE` or a back end's own ELBO.
        epochs, steps: the length of the run; give one of them.
        lr: Adam's rate: a number, a function of the step, or a dictionary of either for
            "generator" and "encoder". Without it, the rate follows a cosine from 2e-3.
        schedule: "constant", or "cosine" with `lr` as its peak.
        optimizer: one of the back end's own, in place of Adam and `lr`.
        average: a decay such as 0.999; the VAE ends with that running mean of its weights.
        clip: the largest norm of a step's gradient. A family may bring its own `objective`,
            peak rate, `average` and `clip`; 0 turns the last two off.
        validation: held-out data, scored after each epoch.
        device: "cpu" or "cuda"; by default the GPU, if there is one.
        seed: by default it follows from the VAE's seed and the steps that it has taken.
        fast: False runs the programs in Python on each step, for debugging.
    """
    if not isinstance(vae, VAE):
        raise TypeError("fit takes a VAE. Wrap your programs: pv.VAE(model, guide, backend=...).")
    if (epochs is None) == (steps is None):
        raise ValueError("Give the length of the run as either epochs= or steps=.")
    if optimizer is not None and (lr is not None or schedule is not None):
        raise ValueError("An optimizer brings its own rate. Leave lr= and schedule= out.")
    if average is not None and not 0 <= average < 1:
        raise ValueError(f"average must lie between 0 and 1, such as 0.999, not {average!r}.")
    if clip is not None and not 0 <= clip < math.inf:
        raise ValueError(f"clip must be a finite norm, or 0 for none, not {clip!r}.")
    runtime, ppl, store = vae.runtime, vae.ppl, vae.runtime.store
    rule = ppl.optimizer(optimizer)
    first_step = runtime.steps_trained
    seed = derive_seed(require_count("seed", runtime.seed if seed is None else seed, 0), first_step)

    batch_size = require_count("batch_size", batch_size)
    chosen, simulated = as_objective(ppl, objective), data is None
    if simulated:
        data = _stand_in(vae, chosen, batch_size)
    role = "training" if chosen.takes_shortcuts else "unabridged"
    train = vae.initialize(data).to(device).runtime.admit(data, role)
    held_out = None if validation is None else runtime.admit(validation, "held out")
    for part, scoring in ((train, False), (held_out, True)):
        if part:
            if scoring or not simulated:
                part.check_values()
            part.check_coupling(scoring)
    if not store.weights:
        raise ProgramError("The programs have no weights to train. Declare a param or a module.")
    batch_size = min(batch_size, len(train))
    per_epoch = math.ceil(len(train) / batch_size)
    steps = (
        require_count("steps", steps)
        if epochs is None
        else require_count("epochs", epochs) * per_epoch
    )
    if steps > MOST_STEPS:
        raise ValueError(f"{steps} steps exceed the limit of {MOST_STEPS} a call. Train in parts.")
    defaults = vae.fit_defaults(steps, first_step)
    chosen = defaults.get("objective", chosen) if objective is None else chosen
    average = defaults.get("average") if average is None else average
    clip = defaults.get("clip") if clip is None else clip
    peak = defaults.get("lr", DEFAULT_RATE)
    objective = chosen.prepared(train, steps, batch_size)
    if first_step == 0 and not simulated:
        rows = min(len(train), max(1, START_VALUES // train.layout.drawn_per_example))
        vae.start(train.batch(spread(train.columns, rows), seed))

    groups, rates = _groups(objective, train, lr)
    planner = Planner(
        len(train), batch_size, [read_schedule(rate, schedule, steps, peak) for rate in rates], seed
    )
    weights = store.weights
    state = State(
        weights,
        store.buffers,
        {group: rule.init({name: weights[name] for name in groups[group]}) for group in groups},
        {name: ppl.stop_gradient(x) * 1 for name, x in weights.items()} if average else {},
        ppl.asarray(np.array(first_step), store.device),
        seed,
    )
    engine = ppl.engine(
        make_loss(train, objective, batch_size),
        lambda gradient: make_step(gradient, objective, rule, groups, average, clip, first_step),
        state,
        runtime.place(train.columns),
        runtime.sources,
        fast,
    )

    loop, parts, scores, done = Loop(ppl, engine), [], [], 0
    where = ppl.describe(store.device)
    bar = tqdm(total=steps, desc=f"fit on {where}", unit="step", disable=not progress)
    try:
        while done < steps:
            pause = (done // per_epoch + 1) * per_epoch if held_out else steps
            stop = min(steps, pause, done + max(1, min(engine.chunk, 2**22 // batch_size)))
            parts.append(
                loop.advance(planner.plan(done, stop), done, lambda n: bar.update(n - bar.n))
            )
            done = stop
            if held_out and done in (pause, steps):
                scores.append(_held_out_elbo(held_out, engine.state, batch_size, seed))
            shown = {"loss": f"{parts[-1]['loss'][-per_epoch:].mean():.2f}"}
            bar.set_postfix(
                shown | ({"held_out_elbo": f"{scores[-1]:.2f}"} if scores else {}), False
            )
            bar.update(done - bar.n)
    finally:  # also after Ctrl-C or an error: the engine is then at its last good state
        bar.close()
        state = engine.state
        store.assign((state.averages or state.weights) | state.buffers)
        runtime.steps_trained = int(state.counter)
    metrics = joined(parts)
    names = [site.name for site in train.layout.sites() if f"kl/{site.name}" in metrics]
    kl = {name: metrics[f"kl/{name}"] for name in names}
    return History(
        metrics["loss"],
        metrics["reconstruction"],
        kl,
        per_epoch,
        where,
        engine.mode,
        np.array(scores),
        {name.removeprefix(RECORD): x for name, x in metrics.items() if name.startswith(RECORD)},
    )


def _stand_in(vae: VAE, objective: Objective, rows: int) -> Any:
    if objective.needs_data:
        raise DataError('The data is None. Only pv.EMVAE(phases="E") trains without any.')
    blank = vae.runtime.admit(vae.runtime.stand_in("Training without data"), "training")
    return sampling.template(blank, "fit", real=False, rows=rows).columns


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


def _elbo(programs: Programs, batch: Batch) -> Any:
    return tabulate(programs, batch, 1).log_weights[0]


def _held_out_elbo(data: Admitted, state: State, batch_size: int, seed: int) -> float:
    """The same noise each time, so that epochs differ by their weights alone."""
    call, at = data.compiled(_elbo), (state.averages or state.weights, state.buffers)
    summed = 0.0
    for rows, batch in data.chunks(min(4 * batch_size, len(data)), seed):
        elbo = call(derive_seed(seed, rows.start), batch, at=at)
        summed += elbo[: rows.stop - rows.start].sum(dtype=np.float64)
    return summed / len(data)
