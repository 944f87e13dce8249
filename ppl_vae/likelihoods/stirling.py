"""Pieces of log-densities in which nothing large cancels (Loader 2000)."""

import math

from ppl_vae.backends import Array, Backend

HALF_LOG_TAU = math.log(2 * math.pi) / 2
SERIES_FROM = 4.0


def stirling_error(ppl: Backend, x: Array) -> Array:
    """ln Gamma(x) - (x - 1/2) ln x + x - ln(2 pi) / 2, for x > 0"""
    xp, large = ppl.xp, x > SERIES_FROM
    small, inverse = xp.where(large, 1.0, x), 1 / xp.where(large, x, SERIES_FROM)
    series = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
    direct = ppl.lgamma(small) - (small - 0.5) * xp.log(small) + small - HALF_LOG_TAU
    return xp.where(large, series, direct)


def deviance(ppl: Backend, x: Array, log_ratio: Array) -> Array:
    """x ln(x / m) + m - x, for log_ratio = ln(m / x)"""
    return x * (ppl.xp.expm1(log_ratio) - log_ratio)
