"""Checks that need numbers: values against supports, and examples against their neighbors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.backends.site import Site, counted_values, pad_right
from ppl_vae.core.layout import Layout
from ppl_vae.core.programs import Programs, Run
from ppl_vae.core.table import sum_to_plate
from ppl_vae.errors import DataError, ProgramError

KEPT_ROWS = 3


def _holds(constraint: Any, value: Array) -> Array | None:
    try:
        return constraint.check(value)
    except (AttributeError, NotImplementedError, ValueError):  # it names no static constraint
        return None


def outside_support(xp: Any, site: Site) -> Array:
    """For each entry of the value, whether it counts and is not finite or not in the support."""
    bad = ~xp.isfinite(site.value)
    try:
        inside = _holds(site.base.support, site.value)
    except NotImplementedError:
        inside = None
    if inside is not None and not site.point_mass:
        bad = bad | pad_right(~inside, max(0, site.value.ndim - inside.ndim))
    return bad if site.mask is None else bad & counted_values(xp, site)


def measure_values(programs: Programs, batch: Batch) -> dict[str, Arrays]:
    """For each site of both programs, the facts that `judge_values` reads."""
    xp, facts = programs.ppl.xp, {}
    for side, trace in programs.run(batch)._asdict().items():
        for name, site in trace.scored.items():
            unfit = xp.astype(~xp.isfinite(site.log_density), xp.float32)[None]
            fact = {"not finite": sum_to_plate(xp, site, unfit, programs.plate)[0]}
            if site.kind != "factor":
                fact |= {"outside": outside_support(xp, site), "value": site.value}
            constraints = getattr(type(site.base), "arg_constraints", None)
            for key, constraint in constraints.items() if isinstance(constraints, dict) else ():
                valid = _holds(constraint, vars(site.base)[key]) if key in vars(site.base) else None
                if valid is not None and site.mask is None and site.kind != "factor":
                    fact[f"valid {key}"] = xp.all(xp.asarray(valid))
            facts[f"{side} {name}"] = fact
    return facts


def judge_values(
    layout: Layout, facts: dict[str, Arrays], batch: Batch, rows: Sequence[int]
) -> None:
    for name, site in layout.run.model.of_kind("observed").items():
        fact = facts[f"model {name}"]
        if fact["outside"].any():
            at = tuple(np.argwhere(fact["outside"])[0])
            value = np.broadcast_to(fact["value"], fact["outside"].shape)[at]
            row = (
                f" in row {rows[at[site.row_axis(layout.plate)]]}" if layout.is_local(site) else ""
            )
            if site.multinomial and np.isfinite(value):
                counts = np.broadcast_to(fact["value"], fact["outside"].shape)[at[:-1]]
                raise DataError(
                    f"Site {name!r} observes counts from {counts.min():g} up that sum to "
                    f"{counts.sum():g}{row}, outside the support of its {_family(site)}. Pass "
                    "whole counts from 0, and as total_count each row's sum, or the largest sum "
                    "to Pyro's Multinomial."
                )
            raise DataError(f"Site {name!r} observes {value:g}{row}, {_remedy(site, fact, value)}")
    for side, trace in layout.run._asdict().items():
        for name, site in trace.scored.items():
            fact, where = facts[f"{side} {name}"], f"the {side}'s site {name!r}"
            broken = np.flatnonzero(fact["not finite"]).tolist()
            for index, array in enumerate(batch):
                for bad in (i for i in broken if not np.isfinite(array[i]).all()):
                    raise DataError(
                        f"Row {rows[bad]} of argument {index} holds NaN or inf, which reaches "
                        f"{where}. Drop or fill such values, or keep them from the networks."
                    )
            for key in (key[6:] for key in fact if key.startswith("valid ") and not fact[key]):
                raise ProgramError(
                    f"At {where}, {key}= is not valid for {_family(site)}. Constrain it: a scale "
                    "by softplus or exp, and probabilities by passing logits= instead."
                )
            if site.kind == "latent" and side == "model" and fact["outside"].any():
                raise ProgramError(
                    f"The guide draws values of {name!r} that the model's {_family(site)} cannot "
                    "take. Give the guide a distribution with the same support."
                )
            if broken:
                raise ProgramError(
                    f"The log-density of {where} is not finite. Standardize large data, and look "
                    "for an overflow or a zero scale in what feeds the site."
                )


def _family(site: Site) -> str:
    return type(site.base).__name__.removesuffix("Logits").removesuffix("Probs")


def _remedy(site: Site, fact: Arrays, value: float) -> str:
    if not np.isfinite(value):
        return (
            "and NaN or inf has no likelihood. Drop or fill such values, or mask them: a family "
            "with missing=True takes NaN as missing."
        )
    if _family(site) != "Bernoulli":
        return (
            f"outside the support of its {_family(site)}, {site.base.support}. Correct the data, "
            "or choose a likelihood that covers it."
        )
    rescale = (
        "Divide 0-255 pixels by 255, and binarize" if np.nanmax(fact["value"]) > 1 else "Binarize"
    )
    return (
        f"and a Bernoulli takes only 0 and 1. {rescale} them, as the VAE's "
        "binarize='dynamic' does, or choose likelihood='continuous_bernoulli'."
    )


def measure_coupling(programs: Programs, batch: Batch, strangers: Batch) -> dict[str, Arrays]:
    """How far log-densities move on a second run, and among other neighbors, at fixed latents.

    `strangers` equals `batch` in its first `KEPT_ROWS` rows.
    """
    xp, plate = programs.ppl.xp, programs.plate
    first = programs.run(batch)
    given = first.model.values("latent") | first.guide.values("latent")
    sites = first.model.sites | first.guide.sites
    shared = {name: x for name, x in given.items() if sites[name].plate(plate) is None}
    fresh = programs.run(strangers, shared)
    mixed = fresh.model.values("latent") | fresh.guide.values("latent")
    for name in given.keys() - shared.keys():
        kept = pad_right(xp.arange(len(batch[0])) < KEPT_ROWS, -1 - sites[name].row_axis(plate))
        mixed[name] = xp.where(kept, given[name], mixed[name])
    inner = {name: x for name, x in first.guide.subsamples.items() if name not in plate}
    inner |= {name: x for name, x in first.model.subsamples.items() if name not in plate}
    reruns = {
        "noise": programs.run(batch, given | inner),
        "neighbors": programs.run(strangers, mixed | inner),
    }

    before = _kept(programs, first)
    return {cause: _moved(xp, before, _kept(programs, rerun)) for cause, rerun in reruns.items()}


def _kept(programs: Programs, run: Run) -> Arrays:
    xp, plate = programs.ppl.xp, programs.plate
    return {
        f"{side} {name}": sum_to_plate(xp, site, site.log_density[None], plate)[0, :KEPT_ROWS]
        for side, trace in run._asdict().items()
        for name, site in trace.scored.items()
    }


def _moved(xp: Any, before: Arrays, after: Arrays) -> Arrays:
    return {k: xp.any(xp.abs(after[k] - x) > 1e-5 * (1 + xp.abs(x))) for k, x in before.items()}


def kept_terms(programs: Programs, batch: Batch) -> Arrays:
    return _kept(programs, programs.run(batch))


def compare_same_seed(before: Arrays, after: Arrays) -> dict[str, Arrays]:
    """For a guide that cannot be replayed: one seed gives the kept rows the same latents."""
    return {"noise": dict.fromkeys(before, False), "neighbors": _moved(np, before, after)}


def judge_coupling(layout: Layout, moved: dict[str, Arrays], scoring: bool) -> None:
    for side, trace in layout.run._asdict().items():
        for name, site in trace.scored.items():
            noisy, coupled = (moved[cause][f"{side} {name}"] for cause in ("noise", "neighbors"))
            if not layout.is_local(site):
                if coupled and not noisy and (side == "model" or site.kind == "factor"):
                    raise ProgramError(
                        f"Site {name!r} depends on the batch and lies outside the data plate, so "
                        "it cannot be scaled to the data. Move it into the plate, one term a row."
                    )
            elif scoring and (noisy or coupled) and not site.training_only:
                cause = (
                    "changes between runs at the same latents, as under dropout"
                    if noisy
                    else "depends on the other examples in the batch, as under BatchNorm"
                )
                raise ProgramError(
                    f"The {side}'s site {name!r} {cause} in training mode. Give the programs an "
                    "evaluation mode, such as pv.VAE(..., eval_kwargs={'train': False})."
                )
