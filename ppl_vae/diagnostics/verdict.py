"""From a report's numbers to findings: each has a name, and a sentence with the remedy."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ppl_vae.diagnostics.report import Report

SMALL_GAP = 0.1
"""Nats, below which a mean gap or a part of it is no finding."""
NOTABLE_SHARE = 0.25
LOOSE_BOUNDS = 0.05
"""The width of the two-sided bounds, as a share of the gap, above which the annealing was short."""
UNRELIABLE_SHARE = 0.1
SURPRISING = 0.005
UNINFORMED = 0.2
"""An encoder that explains less than this share of how the best means vary has learned nothing."""

Findings = Iterator[tuple[str, str]]


def findings(report: Report) -> dict[str, str]:
    if report.method == "declared":
        return {
            "declared": f"The gap is zero, unmeasured: the log evidence is {report.measured.label}."
        }
    if report.method == "bound":
        return {"unmeasured": "The gap is unknown: the log evidence is at least the ELBO."}
    faults = dict([*_gap(report), *_modes(report), *_calibration(report), *_collapse(report)])
    doubts = dict([*_understated(report), *_annealing(report), *_tails(report), *_chains(report)])
    if "missed_mode" in faults and report.gap.mean() < SMALL_GAP:
        faults["missed_mode"] += " The gap above does not count that mass."
    return (faults | doubts or dict(_clean(report))) | dict(_aggregate(report))


def nats(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 1 else f"{value:.2f}"


def _noise(errors: np.ndarray) -> float:
    """The Monte Carlo standard error of a mean over examples."""
    return math.sqrt(np.sum(errors**2)) / len(errors)


def _gap(report: Report) -> Findings:
    gap = float(report.gap.mean())
    if not math.isfinite(gap):
        yield (
            "impossible",
            f"For {np.sum(~np.isfinite(report.gap))} examples the encoder draws latents that the "
            "model rules out, so the gap is infinite: give the guide the model's support.",
        )
    elif gap < SMALL_GAP:
        return
    elif gap < 2 * _noise(report.gap_error):
        yield (
            "noisy",
            f"A gap of {nats(gap)} nats is within its error: take more examples or draws.",
        )
    elif report.amortization_gap is None:
        least = "" if report.method == "exact" else "at least "
        advice = "" if "split" in report.skipped else " The check 'split' tells why."
        yield "gap", f"The encoder is {least}{nats(gap)} nats from the posterior.{advice}"
    else:
        yield from _split(report, gap, float(report.amortization_gap.mean()))


def _split(report: Report, gap: float, amortization: float) -> Findings:
    amortization = min(max(amortization, 0.0), gap)
    richer = "such as a low-rank Normal or a flow"
    if report.latents.keys() <= report.discrete:
        richer = "in which more units depend on each other"
    parts = {"amortization": amortization, "approximation": gap - amortization}
    remedies = {
        "amortization": "enlarge the encoder or train it longer",
        "approximation": f"give the guide a richer family, {richer}",
    }
    for rank, name in enumerate(sorted(parts, key=lambda name: -parts[name])):
        if rank == 0 or parts[name] >= max(SMALL_GAP, NOTABLE_SHARE * gap):
            yield name, f"{nats(parts[name])} of {nats(gap)} nats is {name}: {remedies[name]}."
            if name == "amortization":
                yield from _misfit(report)


def _misfit(report: Report) -> Findings:
    """How the encoder's marginals differ from those of the guide fitted to each example.

    Between Normals, KL = shift^2 / 2 + (r^2 - 1) / 2 - ln r, for a ratio r of widths.
    """
    assert report.refined
    names = [name for name in report.refined.mean if name in report.latents]
    if not names:
        return

    def flat(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([x.reshape(len(x), -1) for x in arrays], axis=1, dtype=np.float64)

    mean = flat([report.latents[name].mean(axis=0) for name in names])
    variance = flat([report.latents[name].var(axis=0, ddof=1) for name in names])
    best = flat([report.refined.mean[name] for name in names])
    best_variance = np.maximum(flat([report.refined.variance[name] for name in names]), 1e-30)
    ratio, draws = np.maximum(variance / best_variance, 1e-30), len(report.log_likelihood)
    width = (ratio - 1 - np.log(ratio)) / 2
    costs = {
        "shifted": np.sum((mean - best) ** 2 / best_variance - ratio / draws) / 2,
        "narrow": np.sum(width[ratio < 1]),
        "wide": np.sum(width[ratio > 1]),
    }
    signal = np.sum(best.var(axis=0) / best_variance.mean(axis=0))
    missed = np.sum((mean - best).var(axis=0) / best_variance.mean(axis=0))
    worst = max(costs, key=lambda name: costs[name])
    if len(mean) >= 8 and signal > 2 * SMALL_GAP and missed > (1 - UNINFORMED) * signal:
        yield "untrained", "The encoder's means hardly follow the data, as if it were untrained."
    elif worst == "shifted":
        distance = math.sqrt(max(0, 2 * costs[worst]) / mean.size)
        yield worst, f"Mostly the encoder is shifted, by {distance:.2f} standard deviations (RMS)."
    else:
        chosen = ratio < 1 if worst == "narrow" else ratio > 1
        factor = math.exp(np.average(np.log(ratio[chosen]), weights=width[chosen]) / 2)
        yield worst, f"Mostly the encoder is too {worst}, with {factor:.2g} times the best spread."


def _modes(report: Report) -> Findings:
    if report.reference and report.reference.missed_mode.any():
        missed = report.reference.missed_mode
        yield (
            "missed_mode",
            f"For {missed.sum()} of {len(missed)} examples the posterior has a mode that the "
            "encoder misses: use a guide with several modes, or train with importance weights.",
        )


def _calibration(report: Report) -> Findings:
    found = report.calibration
    if found and not found.passes:
        parts = ["log p(y | z)"] * found.likelihood_fails
        parts += [f"{found.unit_fails.sum()} of {len(found.units)} units"] * bool(
            found.unit_fails.any()
        )
        yield (
            "miscalibrated",
            f"On the model's own data the encoder is miscalibrated in {' and '.join(parts)}.",
        )


def _collapse(report: Report) -> Findings:
    if report.collapse and (count := report.collapse.count("collapsed")):
        levels = report.collapse.levels
        dead = [repr(name) for name, level in levels.items() if level.collapsed.all()]
        whole = f", all of {' and '.join(dead)} among them" if dead and len(levels) > 1 else ""
        yield (
            "collapsed",
            f"{count} of {report.collapse.units} units have collapsed to the prior{whole}: drop "
            "them, or train with pv.ELBO(warmup=..., free_bits=...).",
        )


def _aggregate(report: Report) -> Findings:
    """An exact encoder can show this too, so it does not stand against a clean verdict."""
    if report.collapse and report.collapse.aggregate_p < SURPRISING:
        yield (
            "aggregate",
            "Over all examples the latents do not follow the prior, so the decoder is also asked "
            "for latents that it seldom saw: a learned prior, such as a mixture, may fit better.",
        )


def _understated(report: Report) -> Findings:
    """Each fitted guide's ELBO is a lower bound too, and may show the estimate to be short."""
    if report.approximation_gap is None or report.approximation_error is None:
        return
    short = -report.approximation_gap.mean()
    if short > max(SMALL_GAP, 3 * _noise(report.approximation_error)):
        yield (
            "understated",
            f"The fitted guides' ELBO exceeds the estimated log evidence by {nats(short)} nats, so "
            "the gap is at least that much larger: anneal, with more temperatures.",
        )


