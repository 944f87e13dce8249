"""The best member of the guide's family for each example (Cremer, Li and Duvenaud 2018).

Each parameter of each of the guide's conditionals gets an offset for each example, added where
the parameter is unconstrained. The networks still see the draws of earlier latents, so a
hierarchical guide keeps its structure. Adam fits all offsets at once, from zero.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ppl_vae.backends import Array, Arrays
from ppl_vae.backends.site import Site
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.table import row_sum
from ppl_vae.diagnostics import listing
from ppl_vae.diagnostics.evidence import Moments
from ppl_vae.diagnostics.gap import Gap
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Block, Inputs, Kernels, Subject, Unavailable, joined
from ppl_vae.diagnostics.terms import model_density
from ppl_vae.objectives.elbo import has_fixed_support

RATE, DISCRETE_RATE = 0.05, 0.2
DECAYS = (0.8, 0.95)
PARTICLES, MOST_PARTICLES, SCORING_PARTICLES = 4, 64, 16
FEW_UNITS = 24

Offsets = dict[str, Arrays]
"""By site and parameter, in the site's own arrangement of axes."""


class Adam(NamedTuple):
    offset: Array
    mean: Array
    square: Array
    gain: Array
    """Grows while the gradient keeps its direction, so that a far optimum is reached too."""


