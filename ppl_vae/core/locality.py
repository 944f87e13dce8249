"""A numerical test that enumeration is exact: no term mixes the positions of a plate."""

from dataclasses import replace

import numpy as np

from ppl_vae.backends import Arrays, Batch
from ppl_vae.core.enumeration import joint_states, run_states
from ppl_vae.core.programs import Programs, Run
from ppl_vae.errors import ProgramError

TRIALS = 3


def measure_mixing(
    programs: Programs, batch_shapes: tuple[tuple[int, ...], ...], batch: Batch
) -> Arrays:
    """Give each position a random state, and see which terms then differ from the enumerated ones.

    Each trial varies one site, and is named for it.
    """
    programs = replace(programs.jostled(), subsamples=programs.draw_subsamples(batch))
    xp, rng = programs.ppl.xp, np.random.default_rng(0)
    joint, marked = joint_states(programs.marked), programs.marked
    count, varied = len(joint[marked[0].name]), [mark.name for mark in marked] * TRIALS
    shapes = dict(zip(joint, batch_shapes, strict=True))
    numbers = {}
    for mark in marked:
        shape, states = shapes[mark.name], len(mark.states)
        uniform = [*joint[mark.name], *rng.integers(states, size=len(varied))]
        numbers[mark.name] = np.stack([np.full(shape, number) for number in uniform])
        for trial in (trial for trial, name in enumerate(varied) if name == mark.name):
            numbers[mark.name][count + trial] = rng.integers(states, size=shape)

    def densities(run: Run) -> list[Arrays]:
        return [{name: site.log_density for name, site in trace.scored.items()} for trace in run]

    grid = run_states(programs, batch, {}, densities, numbers)
    moved: Arrays = {}
    for trial, culprit in enumerate(varied, count):
        picked = {}
        for axis, mark in enumerate(marked):
            one_hot = np.equal.outer(np.arange(len(mark.states)), numbers[mark.name][trial])
            padding = (1,) * (len(marked) - 1 - axis + grid.depth - len(shapes[mark.name]))
            shape = (*(1,) * axis, len(mark.states), *padding, *shapes[mark.name])
            picked[axis] = programs.constant(one_hot.reshape(shape), xp.float32)
        for side, trace, arrays in zip(Run._fields, grid.run, grid.arrays, strict=True):
            for name, stacked in arrays.items():
                error = grid.expect(trace.sites[name], stacked[:count], picked) - stacked[trial]
                differs = xp.any(xp.abs(error) > 2e-5 * (1 + xp.abs(stacked[trial])))
                key = f"{culprit}\n{side}\n{name}"
                moved[key] = moved[key] | differs if key in moved else differs
    return moved


def judge_mixing(moved: Arrays) -> None:
    for key in sorted(key for key in moved if moved[key]):
        culprit, side, name = key.split("\n")
        raise ProgramError(
            f"Site {culprit!r} cannot be enumerated: the {side}'s site {name!r} mixes its "
            "positions (or, through BatchNorm, its examples), and enumeration gives them all the "
            "same state at once. Make each position's term depend on that position alone; or, for "
            "a small grid, fold the positions into one site by .to_event(...); or remove the mark, "
            "sample the site in the guide, and train by pv.EMVAE or pv.IWAE with particles."
        )
