"""`fit`: from a VAE and data to trained weights."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ppl_vae.backends.protocol import Effort
from ppl_vae.backends.team import Team
from ppl_vae.core import sampling
from ppl_vae.core.admitted import Admitted
from ppl_vae.data import source_of
from ppl_vae.data.frames import Names
from ppl_vae.errors import DataError, ProgramError, require_choice
from ppl_vae.objectives import Objective
from ppl_vae.objectives.stock import as_objective
from ppl_vae.training.batches import BATCH_SIZE, divide
from ppl_vae.training.callbacks import Callback
from ppl_vae.training.history import History
from ppl_vae.training.loop import Loop
from ppl_vae.training.recipe import Options, make_recipe
from ppl_vae.training.resuming import Keeper
from ppl_vae.training.run import Run
from ppl_vae.training.start import make_engine, start_state
from ppl_vae.training.validation import Validation
from ppl_vae.vae import VAE

Rate = float | Callable[[int], float]


def fit(
    vae: VAE,
    data: Any,
    objective: Any = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    accumulate: int = 1,
    lr: Rate | Mapping[str, Rate] | None = None,
    schedule: str | None = None,
    optimizer: Any = None,
    average: float | None = None,
    clip: float | None = None,
    validation: Any = None,
    patience: int | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    device: str | None = None,
    distributed: bool = True,
    seed: int | None = None,
    precision: str = "float32",
    fast: bool = True,
    fuse: bool | None = None,
    progress: bool = True,
) -> History:
    """Train a VAE in place, from its present weights or from where its checkpoint left off.

    Args:
        data: an array with one example a row, a tuple of them for several arguments, a dataset,
            or a source of batches. `pv.EMVAE(phases="E")` learns from dreams, and also takes None.
        objective: `pv.ELBO()` (the default), `pv.IWAE`, `pv.EMVAE` or a back end's own ELBO.
        epochs: the length of the run, in passes over the data.
        steps: that length in steps, in place of `epochs`.
        batch_size: the rows of a batch, over all devices: 128, or as a source's own batches.
        accumulate: the number of batches whose mean gradient makes one step.
        lr: Adam's rate: a number, a function of the step, or a dictionary of either for
            "generator" and "encoder". Without it, the rate follows a cosine from 2e-3.
        schedule: "constant", or "cosine" with `lr` as its peak.
        optimizer: one of the back end's own, in place of Adam and `lr`.
        average: a decay such as 0.999; the VAE ends with that running mean of its weights.
        clip: the largest norm of a step's gradient. A family may bring its own `objective`,
            peak rate, `average` and `clip`; 0 turns the last two off.
        validation: held-out data, scored after each epoch.
        patience: stop after this many epochs without a better held-out ELBO, counted once the
            objective's warm-up is over. The VAE ends with the best weights.
        callbacks: functions of a `training.Progress`, such as `training.TensorBoard(folder)`.
        checkpoint: a folder that keeps the whole state of the run. The same call resumes from it.
        checkpoint_every: the steps between checkpoints; by default about a minute's.
        device: "cpu" or "cuda"; by default the GPU, if there is one. "all" takes each of jax's.
        distributed: train together with the other processes of torchrun or jax.distributed.
        seed: by default it follows from the VAE's seed and the steps that it has taken.
        precision: "bf16" runs the networks' products in bfloat16. Weights, draws, densities and
            all scores stay as they are.
        fast: False runs the programs in Python on each step, for debugging.
        fuse: on Pyro, whether inductor compiles the step; by default, in a long run on a GPU.
    """
    if not isinstance(vae, VAE):
        raise TypeError("fit takes a VAE. Wrap your programs: pv.VAE(model, guide, backend=...).")
    options = Options(
        epochs, steps, batch_size, accumulate, lr, schedule, optimizer, average, clip, patience,
        vae.runtime.seed if seed is None else seed, precision,
    )  # fmt: skip
    require_choice("fuse", fuse, [None, True, False])
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks)):
        raise TypeError("Each callback must be a function of one argument, the run's progress.")
    if patience is not None and validation is None:
        raise ValueError("patience= watches the held-out ELBO. Pass validation= too.")
    keeper = Keeper(None if checkpoint is None else Path(checkpoint), checkpoint_every)
    runtime, rule = vae.runtime, vae.ppl.optimizer(optimizer)
    named = None if objective is None else as_objective(vae.ppl, objective)

    names = dict(runtime.column_names)  # the VAE keeps new ones only if the run starts
    chosen = as_objective(vae.ppl, named)
    train, team = _admit(vae, data, names, chosen, options, device, distributed)
    batches = divide(
        train, team, options.batch_size, options.accumulate, checked=checkpoint is not None
    )
    if patience is not None and not batches.whole:
        raise ValueError("patience= counts epochs, and steps= ends before the stream's first one.")
    first_step = keeper.first_step(runtime.steps_trained)
    recipe = make_recipe(vae, train, batches, named, options, first_step, keeper.defaults())
    held_out = None if validation is None else _admit_held_out(vae, validation, names)
    keeper.require_same_run(vae, recipe, held_out, team)

    state = keeper.resume(vae, rule, recipe)
    if state is None:
        state = start_state(vae, train, rule, recipe, team, simulated=data is None)
    runtime.column_names, runtime.rank = names, team.rank
    effort = Effort(fast, fuse, recipe.steps * batches.accumulate, first_step + recipe.steps)
    loop = Loop(vae.ppl, make_engine(train, rule, recipe, state, team, effort), rule)
    scores = Validation(held_out, recipe, team)
    return Run(vae, train, recipe, loop, team, scores, keeper, callbacks).finish(progress)


def _admit(
    vae: VAE,
    data: Any,
    names: Names,
    objective: Objective,
    options: Options,
    device: str | None,
    together: bool,
) -> tuple[Admitted, Team]:
    runtime = vae.runtime
    given = _stand_in(vae, objective, options.batch_size or BATCH_SIZE) if data is None else data
    columns, _ = runtime.read(given, options.rows_needed, names)
    runtime.examine(columns, "training")  # finds the weights, which then move
    team = vae.ppl.join(runtime.store, device, together)
    train = runtime.examine(columns, "training" if objective.takes_shortcuts else "unabridged")
    if data is not None and source_of(columns) is None:  # a source is checked as it is read
        train.check_values()
    train.check_coupling(scoring=False)
    if not runtime.store.weights:
        raise ProgramError("The programs have no weights to train. Declare a param or a module.")
    return train, team


def _admit_held_out(vae: VAE, data: Any, names: Names) -> Admitted:
    runtime = vae.runtime
    held_out = runtime.examine(runtime.read(data, None, dict(names))[0], "held out")
    held_out.check_values()
    held_out.check_coupling(scoring=True)
    return held_out


def _stand_in(vae: VAE, objective: Objective, rows: int) -> Any:
    if objective.needs_data:
        raise DataError('The data is None. Only pv.EMVAE(phases="E") trains without any.')
    blank = vae.runtime.admit(vae.runtime.stand_in("Training without data"), "training")
    return sampling.template(blank, "fit", real=False, rows=rows).columns
