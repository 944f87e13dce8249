"""Running and tuning many Markov chains at once, each with its own step size and mass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ppl_vae.backends import Array
from ppl_vae.core.admitted import Admitted
from ppl_vae.diagnostics import moves
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Block, Inputs, Kernels, Subject
from ppl_vae.diagnostics.target import Point, Target, blend

ACCEPTANCE = 0.8
FIRST_LEAPFROGS, MOST_LEAPFROGS = 5, 64
# Shares of the warm-up: tempering, two windows that set the mass, and the step size alone.
STAGES = (0.25, 0.2, 0.35, 0.2)
QUARTER_TURN = 1.5
"""A Gaussian of unit scale takes a chain to an independent point in about this time."""


class Record(NamedTuple):
    """What one transition leaves, on the host. Stacked, the arrays are (draws, chains, ...)."""

    position: np.ndarray
    log_joint: np.ndarray
    acceptance: np.ndarray
    diverging: np.ndarray


class Sampler(Kernels):
    def __init__(self, data: Admitted, space: Space) -> None:
        super().__init__(data)
        self.target, self.space = Target(data, space, "prior"), space
        self.step = self.compile(self._step)

    def _step(
        self,
        inputs: Inputs,
        at: Point,
        beta: Array,
        size: Array,
        root: Array,
        leapfrogs: Any,
        sweep: moves.Sweep,
    ) -> tuple[Point, Array, Record]:
        step = root * (size * (0.8 + 0.4 * self.ppl.uniform(size)))[..., None]
        at, outcome = moves.transition(self.target, inputs, at, beta, step, leapfrogs, sweep)
        force = blend(self.xp, beta, at.joint_gradient, at.source_gradient)
        return at, force, Record(at.position, at.joint, *outcome)


class Chains:
    """The chains of one block of examples. The first half start at the encoder's draws.

    The others start at the prior's, and the likelihood is brought in by degrees, so that they find
    the modes that hold the most mass and not just the nearest.
    """

    def __init__(self, subject: Subject, block: Block, chains: int, bar: Any) -> None:
        space: Space = subject.kernels(Space)
        self.sampler: Sampler = subject.kernels(Sampler, space)
        self.subject, self.inputs, self.bar = subject, block.inputs, bar
        self.from_prior, self.moving = starts_from_prior(chains), space.continuous
        target, sampler = self.sampler.target, self.sampler
        guide, prior = (
            sampler.ppl.to_numpy(target.draws(source, subject.seed(), block.inputs, chains))
            for source in ("guide", "prior")
        )
        choice = self.from_prior[:, None, None]
        self.at = target.begin(0, block.inputs, sampler.place(np.where(choice, prior, guide)))
        variance = np.where(choice, prior.var(axis=0), guide.var(axis=0)).astype(np.float64)
        self.mass = 1 / np.where(variance > 0, variance, 1.0)
        self.log_step = np.full(guide.shape[:2], -math.log(max(1, self.moving.sum())) / 4)
        self.leapfrogs, self.sweeps = FIRST_LEAPFROGS, moves.sweeps(space, subject.rng)
        self.root = sampler.place(self.moving / np.sqrt(self.mass))
        self.beta = sampler.place(np.ones(self.log_step.shape))

    def advance(self, rate: float) -> tuple[np.ndarray, Record]:
        """One transition, after which each step size moves toward the wanted acceptance."""
        sampler, subject = self.sampler, self.subject
        # A varying length keeps a trajectory from always ending where it began.
        leapfrogs = max(1, round(self.leapfrogs * subject.rng.uniform(0.5, 1.5)))
        size = sampler.place(np.exp(self.log_step))
        self.at, *results = sampler.step(
            subject.seed(),
            self.inputs,
            self.at,
            self.beta,
            size,
            self.root,
            leapfrogs,
            next(self.sweeps),
        )
        force, record = sampler.ppl.to_numpy(results)
        self.log_step = np.minimum(self.log_step + rate * (record.acceptance - ACCEPTANCE), 1.0)
        self.bar.update()
        return force, record

    def temper(self, steps: int) -> None:
        place = self.sampler.place
        for beta in np.minimum(1.25 * np.arange(1, steps + 1) / steps, 1) ** 3:
            self.beta = place(
                np.where(self.from_prior[:, None], beta, np.ones(self.log_step.shape))
            )
            squared = self.advance(1.0)[0].astype(np.float64) ** 2
            self.mass += 0.15 * np.where(
                np.isfinite(squared) & (squared > 0), squared - self.mass, 0
            )
            self.root = place(self.moving / np.sqrt(self.mass))

    def tuning(self, steps: int) -> Iterator[tuple[np.ndarray, Record]]:
        for step in range(steps):
            yield self.advance(1.5 / math.sqrt(step + 3))

    def fit_mass(self, steps: int) -> None:
        """Take sd(force) / sd(z) for the mass, as nutpie does, and then the length of a move."""
        forces, records = zip(*self.tuning(steps), strict=True)
        force, position = np.stack(forces), np.stack([record.position for record in records])
        with np.errstate(all="ignore"):
            mass = force.std(axis=0) / position.std(axis=0)
        self.mass = np.where(np.isfinite(mass) & (mass > 0), mass, self.mass)
        self.root = self.sampler.place(self.moving / np.sqrt(self.mass))
        white = (position - position.mean(axis=0)) * np.sqrt(self.mass) * self.moving
        needed = QUARTER_TURN * _widest(white) / np.exp(self.log_step)
        self.leapfrogs = int(np.clip(np.ceil(np.quantile(needed, 0.7)), 2, MOST_LEAPFROGS))

    def warm_up(self, steps: int) -> None:
        tempering, first, second, last = (round(share * steps) for share in STAGES)
        self.temper(tempering)
        self.fit_mass(first)
        self.fit_mass(second)
        history = [self.log_step for _ in self.tuning(last)]
        self.log_step = np.mean(history[last // 4 :], axis=0)

    def sample(self, draws: int) -> Record:
        records = [self.advance(0.0)[1] for _ in range(draws)]
        return Record(*map(np.stack, zip(*records, strict=True)))


def starts_from_prior(chains: int) -> np.ndarray:
    return np.arange(chains) >= chains - chains // 2


def _widest(centered: np.ndarray) -> np.ndarray:
    """Each chain's standard deviation along its widest direction, and at least 1.

    One half of the draws picks the direction and the other measures it: the same draws would
    overstate it wherever they are few.
    """
    first, second = np.array_split(centered, 2)
    direction = first[0]
    for _ in range(5):
        direction = np.einsum("tcn,tcnd->cnd", np.einsum("tcnd,cnd->tcn", first, direction), first)
        direction /= np.linalg.norm(direction, axis=-1, keepdims=True) + 1e-30
    along = np.einsum("tcnd,cnd->tcn", second, direction)
    return np.fmax(np.sqrt((along**2).mean(axis=0)), 1.0)
