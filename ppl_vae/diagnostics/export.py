"""A report as a DataTree, for ArviZ and netCDF."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ppl_vae.diagnostics.report import Report

SAMPLED = ("chain", "draw", "example")
ENCODER = "independent draws from the encoder, as one chain: R-hat and ESS say nothing about them"


def _group(
    arrays: Mapping[str, np.ndarray], leading: tuple[str, ...], examples: Any = None, **attrs: Any
) -> Any:
    """Arrays whose first axes are `leading`; a site's own axes are named after it."""
    from arviz_base import dict_to_dataset

    arrays = {name.replace("/", "."): x for name, x in arrays.items()}  # a slash would be a path
    dims: dict[Any, Any] = {
        name: [*leading, *(f"{name}_dim_{i}" for i in range(x.ndim - len(leading)))]
        for name, x in arrays.items()
    }
    sampled = [dim for dim in leading if dim in ("chain", "draw")]
    coords = {} if examples is None else {"example": examples}
    return dict_to_dataset(arrays, dims=dims, coords=coords, sample_dims=sampled, attrs=attrs)


def _one_chain(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: x[None] for name, x in arrays.items()}


def _figures(report: Report) -> Any:
    names = (
        *("elbo", "log_evidence", "gap", "gap_error", "pareto_k", "importance_ess"),
        *("amortization_gap", "amortization_error", "approximation_gap", "approximation_error"),
    )
    arrays = {name: x for name in names if (x := getattr(report, name)) is not None}
    attrs = {"method": report.measured.label, "good_k": report.good_k, "verdict": report.verdict}
    return _group(arrays, ("example",), **attrs)


def to_tree(report: Report) -> Any:
    """The groups:

    posterior, sample_stats, log_likelihood: the reference chains, on the examples that have them.
        Without a reference, `posterior` holds the encoder's draws, and its `source` says so.
    convergence: each chain's status, and each example's R-hat, ESS and missed mode.
    encoder: the encoder's draws for all examples.
    posterior_predictive, observed_data: by observed site, for all examples.
    diagnostics: the gap, its parts, their errors and Pareto k.
    calibration, bounds, collapse: those checks' arrays.
    """
    from xarray import DataTree

    encoder = _group(_one_chain(report.latents), SAMPLED, source=ENCODER)
    groups = {"posterior": encoder, "encoder": encoder, "diagnostics": _figures(report)}
    groups["observed_data"] = _group(report.observed, ("example",))
    likelihood = next(iter(report.observed)) if len(report.observed) == 1 else "observed"
    if reference := report.reference:
        rows = reference.examples
        groups["posterior"] = _group(reference.latents, SAMPLED, rows, source=reference.method)
        groups["sample_stats"] = _group(reference.stats, SAMPLED, rows)
        groups["log_likelihood"] = _group({likelihood: reference.log_likelihood}, SAMPLED, rows)
        names = ("r_hat", "ess", "converged", "missed_mode")
        by_example = _group({name: getattr(reference, name) for name in names}, ("example",), rows)
        groups["convergence"] = by_example.assign_coords(chain=groups["posterior"].chain).assign(
            status=(("chain", "example"), reference.status),
            from_prior=("chain", reference.from_prior),
        )
    else:
        groups["log_likelihood"] = _group({likelihood: report.log_likelihood[None]}, SAMPLED)
    if report.predictive:
        source = "the decoder's draws at the encoder's latents"
        groups["posterior_predictive"] = _group(
            _one_chain(report.predictive), SAMPLED, source=source
        )
    if found := report.calibration:
        groups["calibration"] = _group(
            found.latents | {"log_likelihood": found.likelihood}, ("simulation",)
        )
    if report.bounds:
        groups["bounds"] = _group(vars(report.bounds), ("simulation",))
    if collapse := report.collapse:
        arrays = {
            f"{name}_{key}": getattr(level, key)
            for name, level in collapse.levels.items()
            for key in ("unit_kl", "activity")
        }
        attrs = {key: value for key, value in vars(collapse).items() if key != "levels"}
        groups["collapse"] = _group(arrays, (), **attrs)
    return DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})
