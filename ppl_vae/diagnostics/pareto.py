"""The Pareto shape k of each example's importance weights (Vehtari et al. 2024)."""

import math
import warnings

import numpy as np

FEWEST_DRAWS = 30
# Float32 log-densities carry about this much rounding, relative to their size.
ROUNDING = 1e-5


def good_k(draws: int) -> float:
    """The largest k at which an estimate from this many draws can be trusted."""
    return min(1 - 1 / math.log10(draws), 0.7)


def pareto_k(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """k and a label for each row of (examples, draws).

    ArviZ is given only tails that it can fit: it raises on tied ones, and some versions call a
    collapsed one excellent. "flat" weights are all equal, and "tied" ones repeat their largest
    values: both have no tail, and k = -inf. In "collapsed" ones a few draws hold all the weight,
    and k = inf.
    """
    from arviz_stats.base import array_stats

    log_weights = np.asarray(log_weights, np.float64)
    draws = log_weights.shape[1]
    tail_size = int(3 * math.sqrt(draws)) if draws > 225 else draws // 5
    ordered = np.sort(log_weights, axis=1)
    top = np.nan_to_num(ordered[:, -1:], neginf=0.0)
    tail = np.exp(ordered[:, -tail_size - 1 :] - top)
    excess = tail[:, 1:] - tail[:, :1]
    quartile = excess[:, int(tail_size / 4 + 0.5) - 1]
    fits = (quartile > excess[:, 0]) & (quartile > 1e-290)

    labels = np.where(fits, "fitted", "tied").astype("U9")
    labels[~fits & (tail[:, tail_size // 4] < 1e-3)] = "collapsed"
    flat = top[:, 0] - ordered[:, 0] <= ROUNDING * np.maximum(10, np.abs(top[:, 0]))
    labels[flat] = "flat"
    k = np.where(labels == "collapsed", np.inf, -np.inf)
    chosen = labels == "fitted"
    if chosen.any():
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            k[chosen] = array_stats.psislw(-log_weights[chosen], axis=-1)[1]  # it negates them
    labels[np.isnan(k)] = "collapsed"
    return np.where(np.isnan(k), np.inf, k), labels
