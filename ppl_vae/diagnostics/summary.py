"""A report as a short table, for the terminal and for the page."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl_vae.diagnostics.evidence import mean_and_error

if TYPE_CHECKING:
    from ppl_vae.diagnostics.report import Report

WIDTH = 100
FEW_EFFECTIVE_DRAWS = 10


class Row(NamedTuple):
    name: str
    value: str
    remark: str = ""


def title(report: Report) -> str:
    return f"Posterior gap on {len(report.gap)} examples, mean ± standard error in nats"


def _mean(name: str, values: np.ndarray, remark: str = "") -> Row:
    return Row(name, mean_and_error(values).strip(), remark)


def rows(report: Report) -> Iterator[Row]:
    yield _mean("ELBO", report.elbo)
    yield _mean("log evidence", report.log_evidence, report.measured.label)
    if report.method == "bound":
        yield from (_mean(f"  KL of {name}", kl) for name, kl in report.score.kl.items())
        return
    remark = "KL(encoder, true posterior)"
    if report.gap_error.any() and np.isfinite(report.gap_error).all():
        remark += f"; Monte Carlo error {np.median(report.gap_error):.2f} an example"
    yield _mean("gap", report.gap, remark)
    if report.amortization_gap is not None and report.approximation_gap is not None:
        yield _mean(
            "  amortization",
            report.amortization_gap,
            "at least; closed by fitting each example's guide",
        )
        yield _mean("  approximation", report.approximation_gap, "left by the guide's family")
    if report.bounds:
        width = report.bounds.width
        yield _mean("bounds apart", width, f"on log p(y), for {len(width)} examples from the model")
    if report.method != "declared" and "undefined" not in report.tail:
        share = np.mean(report.pareto_k > report.good_k)
        yield Row("Pareto k", f"{share:.0%}", f"of examples above {report.good_k:.2f}")
        ess = report.importance_ess
        remark = f"of examples below {FEW_EFFECTIVE_DRAWS}; median {np.median(ess):.0f}"
        share = np.mean(ess < FEW_EFFECTIVE_DRAWS)
        yield Row("importance ESS", f"{share:.0%}", f"{remark} of {report.score.draws} draws")
    yield from _checks(report)


def _checks(report: Report) -> Iterator[Row]:
    if reference := report.reference:
        remark = f"examples converged, by {reference.method}"
        if failed := np.sum(reference.status != "ok"):
            remark += f"; {failed} of {reference.status.size} chains set aside"
        yield Row("reference", f"{reference.converged.sum()} of {len(reference.examples)}", remark)
    if found := report.calibration:
        remark = (
            f"log p(y | z) is {'outside' if found.likelihood_fails else 'inside'} its band; "
            f"{found.unit_fails.sum()} of {len(found.units)} units are outside"
        )
        yield Row("calibration", "passes" if found.passes else "fails", remark)
    if collapse := report.collapse:
        levels = ", ".join(f"{name} {level.kl:.2f}" for name, level in collapse.levels.items())
        yield Row(
            "active units",
            f"{collapse.count('active')} of {collapse.units}",
            f"KL to the prior: {levels}",
        )
        if not math.isnan(collapse.mutual_information):
            remark = f"between y and z; the estimate cannot exceed {collapse.information_limit:.2f}"
            yield Row("information", f"{collapse.mutual_information:.2f}", remark)
        remark = "energy test that the aggregate posterior is the prior"
        yield Row("aggregate", f"p = {collapse.aggregate_p:.3f}", remark)


def notes(report: Report) -> list[str]:
    skipped = [f"No {check}, because {reason}." for check, reason in report.skipped.items()]
    return [*skipped, *report.score.notes]


def as_text(report: Report) -> str:
    table = [f"  {row.name:<16}{row.value:>15}  {row.remark}".rstrip() for row in rows(report)]
    sentences = [*report.findings.values(), *notes(report)]
    wrapped = [textwrap.fill(text, WIDTH, subsequent_indent="  ") for text in sentences]
    return "\n".join([title(report), *table, *wrapped])
