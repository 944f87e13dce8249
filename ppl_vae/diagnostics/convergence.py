"""Which chains of one example can stand for its posterior."""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import numpy as np

WORST_R_HAT, LEAST_ESS = 1.05, 100
LEAST_ACCEPTANCE, MOST_DIVERGING = 0.3, 0.05
NEGLIGIBLE = math.log(100)
"""A region is negligible beside one that holds a hundred times its mass."""
MOST_COORDINATES = 256


class Mixing(NamedTuple):
    r_hat: float
    ess: float


def chain_status(
    position: np.ndarray, log_joint: np.ndarray, acceptance: np.ndarray, diverging: np.ndarray
) -> np.ndarray:
    """ "ok", "stuck" or "stranded" for each chain, from (chains, draws, continuous coordinates).

    A stuck chain rejects or diverges. A stranded one sits in a mode of negligible mass, by the
    Gaussian estimate ln mass = E ln P_gen(y, z) + sum ln sd(z) + constant.
    """
    with np.errstate(all="ignore"):
        mass = log_joint.mean(axis=1) + np.log(position.std(axis=1)).sum(axis=-1)
    stuck = (acceptance.mean(axis=1) < LEAST_ACCEPTANCE) | (diverging.mean(axis=1) > MOST_DIVERGING)
    stuck |= ~np.isfinite(mass)
    if stuck.all():
        return np.full(len(stuck), "stuck", "U8")
    noise = np.median(log_joint[~stuck].std(axis=1)) / 2
    stranded = mass < mass[~stuck].max() - NEGLIGIBLE - noise
    return np.where(stuck, "stuck", np.where(stranded, "stranded", "ok"))


def mixing(position: np.ndarray, log_joint: np.ndarray) -> Mixing:
    """ArviZ's worst rank R-hat and least bulk ESS, over the coordinates and the log-density."""
    from arviz_stats.base import array_stats

    if len(position) < 2:
        return Mixing(math.inf, 0.0)
    stride = max(1, math.ceil(position.shape[-1] / MOST_COORDINATES))
    series = np.concatenate([log_joint[None], np.moveaxis(position[..., ::stride], -1, 0)])
    series = series[np.ptp(series, axis=(1, 2)) > 0]  # a discrete unit may be certain
    if not len(series):
        return Mixing(1.0, float(log_joint.size))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        r_hat = array_stats.rhat(series, chain_axis=-2, draw_axis=-1)
        ess = array_stats.ess(series, chain_axis=-2, draw_axis=-1)
    return Mixing(float(np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf).max()), float(ess.min()))


def misses_a_mode(log_weights: np.ndarray, status: np.ndarray, from_prior: np.ndarray) -> bool:
    """Whether a sound chain from the prior stays where the encoder has next to no mass.

    There, P_gen(y, z) / P_enc(z | y) is far above its value wherever the encoder's own chains go.
    """
    ours, others = log_weights[~from_prior], log_weights[from_prior & (status == "ok")]
    reach = np.median(np.quantile(ours, 0.95, axis=1, method="nearest"))
    return bool((np.quantile(others, 0.25, axis=1, method="nearest") > reach + 1).any())
