"""A prior whose parameters move with a condition."""

import copy
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Backend
from ppl_vae.nets.arithmetic import bounded
from ppl_vae.nets.layers import Linear
from ppl_vae.nets.priors import MixturePrior

LOG_SCALE_RANGE = (-8.0, 8.0)


def make_shift(rng: np.random.Generator, inputs: int, outputs: int) -> Linear | None:
    """A layer that starts at zero, so that the prior starts as it would without the condition."""
    return Linear(rng, inputs, outputs, gain=0.0) if inputs else None


def shifted_mixture(prior: MixturePrior, shift: Array) -> MixturePrior:
    """A bound mixture, with its components' logits moved for each example."""
    shifted = copy.copy(prior)
    shifted.logits = prior.logits + shift
    shifted.loc = prior.ppl.xp.broadcast_to(prior.loc, (len(shift), *prior.loc.shape))
    return shifted


def shifted_normal(ppl: Backend, shift: Array) -> Any:
    """A diagonal Normal, from its loc and then its log scale."""
    size = shift.shape[-1] // 2
    scale = ppl.xp.exp(bounded(ppl.xp, shift[..., size:], *LOG_SCALE_RANGE))
    return ppl.dist.Normal(shift[..., :size], scale).to_event(1)
