"""The record of one sample site, the same on both back ends."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ppl_vae.backends.protocol import Array, Arrays
from ppl_vae.errors import ProgramError

Kind = Literal["latent", "observed", "factor", "deterministic"]
PENALTY = {"is_auxiliary": True, "training_only": True}
DIVERGENCE = {"is_auxiliary": True, "divergence": True}
RECORD = "record/"
MULTINOMIALS = ("Multinomial", "MultinomialLogits", "MultinomialProbs", "DirichletMultinomial")


class Plate(NamedTuple):
    name: str
    dim: int
    size: int
    full_size: int


@dataclass(frozen=True)
class Site:
    name: str
    kind: Kind
    value: Array
    distribution: Any = None
    base: Any = None
    """The distribution without its `to_event`, `mask` and `expand` wrappers."""
    unit_dims: int = 0
    """How many independent axes `to_event` folded into the event."""
    mask: Array | bool | None = None
    """False where a unit does not count. Broadcasts against `unit_log_density`."""
    scale: Array | float = 1.0
    """The training weight: `scale` handlers times plate subsampling."""
    plates: tuple[Plate, ...] = ()
    infer: Mapping[str, Any] = field(default_factory=dict)
    reparameterized: bool = False
    unit_log_density: Array = None
    """None for an observation whose units were summed without being stored."""
    log_density: Array = None
    """Masked and unscaled, with an axis for each plate."""

    def plate(self, names: Collection[str]) -> Plate | None:
        return next((plate for plate in self.plates if plate.name in names), None)

    def row_axis(self, plate: Collection[str]) -> int:
        """The axis of `value`, counted from the right, along which a plate runs."""
        found = self.plate(plate)
        assert found is not None
        return found.dim - len(self.distribution.event_shape)

    def subsampling(self, apart_from: Collection[str]) -> float:
        """The factor that makes up for the subsampling of all plates but one."""
        return math.prod(p.full_size / p.size for p in self.plates if p.name not in apart_from)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return (*self.distribution.batch_shape, *self.distribution.event_shape)

    @property
    def discrete(self) -> bool:
        try:
            return bool(self.base.support.is_discrete)
        except (AttributeError, NotImplementedError):  # users' distributions may name no support
            return False

    @property
    def point_mass(self) -> bool:
        return type(self.base).__name__ == "Delta"

    @property
    def multinomial(self) -> bool:
        """Whether it shares a total out among classes, and is scored given that total."""
        return type(self.base).__name__ in MULTINOMIALS

    @property
    def auxiliary(self) -> bool:
        return bool(self.infer.get("is_auxiliary"))

    @property
    def enumerated(self) -> bool:
        return self.kind == "latent" and bool(self.infer.get("enumerate"))

    @property
    def in_kl(self) -> bool:
        """Whether a model's site is part of the KL terms, and not of the reconstruction."""
        return self.kind == "latent" or bool(self.infer.get("divergence"))

    @property
    def training_only(self) -> bool:
        return bool(self.infer.get("training_only"))


@dataclass(frozen=True)
class Trace:
    """One run of one program."""

    sites: dict[str, Site]
    subsamples: Arrays
    buffers: Arrays

    def of_kind(self, *kinds: Kind) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind in kinds}

    @property
    def scored(self) -> dict[str, Site]:
        return self.of_kind("latent", "observed", "factor")

    def values(self, *kinds: Kind) -> Arrays:
        return {name: site.value for name, site in self.of_kind(*kinds).items()}


def sum_last(xp: Any, x: Array, dims: int) -> Array:
    return xp.sum(x, axis=tuple(range(-dims, 0))) if dims else x


def move_axis(xp: Any, x: Array, source: int, destination: int) -> Array:
    """`moveaxis`, for which torch's vmap has no rule."""
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return x if order == sorted(order) else xp.permute_dims(x, tuple(order))


def pad_right(x: Array, dims: int) -> Array:
    return x[(..., *[None] * dims)] if dims else x


def counted_values(xp: Any, site: Site) -> Array:
    """For each entry of the site's value, whether no mask hides it."""
    counted = xp.ones_like(site.value, dtype=xp.bool)
    if site.mask is None:
        return counted
    return counted & (site.mask is not False and pad_right(site.mask, len(site.base.event_shape)))


