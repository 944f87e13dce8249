"""Diffusion (Ho, Jain and Abbeel 2020; Kingma et al. 2021): a chain whose encoder adds noise."""

import math
from typing import Any

import numpy as np
import scipy

from ppl_vae.backends import Array, Batch
from ppl_vae.backends.site import sum_last
from ppl_vae.errors import ProgramError
from ppl_vae.likelihoods.signals import Signal
from ppl_vae.models.chain import Chain, no_latents
from ppl_vae.models.family import Family
from ppl_vae.nets import schedules
from ppl_vae.nets.arithmetic import constant
from ppl_vae.nets.reverse import Reverse
from ppl_vae.vae import Bound


class DiffusionChain(Chain, Family):
    """The programs of `Diffusion`: z_l = signal_l x + noise_l eps, and a denoiser estimates x."""

    signal: Signal
    """Gives x from y, and P_dec(y | an estimate of x)."""
    log_snr: np.ndarray
    """ln(signal_l^2 / noise_l^2), from z1 up."""
    continuous: bool
    strata: dict[bool, schedules.Strata]
    """How levels are drawn: by their cost, or for the `simple` loss evenly."""
    simple: bool
    denoiser: Any
    prediction: str
    classes: int | None
    label_dropout: float

    def reverse(self, like: Array, given: Batch, guidance: float = 1.0) -> Reverse:
        """The denoiser under the labels or the condition in `given`."""
        labels = self.condition.vector(self.ppl, given) if self.given else next(iter(given), None)
        if self.classes and labels is None:
            labels = constant(self.ppl, np.full(like.shape[0], -1), like, self.ppl.xp.int32)
        net = self.ppl.module("denoiser", self.denoiser)
        return Reverse(self.ppl, net, self.prediction, self.signal.bounded, labels, guidance)

    def normal(self, loc: Array, scale: Any) -> Any:
        """N(loc, scale^2), over whole examples"""
        if self.continuous:
            raise ProgramError("Continuous time has no site a level. Use vae.with_levels(n).")
        return self.ppl.dist.Normal(loc, scale + 0 * loc).to_event(len(self.shape))

    def decoder(self, estimate: Array) -> Any:
        """P_dec(y | z1), around the estimate of x from z1"""
        spread = math.exp(-self.log_snr[0] / 2)
        return self.signal.decoder(self.ppl, estimate, spread).to_event(len(self.shape))

    def prior(self, like: Array, *given: Array) -> Any:
        """P_pri(zN) = N(0, I)"""
        return self.normal(self.ppl.xp.zeros_like(1.0 * like), 1.0)

    def encoder_step(self, level: int, below: Array, *given: Array) -> Any:
        """P_enc(z_l | z_(l-1)) = N(a z_(l-1), 1 - a^2), for a = signal_l / signal_(l-1); z0 is x"""
        now, before = self.log_snr[level - 1], self.log_snr[level - 2] if level > 1 else np.inf
        sigmoid = scipy.special.expit
        shrink, added = sigmoid(now) / sigmoid(before), -sigmoid(-now) * np.expm1(now - before)
        below = self.signal.of(below) if level == 1 else below
        return self.normal(math.sqrt(shrink) * below, math.sqrt(added))

    def decoder_step(self, level: int, above: Array, *given: Array) -> Any:
        """P_dec(z_l | z_(l+1)) = P_enc(z_l | z_(l+1), x = estimate(z_(l+1)))"""
        reverse, at = self.reverse(above, given), constant(self.ppl, self.log_snr[level], above)
        estimate = reverse.estimate(above, at, reverse.output(above, at))
        if level == 0:
            return self.decoder(estimate)
        rise = constant(self.ppl, self.log_snr[level - 1] - self.log_snr[level], above)
        return self.normal(*reverse.step(above, estimate, at, rise))

    def one_level(self, y: Array, *given: Array, simple: bool = False) -> None:
        """The ELBO in expectation, from one random level a row, with its KL in closed form."""
        ppl, x = self.ppl, self.signal.of(y)
        level = self.strata[simple].draw(ppl, x)
        reverse, eps = self.reverse(x, given), ppl.normal(x)
        signal, noise = schedules.signal_and_noise(ppl, level.log_snr, x)
        z = signal * x + noise * eps
        output = reverse.output(z, level.log_snr)
        output_in_bound = ppl.stop_gradient(output) if simple else output
        estimate = reverse.estimate(z, level.log_snr, output_in_bound)
        eps_error = (x - reverse.in_range(estimate)) * signal / noise
        levels = level.kl_weight * self.half_square(eps_error)
        top = scipy.special.expit(self.log_snr[-1])
        prior_at_zero = -math.prod(self.shape) * float(top + np.log1p(-top)) / 2
        prior = float(top) * self.half_square(x) + prior_at_zero
        # Every row decodes z1 with no network; those that drew z1 add what the network gains.
        plain = self.decoder(x + math.exp(-self.log_snr[0] / 2) * eps)
        gain = level.decoder_weight * (self.decoder(estimate).log_prob(y) - plain.log_prob(y))
        with ppl.plate("data", y.shape[0]):
            ppl.divergence("prior", prior)
            ppl.divergence("levels", levels)
            ppl.factor("denoising", gain)
            ppl.sample("y", plain, obs=y)
            if simple:
                error = self.half_square(output - reverse.target(x, eps, level.log_snr))
                ppl.penalty("simple", error + plain.log_prob(y) + gain - prior - levels)

    def half_square(self, x: Array) -> Array:
        """|x|^2 / 2 for each example"""
        return sum_last(self.ppl.xp, x * x, len(self.shape)) / 2

    def training_model(self, y: Array, *given: Array) -> None:
        """`one_level`, with a share `label_dropout` of the labels hidden."""
        if self.classes and given:
            hidden = self.ppl.uniform(1.0 * given[0]) < self.label_dropout
            given = (self.ppl.xp.where(hidden, -1, given[0]),)
        self.one_level(y, *given, simple=self.simple)

    def training_programs(self) -> Any:
        """One random level a row, in place of the whole chain."""
        return self.training_model, no_latents

    def bound(self) -> Bound:
        """The ELBO, from one random level a draw."""
        time = "in continuous time" if self.continuous else f"of {self.levels} levels"
        return Bound(f"the ELBO {time}", self.one_level, no_latents)

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """The weights end as their average over about the last twentieth of the run."""
        return {"lr": 3e-3, "clip": 1.0, "average": min(0.9999, max(0, 1 - 20 / steps))}
