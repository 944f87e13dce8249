"""The mean log-likelihood over a table of decoder outputs, as one matrix product."""

from ppl_vae.backends import Array
from ppl_vae.likelihoods.base import Likelihood
from ppl_vae.likelihoods.bernoulli import Bernoulli
from ppl_vae.likelihoods.normal import Normal


def is_affine(likelihood: Likelihood) -> bool:
    """Whether ln P(y | a) - ln P(y | b) is affine in y, on the scale of 0 to 1."""
    return type(likelihood) in (Bernoulli, Normal) and getattr(likelihood, "unit", 1) == 1


def gain_over_first(likelihood: Likelihood, table: Array, shares: Array, y: Array) -> Array:
    """sum_k shares_k (ln P(y | table_k) - ln P(y | table_0)), for shares of shape (..., k)."""
    xp = likelihood.ppl.xp
    table = table.reshape(len(table), *likelihood.output_shape)
    values = likelihood.elementwise(table)
    at_0, at_1 = (values.log_prob(xp.full_like(table, x)).reshape(len(table), -1) for x in (0, 1))
    at_0, at_1 = at_0 - at_0[:1], at_1 - at_1[:1]
    lines = shares @ xp.concat([xp.sum(at_0, axis=1, keepdims=True), at_1 - at_0], axis=1)
    return lines[..., 0] + xp.sum(lines[..., 1:] * y.reshape(*shares.shape[:-1], -1), axis=-1)
