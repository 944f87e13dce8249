"""The mean log-likelihood over a table of decoder outputs, as one matrix product."""

from ppl_vae.backends import Array
from ppl_vae.likelihoods.base import Likelihood
from ppl_vae.likelihoods.bernoulli import Bernoulli
from ppl_vae.likelihoods.normal import Normal


def is_affine(likelihood: Likelihood) -> bool:
    """Whether ln P(y | a) - ln P(y | b) is affine in y."""
    return type(likelihood) in (Bernoulli, Normal)


def gain_over_first(likelihood: Likelihood, table: Array, shares: Array, y: Array) -> Array:
    """sum_k shares_k (ln P(y | table_k) - ln P(y | table_0)), for shares of shape (..., k).

    Each line is taken through the first mean, so that little cancels for data far from 0.
    """
    ppl, xp = likelihood.ppl, likelihood.ppl.xp
    table = table.reshape(len(table), *likelihood.output_shape)
    values = likelihood.elementwise(table)
    slopes = table - table[0]
    if isinstance(likelihood, Normal):
        loc, scale = likelihood.loc_and_scale(table)
        slopes = (loc - loc[0]) / scale**2
    center = ppl.stop_gradient(values.mean[0])
    heights = values.log_prob(xp.broadcast_to(center, table.shape)).reshape(len(table), -1)
    heights = xp.sum(heights - heights[0], axis=1, keepdims=True)
    lines = shares @ xp.concat([heights, slopes.reshape(len(table), -1)], axis=1)
    offsets = (y - center).reshape(*shares.shape[:-1], -1)
    return lines[..., 0] + xp.sum(lines[..., 1:] * offsets, axis=-1)