class Refiner(Kernels):
    def __init__(self, data: Admitted) -> None:
        super().__init__(data)
        self.sites = self.layout.run.guide.of_kind("latent")
        for site in self.sites.values():
            if site.auxiliary:
                raise Unavailable(f"the guide's site {site.name!r} has no twin in the model")
            if not has_fixed_support(site):
                raise Unavailable(f"the guide's site {site.name!r} has no fixed support to fit on")
        # The noise of a score-function gradient grows with the number of units that share it.
        scored = sum(math.prod(s.shape) for s in self.sites.values() if not s.reparameterized)
        crowding = math.sqrt(max(1, scored / self.layout.rows / FEW_UNITS))
        self.particles = (
            min(MOST_PARTICLES, math.ceil(2 * PARTICLES * crowding)) if scored else PARTICLES
        )
        self.discrete_rate = DISCRETE_RATE / crowding
        self.gradient = self.stage(self._gradient)
        self.step, self.score = self.compile(self._step), self.compile(self.stage(self._score))

    def zeros(self, inputs: Inputs) -> dict[str, dict[str, np.ndarray]]:
        offsets: dict[str, dict[str, np.ndarray]] = {}

        def note(name: str, distribution: Any) -> None:
            def move(key: str, value: Array) -> Array:
                offsets.setdefault(name, {})[key] = np.zeros(value.shape)
                return value

            try:
                self.calculus.shifted(distribution, move)
            except (NotImplementedError, TypeError) as error:
                raise Unavailable(f"the guide's site {name!r} has no parameters to fit") from error

        def run(inputs: Inputs) -> None:
            programs = self.programs(inputs)
            programs.trace(programs.guide, inputs.batch, choose=note, score=False)

        self.ppl.sketch(run, self.runtime.store.device, inputs)
        for name in self.sites.keys() - offsets.keys():
            raise Unavailable(f"the guide's site {name!r} lies inside a scan")
        return offsets

    def guide(self, inputs: Inputs, offsets: Offsets, given: Arrays) -> list[Site]:
        """The sites of the shifted guide.

        A reparameterized site is scored with its offsets held fixed, which drops a term of mean
        zero from the gradient (Roeder, Wu and Duvenaud 2017).
        """
        programs, scorers = self.programs(inputs), {}

        def choose(name: str, distribution: Any) -> Array:
            def moved(by: Arrays) -> Any:
                return self.calculus.shifted(distribution, lambda key, value: value + by[key])

            scorers[name] = shifted = moved(offsets[name])
            if shifted.has_rsample:
                scorers[name] = moved(
                    {k: self.ppl.stop_gradient(x) for k, x in offsets[name].items()}
                )
            return given[name] if name in given else self.calculus.draw(shifted)

        trace = programs.trace(programs.guide, inputs.batch, choose=choose, score=False)
        return [
            self.ppl.rescore(replace(site, base=scorers[name]), site.value)
            for name, site in trace.of_kind("latent").items()
        ]

    def _draws(self, inputs: Inputs, offsets: Offsets, count: int) -> tuple[Array, Array, Arrays]:
        """Log weights, the log-density of draws that have no path derivative, and the draws."""
        xp, programs, plate = self.xp, self.programs(inputs), self.layout.plate

        def one(_: Any) -> tuple[Array, Array, Arrays]:
            sites = self.guide(inputs, offsets, {})
            values = {site.name: site.value for site in sites}
            joint = model_density(programs, inputs.batch, values)[0]
            log_weight = joint - row_sum(xp, sites, plate)
            scored = row_sum(xp, (site for site in sites if not site.base.has_rsample), plate)
            drawn = {site.name: self.by_row(site) for site in sites if not site.discrete}
            return log_weight, scored + xp.zeros_like(log_weight), drawn

        return self.ppl.vectorize(one, {}, count, "different")

    def _gradient(self, inputs: Inputs, offsets: Offsets) -> Offsets:
        xp, count = self.xp, self.particles

        def surrogate(offsets: Offsets) -> tuple[Array, tuple[()]]:
            log_weights, scored, _ = self._draws(inputs, offsets, count)
            if all(site.reparameterized for site in self.sites.values()):
                return xp.sum(log_weights) / count, ()
            # The other particles are each one's baseline. The scores in `log_weights` have mean 0.
            advantage = self.ppl.stop_gradient(log_weights - xp.mean(log_weights, axis=0))
            return xp.sum(log_weights + scored * (1 + advantage * count / (count - 1))) / count, ()

        return self.calculus.gradient(surrogate, offsets)[0]

    def _step(
        self, inputs: Inputs, state: dict[str, dict[str, Adam]], count: Any, decay: Any
    ) -> dict[str, dict[str, Adam]]:
        xp, (first, second) = self.xp, DECAYS

        def update(adam: Adam, gradient: Array, rate: float) -> Adam:
            gradient = xp.where(xp.isfinite(gradient), gradient, 0.0)
            mean = first * adam.mean + (1 - first) * gradient
            square = second * adam.square + (1 - second) * gradient**2
            direction = mean / (1 - first**count) / (xp.sqrt(square / (1 - second**count)) + 1e-5)
            gain = adam.gain * xp.where(xp.abs(direction) > 0.7, 1.07, 0.9)
            gain = xp.where(gain > 1, gain, 1.0)
            return Adam(adam.offset + rate * decay * gain * direction, mean, square, gain)

        gradients = self.gradient(inputs, _offsets(state))
        return {
            name: {
                key: update(
                    adam, gradients[name][key], self.discrete_rate if site.discrete else RATE
                )
                for key, adam in state[name].items()
            }
            for name, site in self.sites.items()
        }

    def _score(self, inputs: Inputs, offsets: Offsets) -> tuple[Array, Arrays]:
        log_weights, _, drawn = self._draws(inputs, offsets, SCORING_PARTICLES)
        return log_weights, drawn


class Lister(Kernels):
    def __init__(self, data: Admitted, refiner: Refiner, space: Space) -> None:
        super().__init__(data)
        self.refiner, self.space, self.measure = refiner, space, self.compile(self._measure)

    def _measure(self, inputs: Inputs, positions: Array, offsets: Offsets) -> tuple[Array, Array]:
        """ln P_gen(y, z) and the shifted guide's ln P_enc(z | y), at given discrete states."""
        programs, plate = self.programs(inputs), self.layout.plate

        def one(position: Array) -> tuple[Array, Array]:
            values = self.space.values(programs, inputs.batch, position)[0]
            guide = self.refiner.guide(inputs, offsets, values)
            return model_density(programs, inputs.batch, values)[0], row_sum(self.xp, guide, plate)

        return self.ppl.vectorize(one, positions, len(positions), "different")


