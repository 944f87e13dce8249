"""Annealed importance sampling from the encoder (Neal 2001; Wu et al. 2017).

ln w = sum_t (beta_t - beta_{t-1}) (ln P_gen(y, z_t) - ln P_enc(z_t | y)), with a Markov move at
each temperature. E[w] = p(y) holds only if the moves do not adapt to the chain that they move. So
each example has one more chain, a pilot, which tunes step size and mass and whose weight is unused.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from ppl_vae.backends import Array
from ppl_vae.core.admitted import Admitted
from ppl_vae.diagnostics import moves
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Block, Inputs, Kernels, Subject
from ppl_vae.diagnostics.target import Point, Target, blend

ACCEPTANCE = 0.75
STEP_RATE, MASS_RATE = 0.2, 0.05
SPREAD_DRAWS = 32


class Tuning(NamedTuple):
    log_step: Array
    """(examples,)"""
    mass: Array
    """(examples, size): the running mean of the pilot's squared gradient."""


class Annealer(Kernels):
    def __init__(self, data: Admitted, space: Space) -> None:
        super().__init__(data)
        self.target, self.space = Target(data, space, "guide"), space
        self.moving = self.place(space.continuous.astype(np.float64))
        self.step = self.compile(self._step)

    def _step(
        self,
        inputs: Inputs,
        state: tuple[Point, Tuning, Array],
        beta: Any,
        rise: Any,
        leapfrogs: Any,
        sweep: moves.Sweep,
    ) -> tuple[Point, Tuning, Array]:
        xp, (at, tuning, log_weights) = self.xp, state
        beta, log_weights = xp.asarray(beta), log_weights + rise * (at.joint - at.source)
        # A fixed length of trajectory could bring a chain back to where it started.
        size = xp.exp(tuning.log_step) * (0.6 + 0.8 * self.ppl.uniform(at.joint))
        step = size[..., None] * self.moving / xp.sqrt(tuning.mass)
        at, outcome = moves.transition(self.target, inputs, at, beta, step, leapfrogs, sweep)
        squared = blend(xp, beta, at.joint_gradient[0], at.source_gradient[0]) ** 2
        squared = xp.where(xp.isfinite(squared) & (squared > 0), squared, tuning.mass)
        log_step = tuning.log_step + STEP_RATE * (outcome.acceptance[0] - ACCEPTANCE)
        mass = tuning.mass + MASS_RATE * (squared - tuning.mass)
        return at, Tuning(xp.where(log_step < 0.5, log_step, 0.5), mass), log_weights


@dataclass(frozen=True)
class Annealing:
    temperatures: int
    chains: int
    leapfrogs: int

    @property
    def betas(self) -> np.ndarray:
        """Finest at the ends, where the path turns fastest if the encoder is too wide or narrow."""
        return np.sin(np.linspace(0, math.pi / 2, self.temperatures + 1)) ** 2

    def log_weights(
        self, subject: Subject, truth: Mapping[str, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(chains, examples) forward, with E[w] = p(y), and in reverse, with E[w] = 1 / p(y).

        The reverse run needs the latents that each example was drawn from, and is else empty.
        """
        annealer: Annealer = subject.kernels(Annealer, subject.kernels(Space))
        size, passes = subject.block_size(self.chains + 1), 2 if truth else 1
        forward, reverse = np.empty((2, self.chains, len(subject)))
        with subject.bar(
            "bounds" if truth else "annealing", passes * self.temperatures, size
        ) as bar:
            for block in subject.blocks(size):
                start = self._start(subject, annealer, block)
                at, tuning, found = self._run(subject, annealer, block, *start, self.betas, bar)
                forward[:, block.rows] = found
                if truth:
                    # The pilot goes on from where it is, so that it knows nothing of the truth.
                    latents = {name: annealer.place(z[block.padded]) for name, z in truth.items()}
                    exact = annealer.target.locate(0, block.inputs, latents)
                    position = annealer.xp.stack([at[0], *[exact] * self.chains])
                    reverse[:, block.rows] = self._run(
                        subject, annealer, block, position, tuning, self.betas[::-1], bar
                    )[2]
        return forward, reverse if truth else reverse[:0]

    def _start(self, subject: Subject, annealer: Annealer, block: Block) -> tuple[Array, Tuning]:
        def draws() -> Array:
            return annealer.target.draws("guide", subject.seed(), block.inputs, self.chains + 1)

        rounds = math.ceil(SPREAD_DRAWS / (self.chains + 1))
        seen = np.concatenate([annealer.ppl.to_numpy(draws()) for _ in range(rounds)])
        variance = seen.var(axis=0, dtype=np.float64)
        mass = 1 / np.where(variance > 0, variance, 1.0)
        log_step = np.full(len(mass), -math.log(max(1, annealer.space.continuous.sum())) / 4)
        return draws(), Tuning(annealer.place(log_step), annealer.place(mass))

    def _run(
        self,
        subject: Subject,
        annealer: Annealer,
        block: Block,
        position: Array,
        tuning: Tuning,
        betas: np.ndarray,
        bar: Any,
    ) -> tuple[Array, Tuning, np.ndarray]:
        at = annealer.target.begin(0, block.inputs, position)
        state = at, tuning, annealer.place(np.zeros(at.joint.shape))
        sweeps = moves.sweeps(annealer.space, subject.rng)
        for (before, beta), sweep in zip(itertools.pairwise(betas.tolist()), sweeps, strict=False):
            state = annealer.step(
                subject.seed(), block.inputs, state, beta, beta - before, self.leapfrogs, sweep
            )
            bar.update()
        log_weights = annealer.ppl.to_numpy(state[2])[1:, : block.length]
        return state[0].position, state[1], log_weights


def log_mean_exp(log_weights: np.ndarray) -> np.ndarray:
    return scipy.special.logsumexp(log_weights, axis=0) - math.log(len(log_weights))


def jackknife_error(log_weights: np.ndarray) -> np.ndarray:
    """The standard error of `log_mean_exp`. With few chains, the delta method is far too small."""
    chains = len(log_weights)
    others = np.stack([log_mean_exp(np.delete(log_weights, i, axis=0)) for i in range(chains)])
    with np.errstate(invalid="ignore"):
        return np.sqrt((chains - 1) * others.var(axis=0))


@dataclass(frozen=True)
class Bounds:
    """Bidirectional Monte Carlo (Grosse, Ghahramani and Adams 2015), on the model's own draws.

    In expectation, lower <= ln p(y) <= upper for each simulated example.
    """

    lower: np.ndarray
    upper: np.ndarray

    @property
    def width(self) -> np.ndarray:
        return self.upper - self.lower


def two_sided(annealing: Annealing, simulated: Subject, truth: Mapping[str, np.ndarray]) -> Bounds:
    forward, reverse = annealing.log_weights(simulated, truth)
    return Bounds(log_mean_exp(forward), -log_mean_exp(reverse))
