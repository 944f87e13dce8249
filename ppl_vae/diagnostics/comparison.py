"""Several VAEs on the same examples."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ppl_vae.diagnostics import weights
from ppl_vae.diagnostics.diagnosis import diagnose, fingerprint
from ppl_vae.diagnostics.evidence import mean_and_error
from ppl_vae.diagnostics.report import Report
from ppl_vae.diagnostics.subject import Subject
from ppl_vae.errors import DataError, require_choice, require_count
from ppl_vae.vae import VAE

COLUMNS = {
    "log_evidence": "log evidence",
    "elbo": "ELBO",
    "gap": "gap",
    "amortization_gap": "amortization",
    "approximation_gap": "approximation",
}


class Difference(NamedTuple):
    mean: float
    error: float
    """The standard error of the paired differences, which leaves out how hard each example is."""


@dataclass(frozen=True, repr=False)
class Comparison:
    reports: dict[str, Report]
    """By name, from the highest mean log evidence down."""

    @property
    def best(self) -> str:
        return next(iter(self.reports))

    def difference(self, first: str, second: str, of: str = "log_evidence") -> Difference:
        """`first` less `second`, in "log_evidence", "elbo", "gap" or one of the gap's parts."""
        require_choice("of", of, self._columns())
        for name in (first, second):
            require_choice("Each name", name, self.reports)
        paired = getattr(self.reports[first], of) - getattr(self.reports[second], of)
        return Difference(float(paired.mean()), float(paired.std(ddof=1) / math.sqrt(len(paired))))

    def _columns(self) -> list[str]:
        reports = self.reports.values()
        known = [key for key in COLUMNS if all(getattr(r, key) is not None for r in reports)]
        return [key for key in known if key != "gap" or all(r.method != "bound" for r in reports)]

    def __repr__(self) -> str:
        columns, best = self._columns(), self.reports[self.best]
        table = [["", *(COLUMNS[key] for key in columns)]]
        for name, report in self.reports.items():
            table.append([name, *(mean_and_error(getattr(report, key)) for key in columns)])
        for name in list(self.reports)[1:]:
            differences = (self.difference(name, self.best, key) for key in columns)
            table.append(
                [f"{name} - {self.best}", *(f"{d.mean:+.2f} ± {d.error:.2f}" for d in differences)]
            )
        width = max(len(row[0]) for row in table)
        lines = [
            f"  {row[0]:<{width}}" + "".join(f"{cell:>17}" for cell in row[1:]) for row in table
        ]
        labels = {report.measured.label for report in self.reports.values()}
        head = f"{len(best.gap)} examples, mean ± standard error in nats; differences are paired"
        return "\n".join([head, *lines, f"The log evidence is {'; or '.join(sorted(labels))}."])


def compare(
    candidates: Mapping[str, VAE | Report] | Sequence[VAE | Report],
    data: Any = None,
    **settings: Any,
) -> Comparison:
    """Compare VAEs, or reports on them, example by example.

    VAEs are diagnosed on `data` with `settings`, by default with the check "split" alone.
    """
    if not isinstance(candidates, Mapping | list | tuple) or len(candidates) < 2:
        raise ValueError("compare takes two or more VAEs or reports, as a dictionary or a list.")
    if not isinstance(candidates, Mapping):
        candidates = {f"vae {index}": one for index, one in enumerate(candidates)}
    seed = require_count("seed", settings.get("seed", 0), least=0)
    identities = {name: _identity(one, data, seed) for name, one in candidates.items()}
    (first, (examples, masses)), *others = identities.items()
    for name, identity in others:
        if identity[0] != examples:
            raise DataError(
                f"{first!r} and {name!r} see different examples. Use the same data, and the same "
                "binarize= and seed=."
            )
        if identity[1] != masses:
            raise DataError(
                f"Of {first!r} and {name!r}, one gives the data a probability and the other a "
                "density, and the two cannot be compared. Use the same kind of likelihood."
            )
    settings.setdefault("checks", () if settings.get("method") == "importance" else ("split",))
    reports = {
        str(name): one if isinstance(one, Report) else diagnose(one, data, **settings)
        for name, one in candidates.items()
    }
    if len(reports[str(first)].gap) < 2:
        raise DataError("A paired standard error needs at least two examples. Pass more.")
    return Comparison(dict(sorted(reports.items(), key=lambda item: -item[1].log_evidence.mean())))


def _identity(candidate: VAE | Report, data: Any, seed: int) -> tuple[str, set[bool]]:
    """What must agree: the examples, and whether they are scored as discrete."""
    if isinstance(candidate, Report):
        return candidate.fingerprint, {name in candidate.discrete for name in candidate.observed}
    if data is None and isinstance(candidate, VAE):
        raise ValueError("compare needs data= to diagnose a VAE on. Reports need none.")
    role = weights.role_of(candidate)
    admitted = weights.admit_for_scoring(candidate, data, "compare", role, whole=True)
    kinds = {site.discrete for site in admitted.layout.observed.values()}
    return fingerprint(Subject.of(admitted, seed, False).data), kinds
