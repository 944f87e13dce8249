"""Exact answers for discrete latents, from a list of all their joint states."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import scipy

from ppl_vae.backends import Array
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Block, Subject, Unavailable
from ppl_vae.diagnostics.target import Target

MOST_STATES = 2**20
CHEAP_STATES = 2**14
"""Up to here, the list costs no more than annealing does."""
MOST_HELD_VALUES = 2**24

Densities = Callable[..., tuple[Array, Array]]
"""(seed, inputs, positions) -> ln P_gen(y, z) and ln P_enc(z | y), each (states, examples)"""


def count_states(space: Space, most: int = MOST_STATES) -> int:
    if space.continuous.any():
        raise Unavailable("some latents are continuous")
    if np.log2(space.classes).sum() > math.log2(most) + 1e-9:
        raise Unavailable(f"the latents have more than {most} joint states")
    return math.prod(space.classes.tolist())


def states(space: Space, numbers: np.ndarray) -> np.ndarray:
    """The positions of the states with these numbers, along a new last axis."""
    places = np.cumprod([1, *space.classes[:-1]])
    return (numbers[..., None] // places % space.classes).astype(np.float64)


def list_block(subject: Subject, block: Block, densities: Densities) -> np.ndarray:
    """Both densities at every state, as (2, states, examples)."""
    space: Space = subject.kernels(Space)
    count, rows = count_states(space), len(block.padded)
    size = math.ceil(count / math.ceil(count / max(1, subject.room // rows)))
    parts = []
    for start in range(0, count, size):
        chunk = states(space, np.arange(start, start + size) % count)
        positions = space.place(np.repeat(chunk[:, None], rows, axis=1))
        parts.append(np.stack(space.ppl.to_numpy(densities(0, block.inputs, positions))))
    return np.concatenate(parts, axis=1)[:, :count, : block.length].astype(np.float64)


def block_size(subject: Subject, copies: int) -> int:
    """Rows few enough that all their states can be held at once."""
    most = MOST_HELD_VALUES // count_states(subject.kernels(Space))
    return min(subject.block_size(copies), most)


def _listed(subject: Subject) -> Iterator[tuple[Block, np.ndarray]]:
    target: Target = subject.kernels(Target, subject.kernels(Space), "guide")
    size = block_size(subject, min(count_states(target.space), 64))
    with subject.bar("listing states", 1, size) as bar:
        for block in subject.blocks(size):
            yield block, list_block(subject, block, target.measure)
            bar.update()


def expected_log_weight(joint: np.ndarray, guide: np.ndarray) -> np.ndarray:
    """The ELBO, sum_z P_enc(z | y) (ln P_gen(y, z) - ln P_enc(z | y))."""
    weight = scipy.special.softmax(guide, axis=0)
    with np.errstate(invalid="ignore"):
        return np.where(weight > 0, weight * (joint - guide), 0.0).sum(axis=0)


def elbo_and_evidence(subject: Subject) -> np.ndarray:
    results = np.empty((2, len(subject)))
    for block, (joint, guide) in _listed(subject):
        results[:, block.rows] = (
            expected_log_weight(joint, guide),
            scipy.special.logsumexp(joint, axis=0),
        )
    return results


def posterior_draws(subject: Subject, draws: int) -> tuple[np.ndarray, np.ndarray]:
    """Independent positions (draws, examples, size) from the true posterior, and ln p(y)."""
    numbers, evidence = [], []
    for _, (joint, _) in _listed(subject):
        numbers += [
            subject.rng.choice(len(joint), draws, p=p)
            for p in scipy.special.softmax(joint, axis=0).T
        ]
        evidence += scipy.special.logsumexp(joint, axis=0).tolist()
    return states(subject.kernels(Space), np.stack(numbers, axis=1)), np.array(evidence)
