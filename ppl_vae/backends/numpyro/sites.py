"""Recording a NumPyro program's sample statements as `Site`s."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from ppl_vae.backends.numpyro import bernoulli
from ppl_vae.backends.protocol import Arrays, Intervention
from ppl_vae.backends.site import (
    Kind,
    Plate,
    Site,
    base_of,
    require_shape,
    scored,
    summed_bernoulli,
    unwrap,
)

WRAPPERS = (dist.Independent, dist.MaskedDistribution, dist.ExpandedDistribution)
CATEGORICAL = (dist.CategoricalLogits, dist.CategoricalProbs)


class Intervene(Messenger):
    """Frees and chooses values. Given ones go through `substitute`, which reaches into scans."""

    def __init__(self, how: Intervention) -> None:
        super().__init__()
        self.how = how

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate" and (msg["args"][1] or 0) > msg["args"][0]:
            msg["value"] = jnp.arange(msg["args"][1]) % msg["args"][0]  # a padded batch
        if msg["type"] != "sample":
            return
        kind: Kind = "observed" if msg["is_observed"] else "latent"
        msg["kind"] = "factor" if isinstance(base_of(msg["fn"], WRAPPERS), dist.Unit) else kind
        if msg["kind"] == "observed" and self.how.free:
            msg["value"] = self.how.given.get(msg["name"])
        if msg["value"] is None and self.how.choose:
            msg["value"] = self.how.choose(msg["name"], msg["fn"])
        msg["drawn"] = msg["value"] is None
        if not msg["drawn"]:
            require_shape(msg["name"], msg["kind"], msg["value"], msg["fn"])

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg.get("drawn") and (self.how.detach or not msg["fn"].has_rsample):
            # Where the score function gives the gradient, a partial path would count twice.
            msg["value"], msg["intermediates"] = jax.lax.stop_gradient(msg["value"]), []


def partly_given(how: Intervention, msg: dict[str, Any]) -> Array | None:
    """A `substitute_fn` for `how.kept`. Inside a scan it is called for one step."""
    if msg["type"] != "sample" or msg["name"] not in how.kept:
        return None
    step = msg["infer"].get("_scan_current_index", ...)
    kept, given = (values[msg["name"]][step] for values in (how.kept, how.given))
    return jnp.where(kept, given, msg["fn"].sample(numpyro.prng_key()))


def read_trace(trace: dict[str, Any], score: bool) -> tuple[dict[str, Site], Arrays]:
    """The sites and the subsample indices of a stock trace."""
    plates = {name: msg for name, msg in trace.items() if msg["type"] == "plate"}
    full = {name: msg["args"][0] for name, msg in plates.items()}
    subsamples = {n: msg["value"] for n, msg in plates.items() if len(msg["value"]) < full[n]}
    sites = {}
    for name, msg in trace.items():
        if msg["type"] not in ("sample", "deterministic"):
            continue
        frames = reversed(msg["cond_indep_stack"])
        inside = tuple(Plate(f.name, f.dim, f.size, full.get(f.name, f.size)) for f in frames)
        if msg["type"] == "deterministic":
            sites[name] = Site(name, "deterministic", msg["value"], plates=inside)
            continue
        site = Site(
            name,
            msg["kind"],
            jnp.asarray(msg["value"]),
            msg["fn"],
            scale=1.0 if msg["scale"] is None else msg["scale"],
            plates=inside,
            infer=msg["infer"],
            reparameterized=msg["fn"].has_rsample,
        )
        site = unwrap(site, WRAPPERS)
        sites[name] = rescore(site, site.value, msg["intermediates"]) if score else site
    return sites, subsamples


def rescore(site: Site, value: Array, intermediates: Any = None) -> Site:
    base = site.base
    if type(base) is dist.BernoulliLogits and (
        summed := summed_bernoulli(site, value, jnp.asarray(base.logits), bernoulli.row_sums)
    ):
        return summed

    def log_prob(x: Array) -> Array:
        if isinstance(base, CATEGORICAL):
            x = x.astype(int)
        elif x.dtype == bool or jnp.issubdtype(x.dtype, jnp.unsignedinteger):
            x = x.astype(float)
        if type(base) is dist.BernoulliLogits:
            return bernoulli.log_prob(jnp.asarray(base.logits, float), x.astype(float))
        return base.log_prob(x, intermediates) if intermediates else base.log_prob(x)

    def feasible(x: Array) -> Array:
        return jax.lax.stop_gradient(base.support.feasible_like(x))

    return scored(jnp, replace(site, value=value), log_prob, feasible)


def closed_form_kl(q: Any, p: Any) -> Array | None:
    try:
        return dist.kl_divergence(q, p)
    except NotImplementedError:
        return None


def point_estimate(distribution: Any) -> Array:
    base = base_of(distribution, WRAPPERS)
    value = base.logits.argmax(-1) if isinstance(base, CATEGORICAL) else base.mean
    return jnp.broadcast_to(value, distribution.shape())
