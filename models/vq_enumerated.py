"""A soft VQ-VAE whose codes are summed out. The decoder runs once a batch, on every state."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array
from ppl_vae.backends.density import Density
from ppl_vae.core.enumeration import MOST_STATES
from ppl_vae.likelihoods.averages import gain_over_first
from ppl_vae.nets.arithmetic import constant
from ppl_vae.nets.classes import ENUMERATE

if TYPE_CHECKING:
    from ppl_vae.models.vq_programs import VQPrograms

MOST_TERMS = 2**20
"""States times decoder outputs of an example, where no matrix product gives their mean."""


def why_not_enumerable(vae: VQPrograms) -> str | None:
    local = vae.tiling.local
    if not vae.soft:
        return "the encoder picks one code, so there is nothing to sum. Pass quantizer='soft'"
    if vae.prior:
        return (
            "the transformer prior makes each code depend on the others, and enumeration gives "
            "them all the same value at once. Leave enumerate= out, and the bound samples the codes"
        )
    if vae.given:
        return "a condition or size factor gives each example its own decoder. Leave enumerate= out"
    states = vae.codes ** (1 if local else min(vae.positions, 64))
    if states > MOST_STATES and not local and vae.positions > 1:
        return (
            f"the decoder mixes {vae.positions} positions, whose joint states exceed "
            f"{MOST_STATES:,}, and enumerating each on its own would be wrong. Train by "
            "straight-through gradients (quantizer='nearest') or by pv.EMVAE (enumerate=False), or "
            "decode each patch alone (local=True)"
        )
    terms = states * math.prod(vae.likelihood.output_shape) * (vae.positions if local else 1)
    if states > MOST_STATES or (terms > MOST_TERMS and not vae.affine):
        return (
            f"{states:,} states take {terms:,} terms an example. The limits are {MOST_STATES:,} "
            "states, and 2^20 terms unless the likelihood is Bernoulli or Normal, with no holes. "
            "Use fewer codes"
        )
    return None


class Enumerated:
    """A unit is what one state explains: a patch, or under a mixing decoder the whole example."""

    def __init__(self, vae: VQPrograms) -> None:
        self.vae, self.joint = vae, vae.positions > 1 and not vae.tiling.local
        self.units = 1 if self.joint else vae.positions
        self.states = vae.codes**vae.positions if self.joint else vae.codes
        self.site = "joint_codes" if self.joint else "codes"

    def codes_of(self, states: np.ndarray) -> np.ndarray:
        return np.stack(np.unravel_index(states, [self.vae.codes] * self.vae.positions), axis=-1)

    def table(self) -> Array:
        """The decoder's output for each state."""
        ppl, quantizer = self.vae.ppl, self.vae.bound_quantizer()
        if not self.joint:
            return self.vae.outputs(quantizer.vectors)
        codes = self.codes_of(np.arange(self.states))
        vectors = quantizer.lookup(constant(ppl, codes, quantizer.vectors, ppl.xp.int32))
        return self.vae.outputs(vectors)

    def logits(self, y: Array) -> Array:
        """ln P_enc(state | y), as (rows, units, states)."""
        vae = self.vae
        logits = vae.soft_logits(vae.bound_quantizer(), vae.encoded(y))
        joint = logits[:, 0]
        for position in range(1, vae.positions) if self.joint else ():
            joint = (joint[:, :, None] + logits[:, position, None]).reshape(len(y), -1)
        return joint[:, None] if self.joint else logits

    def observed(self, y: Array) -> Array:
        tiling = self.vae.tiling
        return tiling.cut(self.vae.ppl.xp, y) if tiling.local else y[:, None]

    def plates(self, y: Array) -> tuple[Any, Any]:
        ppl = self.vae.ppl
        return ppl.plate("data", y.shape[0], dim=-2), ppl.plate("units", self.units, dim=-1)

    def model(self, y: Array, training: bool) -> Array:
        ppl, table = self.vae.ppl, self.table()
        likelihood = ppl.module("likelihood", self.vae.likelihood)
        rows, units = self.plates(y)
        with rows, units:
            even = ppl.dist.Categorical(logits=ppl.xp.zeros(self.states, device=device(y)))
            state = ppl.sample(self.site, even)
            output = ppl.nn.embed(table, state)
            return likelihood.observe("y", output, self.observed(y), self.vae.missing, state.ndim)

    def guide(self, y: Array, training: bool) -> None:
        ppl, logits = self.vae.ppl, self.logits(y)
        rows, units = self.plates(y)
        with rows, units:
            ppl.sample(self.site, ppl.dist.Categorical(logits=logits), infer=dict(ENUMERATE))

    # Every term of the ELBO is linear in the one-hot state, so its mean can stand in for it.
    def mean_model(self, y: Array, training: bool) -> None:
        ppl, table, y = self.vae.ppl, self.table(), self.observed(y)
        likelihood = ppl.module("likelihood", self.vae.likelihood)
        even = ppl.xp.full((self.states,), 1 / self.states, device=device(y))
        rows, units = self.plates(y)
        with rows, units:
            shares = ppl.sample(self.site, ppl.distribution(_MeanState(even, y.shape[:2], ppl.xp)))
            ppl.sample("y", likelihood(table[0], 0), obs=y)
            ppl.factor("other states", gain_over_first(likelihood, table, shares, y))

    def mean_guide(self, y: Array, training: bool) -> None:
        ppl, logits = self.vae.ppl, self.logits(y)
        shares = ppl.xp.exp(logits)
        rows, units = self.plates(y)
        with rows, units:
            mean_log_q = ppl.xp.sum(shares * logits, axis=-1)
            ppl.sample(self.site, ppl.dist.Delta(shares, mean_log_q, event_dim=1))


class _MeanState(Density):
    """The uniform prior's mean log-probability under any shares of the states."""

    def __init__(self, even: Array, batch_shape: tuple[int, ...], xp: Any) -> None:
        self.even, self.xp = even, xp
        self.batch_shape, self.event_shape = tuple(batch_shape), (len(even),)

    def support(self, constraints: Any) -> Any:
        return constraints.real

    def log_prob(self, value: Array) -> Array:
        return self.xp.full_like(value[..., 0], -math.log(len(self.even)))

    def draw(self, shape: tuple[int, ...]) -> Array:
        return self.xp.broadcast_to(self.even, (*shape, len(self.even)))
