"""Likelihoods P_dec(y | decoder's output), for use by every family."""

from typing import Any

from ppl_vae.errors import require_choice
from ppl_vae.likelihoods.base import Likelihood
from ppl_vae.likelihoods.bernoulli import Bernoulli
from ppl_vae.likelihoods.categorical import Categorical
from ppl_vae.likelihoods.continuous_bernoulli import ContinuousBernoulli
from ppl_vae.likelihoods.counts import NegativeBinomial, Poisson, ZeroInflatedNegativeBinomial
from ppl_vae.likelihoods.logistic import LogisticMixture
from ppl_vae.likelihoods.normal import Normal
from ppl_vae.likelihoods.student import StudentT

__all__ = [
    "Bernoulli",
    "Categorical",
    "ContinuousBernoulli",
    "Likelihood",
    "LogisticMixture",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
    "ZeroInflatedNegativeBinomial",
    "get_likelihood",
]


def get_likelihood(spec: str | dict[str, Any] | Likelihood, shape: tuple[int, ...]) -> Likelihood:
    """A likelihood for examples of `shape`, from a name, an instance or its JSON form."""
    if not isinstance(spec, Likelihood):
        options = dict(spec) if isinstance(spec, dict) else {"name": spec}
        name = str(options.pop("name", None))
        require_choice("likelihood", name, Likelihood.by_name)
        spec = Likelihood.by_name[name](**options)
    return spec.sized(shape)
