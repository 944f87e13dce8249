"""Recording a Pyro program's sample statements as `Site`s."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import array_api_compat.torch as xp
import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_vae.backends.protocol import Arrays, Intervention
from ppl_vae.backends.pyro import bernoulli, kernels, multinomial
from ppl_vae.backends.site import (
    MULTINOMIALS,
    Kind,
    Plate,
    Site,
    base_of,
    require_shape,
    scored,
    summed_bernoulli,
    unwrap,
)
from ppl_vae.errors import ProgramError

WRAPPERS = (
    dist.Independent,
    torch.distributions.Independent,
    MaskedDistribution,
    ExpandedDistribution,
)


class OutOfPlaceNoise(TorchFunctionMode):
    """torch's samplers fill an empty tensor in place, which vmap cannot vary by particle."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.normal_ and len(args) == 1 and not kwargs:
            return torch.randn(args[0].shape, dtype=args[0].dtype, device=args[0].device)
        if func is torch.bernoulli and len(args) == 1 and not kwargs:  # the same draws, faster
            return (
                torch.rand(args[0].shape, dtype=args[0].dtype, device=args[0].device) < args[0]
            ).to(args[0].dtype)
        if func is Tensor.clamp_ and list(kwargs or ()) == ["min"]:  # Gamma's, which vmap lacks
            return args[0].clamp_min_(kwargs["min"])
        if func in (Tensor.uniform_, Tensor.exponential_, Tensor.cauchy_):
            args = (torch.rand_like(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def _kind(msg: dict[str, Any]) -> Kind:
    if msg["infer"].get("_deterministic"):
        return "deterministic"
    if isinstance(base_of(msg["fn"], WRAPPERS), dist.Unit):
        return "factor"
    return "observed" if msg["is_observed"] else "latent"


class Recorder(Messenger):
    """Applies an intervention and records the sites. Outer handlers see nothing."""

    def __init__(self, how: Intervention) -> None:
        super().__init__()
        self.how = how
        self.sites: dict[str, Site] = {}
        self.subsamples: Arrays = {}

    def _process_message(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True
        if msg["type"] != "sample":
            return
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            if msg["value"] is None and (fn.subsample_size or 0) > fn.size:
                msg["value"] = torch.arange(fn.subsample_size) % fn.size  # a padded batch
            msg["value"] = self.how.given.get(name, msg["value"])
            return
        msg["kind"] = kind = _kind(msg)
        if (kind == "latent" and msg["value"] is None) or (kind == "observed" and self.how.free):
            value = self.how.given.get(name)
            if value is None:
                value = self._new_value(msg)
            elif name in self.how.kept:
                value = torch.where(self.how.kept[name], value, self._new_value(msg))
            msg["value"] = value.detach() if self.how.detach else value
        require_shape(name, kind, msg["value"], fn)

    def _new_value(self, msg: dict[str, Any]) -> Tensor:
        fn, base = msg["fn"], base_of(msg["fn"], WRAPPERS)
        chosen = self.how.choose(msg["name"], fn) if self.how.choose else None
        if msg["value"] is not None and type(base).__name__ in MULTINOMIALS:
            # All that is ever chosen for an observation is its mean.
            observed = msg["value"].reshape(fn.shape())
            return multinomial.like(base, observed, mean=chosen is not None)
        if chosen is not None:
            return chosen
        with OutOfPlaceNoise():
            return fn(*msg["args"], **msg["kwargs"])

    def _postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample":
            return
        name = msg["name"]
        if site_is_subsample(msg):
            if len(msg["value"]) < msg["fn"].size:
                self.subsamples[name] = msg["value"]
            return
        if name in self.sites:
            raise ProgramError(f"Two sites are named {name!r}. Give each its own name.")
        plates = tuple(
            Plate(frame.name, frame.dim, frame.size, frame.full_size or frame.size)
            for frame in msg["cond_indep_stack"]
            if frame.vectorized
        )
        site = Site(
            name,
            msg["kind"],
            torch.as_tensor(msg["value"]),
            msg["fn"],
            mask=msg["mask"],
            scale=msg["scale"],
            plates=tuple(_sized(plate, msg["fn"]) for plate in plates),
            infer=msg["infer"],
            reparameterized=msg["fn"].has_rsample,
        )
        self.sites[name] = unwrap(site, WRAPPERS)


def _sized(plate: Plate, fn: Any) -> Plate:
    """A plate declared without a size takes it from the distribution."""
    if plate.size != -1:
        return plate
    size = fn.batch_shape[plate.dim] if len(fn.batch_shape) >= -plate.dim else 1
    return plate._replace(size=size, full_size=size)


def rescore(site: Site, value: Tensor) -> Site:
    base = site.base
    if type(base) is dist.Bernoulli and (
        summed := summed_bernoulli(site, value, base.logits, bernoulli.row_sums)
    ):
        return summed

    def log_prob(x: Tensor) -> Tensor:
        if not (x.is_floating_point() or isinstance(base, torch.distributions.Categorical)):
            x = x.to(torch.get_default_dtype())
        if type(base) is dist.Bernoulli:
            return bernoulli.log_prob(base.logits, x)
        if isinstance(base, torch.distributions.Categorical):  # a bad index would kill a GPU
            inside = x.clamp(0, base.logits.shape[-1] - 1)
            return torch.where(inside == x, kernels.pick(base.logits, inside), -torch.inf)
        return base.log_prob(x)

    def feasible(x: Tensor) -> Tensor:
        zeros = torch.zeros_like(x)
        if site.discrete:
            return zeros
        return torch.distributions.transform_to(base.support)(zeros).detach()

    return scored(xp, replace(site, value=value), log_prob, feasible)


def closed_form_kl(q: Any, p: Any) -> Tensor | None:
    try:
        return torch.distributions.kl_divergence(q, p)
    except NotImplementedError:
        return None


def point_estimate(distribution: Any) -> Tensor:
    base = base_of(distribution, WRAPPERS)
    categorical = isinstance(base, torch.distributions.Categorical)
    value = base.logits.argmax(-1) if categorical else base.mean
    value = base.mode if isinstance(base, torch.distributions.OneHotCategorical) else value
    return value.expand(distribution.shape())