def unwrap(site: Site, wrappers: tuple[type, ...]) -> Site:
    """Fill in `base`, `unit_dims` and `mask` by peeling the distribution's wrappers."""
    base, unit_dims, masks = site.distribution, 0, [(site.mask, 0)]
    while type(base) in wrappers:
        masks.append((getattr(base, "_mask", None), unit_dims))
        unit_dims += getattr(base, "reinterpreted_batch_ndims", 0)
        base = base.base_dist
    combined = None
    for mask, depth in masks:
        if mask is False:
            combined = False
            break
        if mask is not None and mask is not True:
            mask = pad_right(mask, unit_dims - depth)
            combined = mask if combined is None else combined & mask
    return replace(site, base=base, unit_dims=unit_dims, mask=combined)


def base_of(distribution: Any, wrappers: tuple[type, ...]) -> Any:
    return unwrap(Site("", "latent", None, distribution), wrappers).base


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _trimmed(shape[1:]) if shape[:1] == (1,) else tuple(shape)


def require_shape(name: str, kind: Kind, value: Array, distribution: Any) -> None:
    """Refuse a value that its distribution would broadcast, or be broadcast to."""
    found, drawn = tuple(np.shape(value)), tuple(distribution.shape())
    if kind not in ("latent", "observed") or _trimmed(found) == _trimmed(drawn):
        return
    shapes = f"has shape {found}, and its distribution {drawn}"
    if kind == "observed":
        raise ProgramError(
            f"The observation at site {name!r} {shapes}. They must be equal, or values would be "
            "broadcast and counted wrongly. Check the data's shape, add a forgotten "
            ".to_event(...), or reshape one of them."
        )
    raise ProgramError(
        f"The guide's value for site {name!r} {shapes} in the model. Give both the same shape, "
        "with .expand(...) and .to_event(...)."
    )


def scored(
    xp: Any, site: Site, log_prob: Callable[[Array], Array], feasible: Callable[[Array], Array]
) -> Site:
    """Fill in the log-densities, given the base distribution's `log_prob`."""
    shape = site.shape[: len(site.distribution.batch_shape) + site.unit_dims]
    if site.mask is False:
        unit = xp.zeros(shape)
    elif site.mask is None:
        unit = log_prob(site.value)
    else:
        value = site.value
        if site.kind == "observed":  # a masked NaN would still poison the gradient
            keep = pad_right(site.mask, len(site.base.event_shape))
            value = xp.where(keep, value, feasible(value))
        unit = xp.where(site.mask, log_prob(value), 0.0)
    if tuple(unit.shape) != shape:
        unit = unit + xp.zeros(shape, dtype=unit.dtype)
    return replace(site, unit_log_density=unit, log_density=sum_last(xp, unit, site.unit_dims))


def summed_bernoulli(
    site: Site, value: Array, logits: Array, row_sums: Callable[[Array, Array, int], Array]
) -> Site | None:
    """Score an unmasked observation of bits, which is the largest elementwise cost of most steps.

    ln P = sum (x l - max(l, 0)) + sum ln sigmoid(|l|). Logarithms are slow and each sigmoid is at
    least a half, so `row_sums(logits, x, group)` multiplies groups of them first.
    """
    whole = tuple(logits.shape) == tuple(np.shape(value)) == site.shape
    if site.kind != "observed" or site.mask is not None or not (whole and site.unit_dims):
        return None
    size = math.prod(site.shape[-site.unit_dims :])
    rows = (*site.shape[: -site.unit_dims], size)
    group = max(count for count in range(1, 9) if size % count == 0)
    log_density = row_sums(logits.reshape(rows), value.reshape(rows), group)
    return replace(site, value=value, unit_log_density=None, log_density=log_density)


def failing_site(error: BaseException) -> tuple[str, Any] | None:
    """The name and distribution of the sample statement at which a program raised."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        message = frame.f_locals.get("msg") if frame.f_code.co_name == "apply_stack" else None
        if message and message["type"] == "sample":
            return message["name"], message["fn"]
    return None


def refuse_outer_handler(handler: object) -> None:
    name = type(handler).__name__.lower().removesuffix("messenger")
    if name in ("scale", "mask", "plate", "condition", "substitute", "replay"):
        raise ProgramError(f"A {name} handler around the loss would be ignored. Wrap the programs.")


def refuse_unknown(what: str, unknown: object, known: object) -> ValueError:
    return ValueError(f"The programs have no {what} named {unknown}. They have {known}.")