def _offsets(state: dict[str, dict[str, Adam]]) -> Offsets:
    return {name: {key: adam.offset for key, adam in site.items()} for name, site in state.items()}


@dataclass(frozen=True)
class Refined:
    """The fitted guide of each example, scored on fresh draws."""

    elbo: np.ndarray
    elbo_error: np.ndarray
    mean: dict[str, np.ndarray]
    """The mean of each continuous latent, as (examples, ...)."""
    variance: dict[str, np.ndarray]


def fit_offsets(subject: Subject, refiner: Refiner, block: Block, steps: int, bar: Any) -> Offsets:
    def start(zeros: np.ndarray) -> Adam:
        return Adam(*(refiner.place(zeros + x) for x in (0.0, 0.0, 0.0, 1.0)))

    zeros = refiner.zeros(block.inputs)
    state = {name: {key: start(x) for key, x in site.items()} for name, site in zeros.items()}
    for step in range(steps):
        decay = math.cos(math.pi / 2 * step / steps) ** 2
        state = refiner.step(subject.seed(), block.inputs, state, step + 1.0, decay)
        bar.update()
    return _offsets(state)


def _sampled(
    subject: Subject, refiner: Refiner, block: Block, offsets: Offsets, draws: int
) -> Refined:
    rounds, scores = math.ceil(draws / SCORING_PARTICLES), Moments(block.length)
    moments: Arrays = {}
    for _ in range(rounds):
        found, drawn = refiner.ppl.to_numpy(refiner.score(subject.seed(), block.inputs, offsets))
        scores.add(slice(None), np.stack([found[:, : block.length]] * 2, dtype=np.float64))
        for name, padded in drawn.items():
            z = padded[:, : block.length].astype(np.float64)
            powers = np.stack([z.mean(axis=0), (z**2).mean(axis=0)])
            moments[name] = moments.get(name, 0) + powers / rounds
    error = np.sqrt(scores.squares / (scores.count - 1) / scores.count)
    mean = {name: first for name, (first, _) in moments.items()}
    variance = {name: second - first**2 for name, (first, second) in moments.items()}
    return Refined(scores.mean, error, mean, variance)


def _listed(subject: Subject, refiner: Refiner, block: Block, offsets: Offsets) -> Refined:
    lister: Lister = subject.kernels(Lister, refiner, subject.kernels(Space))
    densities = listing.list_block(subject, block, lambda *args: lister.measure(*args, offsets))
    return Refined(listing.expected_log_weight(*densities), np.zeros(block.length), {}, {})


def _refine(subject: Subject, steps: int, draws: int, listed: bool) -> Refined:
    refiner: Refiner = subject.kernels(Refiner)
    copies, parts = refiner.particles, []
    size = listing.block_size(subject, copies) if listed else subject.block_size(copies)
    with subject.bar("refining", steps, size) as bar:
        for block in subject.blocks(size):
            fitted = subject, refiner, block, fit_offsets(subject, refiner, block, steps, bar)
            parts.append(_listed(*fitted) if listed else _sampled(*fitted, draws))
    return Refined(
        np.concatenate([part.elbo for part in parts]),
        np.concatenate([part.elbo_error for part in parts]),
        joined([part.mean for part in parts], 0),
        joined([part.variance for part in parts], 0),
    )


def refine(subject: Subject, steps: int, draws: int, listed: bool, start: Gap) -> Refined:
    """Fit the offsets, and score them on `draws` fresh draws or, if `listed`, on all states."""
    if not np.isfinite(start.elbo).all():
        raise Unavailable("the ELBO that it would start from is not finite")
    refined = _refine(subject, steps, draws, listed)
    loss = np.mean(start.elbo - refined.elbo)
    noise = math.sqrt(np.sum(start.elbo_error**2 + refined.elbo_error**2)) / len(subject)
    if not loss < 0.05 + 3 * noise:
        raise Unavailable(f"the fits ended {loss:.2g} nats below their start; raise refine_steps=")
    return refined
