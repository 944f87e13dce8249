"""Markov moves for many chains and examples at once, each with its own accept decision."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.backends.site import pad_right
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Inputs
from ppl_vae.diagnostics.target import Point, Target, blend

DIVERGENCE = 1000.0
"""The error in energy at which a trajectory counts as divergent, as in Stan."""
GIBBS_EVALUATIONS = 24
"""About how many runs of the programs one transition spends on discrete units."""


class Outcome(NamedTuple):
    acceptance: Array
    diverging: Array


class Sweep(NamedTuple):
    """The discrete units that one transition updates, on the host."""

    columns: np.ndarray
    classes: np.ndarray


def sweeps(space: Space, rng: np.random.Generator) -> Iterator[Sweep]:
    """Visit the discrete units in a random order, over and over, a few in each transition."""
    units = np.flatnonzero(~space.continuous)
    cost = max(1, int(space.classes.max()) - 1)
    count, waiting = min(len(units), max(1, GIBBS_EVALUATIONS // cost)), units[:0]
    while True:
        if len(waiting) < count:
            waiting = np.concatenate([waiting, rng.permutation(units)])
        columns, waiting = waiting[:count], waiting[count:]
        yield Sweep(columns, space.classes[columns])


def transition(
    target: Target,
    inputs: Inputs,
    at: Point,
    beta: Array,
    step: Array,
    leapfrogs: Any,
    sweep: Sweep,
) -> tuple[Point, Outcome]:
    """Gibbs updates of discrete units, then one HMC move of the continuous ones."""
    if len(sweep.columns):
        at = gibbs(target, inputs, at, beta, sweep)
    if target.space.continuous.any():
        return hmc(target, inputs, at, beta, step, leapfrogs)
    return at, Outcome(target.xp.ones_like(at.joint), target.xp.zeros_like(at.joint) > 0)


def hmc(
    target: Target, inputs: Inputs, at: Point, beta: Array, step: Array, leapfrogs: Any
) -> tuple[Point, Outcome]:
    """One Hamiltonian move (Duane et al. 1987; Neal 2011), with momenta p ~ N(0, I).

    `step` is the step size over the root of the mass, for each chain, example and coordinate. A
    leapfrog step is p += step force / 2, z += step p, p += step force / 2.
    """
    xp = target.xp

    def leap(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        position = state[0] + step * state[1]
        return position, state[1] + step * target.force(inputs, position, beta)

    def half_kick(point: Point) -> Array:
        return step * blend(xp, beta, point.joint_gradient, point.source_gradient) / 2

    def energy(point: Point, momentum: Array) -> Array:
        return xp.sum(momentum**2, axis=-1) / 2 - blend(xp, beta, point.joint, point.source)

    first = target.ppl.normal(at.position)
    state = target.calculus.repeat(leapfrogs - 1, leap, (at.position, first + half_kick(at)))
    end = target.point(inputs, state[0] + step * state[1])
    error = energy(end, state[1] + half_kick(end)) - energy(at, first)
    error = xp.where(xp.isnan(error), xp.inf, error)
    acceptance = xp.exp(-xp.where(error > 0, error, 0.0))
    accepted = target.ppl.uniform(error) < acceptance
    chosen = (
        xp.where(pad_right(accepted, new.ndim - accepted.ndim), new, old)
        for new, old in zip(end, at, strict=True)
    )
    return Point(*chosen), Outcome(acceptance, error > DIVERGENCE)


def gibbs(target: Target, inputs: Inputs, at: Point, beta: Array, sweep: Sweep) -> Point:
    """Draw each unit of the sweep from its full conditional (Geman and Geman 1984).

    The classes are tried in turn, and each replaces the choice so far with the probability of its
    weight among the weights so far, so memory does not grow with their number.
    """
    xp, repeat = target.xp, target.calculus.repeat

    def update(index: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        origin, classes = state[0], sweep.classes[index]
        unit = xp.arange(target.space.size) == sweep.columns[index]

        def consider(offset: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            position, density, seen = state
            candidate = xp.where(unit, (origin + offset + 1) % classes, origin)
            offered = blend(xp, beta, *target.densities(inputs, candidate))
            offered = xp.where(xp.isnan(offered), -xp.inf, offered)
            seen = xp.logaddexp(seen, offered)
            taken = target.ppl.uniform(offered) < xp.exp(offered - seen)
            position = xp.where(taken[..., None], candidate, position)
            return position, xp.where(taken, offered, density), seen

        return repeat(classes - 1, consider, (*state, state[1]))[:2]

    start = at.position, blend(xp, beta, at.joint, at.source)
    return target.point(inputs, repeat(len(sweep.columns), update, start)[0])
