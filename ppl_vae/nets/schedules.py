"""Noise levels: z = signal x + noise eps, where signal^2 = 1 - noise^2 = sigmoid(log-SNR)."""

from typing import NamedTuple

import numpy as np
import scipy
from array_api_compat import device

from ppl_vae.backends import Array, Backend
from ppl_vae.backends.site import pad_right
from ppl_vae.errors import require_choice
from ppl_vae.nets.arithmetic import constant

KNOTS = 1000
WIDEST_LOG_SNR = 25.0
DECODER_SHARE = 0.03
"""How often a deep chain's estimate visits the decoder, whose term the network changes little."""


def signal_and_noise(ppl: Backend, log_snr: Array, like: Array) -> tuple[Array, Array]:
    """Both factors for each row, shaped to multiply `like`."""
    log_snr = pad_right(log_snr, like.ndim - log_snr.ndim)
    signal, noise = (ppl.xp.sqrt(ppl.nn.activation("sigmoid", x)) for x in (log_snr, -log_snr))
    return signal, noise


def knots(name: str, ends: tuple[float, float]) -> np.ndarray:
    """The log-SNR at 1,000 evenly spaced times, falling. `ends` are those of "log_snr"."""
    require_choice("schedule", name, ["log_snr", "linear", "cosine"])
    if name == "log_snr":
        if not (len(ends) == 2 and -WIDEST_LOG_SNR <= min(ends) < max(ends) <= WIDEST_LOG_SNR):
            raise ValueError(f"log_snr takes two different numbers from -25 to 25, not {ends}.")
        return np.linspace(max(ends), min(ends), KNOTS)
    if name == "linear":  # Ho, Jain and Abbeel (2020)
        betas = np.linspace(1e-4, 0.02, KNOTS)
    else:  # Nichol and Dhariwal (2021)
        kept = np.cos((np.linspace(0, 1, KNOTS + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - kept[1:] / kept[:-1], 0.999)
    return -np.log(np.expm1(-np.cumsum(np.log1p(-betas))))


def spaced(log_snr: np.ndarray, count: int) -> np.ndarray:
    """`count` levels at even times, between the same ends. A single one is the noisiest."""
    last = len(log_snr) - 1
    return np.interp(np.linspace(last, 0, count)[::-1], np.arange(last + 1), log_snr)


class Draw(NamedTuple):
    """One level for each row."""

    log_snr: Array
    kl_weight: Array
    """Times |eps - predicted eps|^2 / 2, an unbiased estimate of all levels' KL."""
    decoder_weight: Array
    """1 / its probability at the first level, and otherwise 0."""


class Strata:
    """Draws levels `even`ly or by their expected cost, stratified over rows (Kingma et al. 2021).

    A step of h in log-SNR costs expm1(h) |eps - predicted eps|^2 / 2 at its noisy end, and in
    continuous time h times the mean of that half square over the step.
    """

    def __init__(self, log_snr: np.ndarray, continuous: bool, even: bool) -> None:
        steps = -np.diff(log_snr)
        cost = steps * (0.1 + scipy.special.expit(log_snr[1:]))
        shares = np.r_[(DECODER_SHARE + 1 / len(log_snr)) * cost.sum(), cost]
        shares = np.ones(len(log_snr)) if even or not cost.size else shares
        edges = np.cumsum(shares / shares.sum()).astype(np.float32)[:-1]
        chance = np.diff(np.r_[0, edges.astype(float), 1])
        weight = np.r_[0, steps if continuous else np.expm1(steps)] / chance
        first, spans = (np.arange(len(chance)) == 0) / chance, np.r_[0, steps * continuous]
        self.edges = np.r_[edges, np.float32(2)]
        self.table = np.stack([log_snr, spans, weight, first], axis=1, dtype=np.float32)

    def draw(self, ppl: Backend, like: Array) -> Draw:
        xp, rows = ppl.xp, ppl.xp.arange(like.shape[0], dtype=like.dtype, device=device(like))
        times = (ppl.uniform(rows[:1]) + rows / like.shape[0]) % 1
        index = xp.searchsorted(constant(ppl, self.edges, like), times, side="right")
        at, span, *weights = ppl.nn.embed(constant(ppl, self.table, like), index).T
        return Draw(at + span * ppl.uniform(at), *weights)