def _annealing(report: Report) -> Findings:
    if report.bounds is None:
        return
    width = report.bounds.width
    if not np.isfinite(width).all():
        yield "loose_bounds", "The posterior reaches past the guide's support: the gap is too low."
        return
    # From the median, so that a few very wide examples count as evidence and not as noise.
    noise = 1.48 * np.median(np.abs(width - np.median(width))) / math.sqrt(len(width))
    if width.mean() > max(SMALL_GAP, LOOSE_BOUNDS * report.gap.mean(), 2 * noise):
        yield (
            "loose_bounds",
            f"On the model's own data the bounds on log p(y) lie {nats(width.mean())} nats apart, "
            "so the gap may be that much larger: raise temperatures= or leapfrogs=.",
        )


def _tails(report: Report) -> Findings:
    share = np.mean(report.pareto_k > report.good_k)
    if report.method == "importance" and share > UNRELIABLE_SHARE:
        advice = "" if "annealing" in report.skipped else ": leave method= out, to anneal"
        yield (
            "heavy_tails",
            f"The weights of {share:.0%} of the examples have heavy tails, so the true gap is "
            f"likely larger{advice}.",
        )


def _chains(report: Report) -> Findings:
    if report.reference is None:
        return
    failed = ~report.reference.converged & ~report.reference.missed_mode
    if failed.mean() > NOTABLE_SHARE:
        yield (
            "unconverged",
            f"The reference chains of {failed.sum()} of {len(failed)} examples disagree, and were "
            "not used: raise reference_draws=.",
        )


def _clean(report: Report) -> Findings:
    text = f"The encoder is within {SMALL_GAP} nats of the posterior, and no check faults it."
    if report.method != "exact" and report.reference is None:
        text += " Without a reference posterior, a missed mode would go unseen."
    yield "clean", text
