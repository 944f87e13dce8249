"""KL(P_enc(z | y), P_gen(z | y)) = ln p(y) - ELBO for each example, by one of three methods."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ppl_vae.diagnostics import listing, pareto, weights
from ppl_vae.diagnostics.annealing import Annealing, jackknife_error, log_mean_exp
from ppl_vae.diagnostics.evidence import Moments, Score, score_admitted
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Subject, Unavailable
from ppl_vae.errors import ProgramError
from ppl_vae.vae import VAE

Route = Literal["declared", "bound", "listed", "enumerated", "annealed", "importance"]
CLEARLY = 4
"""Standard errors; more than is usual, as a few chains estimate their own error roughly."""


class Weights(NamedTuple):
    """What the encoder's own importance weights say about each example."""

    score: Score
    gap_error: np.ndarray
    pareto_k: np.ndarray
    tail: np.ndarray


@dataclass(frozen=True)
class Gap:
    method: str
    """It is "exact", "annealed", "importance", "declared", or "bound" where none was measured."""
    label: str
    elbo: np.ndarray
    log_evidence: np.ndarray
    elbo_error: np.ndarray
    evidence_error: np.ndarray
    gap_error: np.ndarray


def weigh(vae: VAE, subject: Subject, draws: int, seed: int) -> Weights:
    moments = Moments(len(subject), weights.kl_sites(subject.data.layout))
    held, parts = [], []
    for rows, block in weights.blocks(subject.data, draws, seed, subject.progress):
        moments.add(rows, block)
        held.append(block[:2])
        if moments.count[rows.start] == draws:
            terms, log_weights = np.concatenate(held, axis=1)
            held.clear()
            with np.errstate(invalid="ignore"):
                # The delta method. The two terms share their draws, and their errors partly cancel.
                influence = np.exp(log_weights - log_mean_exp(log_weights)) - terms
                error = influence.std(axis=0, ddof=1) / math.sqrt(draws)
            parts.append((error, *pareto.pareto_k(log_weights.T)))
    error, k, tail = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    if weights.deterministic_latents(subject.data.layout):  # its equal weights prove nothing
        k, tail = np.full(len(k), np.nan), np.full(len(k), "undefined")
    return Weights(moments.score(vae, subject.data), error, k, tail)


def by_importance(found: Weights) -> Gap:
    score = found.score
    error = np.sqrt(np.maximum(1 / score.ess - 1 / score.draws, 0))
    label = f"a lower estimate by importance sampling with {score.draws} draws"
    return Gap(
        "importance",
        label,
        score.elbo,
        score.log_evidence,
        score.elbo_error,
        error,
        found.gap_error,
    )


def by_declaration(vae: VAE, score: Score) -> Gap:
    reason = "the family declares its encoder exact" if vae.exact_encoder else "no latent is drawn"
    label, error = f"the ELBO, as {reason}", score.elbo_error
    return Gap("declared", label, score.elbo, score.elbo, error, error, np.zeros(len(error)))


def by_bound(score: Score) -> Gap:
    error, unknown = score.elbo_error, np.full(len(score.elbo), np.nan)
    return Gap("bound", score.method, score.elbo, score.elbo, error, error, unknown)


def unweighed(vae: VAE, subject: Subject, seed: int) -> Weights:
    """The score alone, where there are no importance weights to judge."""
    score = score_admitted(vae, subject.data, None, seed, subject.progress)
    unknown = np.full(len(subject), np.nan)
    return Weights(score, unknown, unknown, np.full(len(subject), "undefined"))


def by_listing(subject: Subject) -> Gap:
    states = listing.count_states(subject.kernels(Space))
    elbo, evidence = listing.elbo_and_evidence(subject)
    errors = np.zeros((3, len(subject)))
    return Gap("exact", f"exact, from all {states} states of the latents", elbo, evidence, *errors)


def by_enumeration(score: Score) -> Gap:
    return Gap(
        "exact", score.method, score.elbo, score.log_evidence, *np.zeros((3, len(score.elbo)))
    )


def by_annealing(subject: Subject, annealing: Annealing, found: Weights) -> Gap:
    log_weights, plain = annealing.log_weights(subject)[0], by_importance(found)
    label = (
        f"a lower estimate by annealed importance sampling, {annealing.chains} chains of "
        f"{annealing.temperatures} temperatures"
    )
    evidence, error = log_mean_exp(log_weights), jackknife_error(log_weights)
    # Both are lower estimates, and a few chains can miss what many draws or an enumeration finds.
    # Taking the higher one only where it is clearly so keeps noise from raising the result.
    # Chains that disagree widely are far too low, so their error must not widen the margin.
    with np.errstate(invalid="ignore"):
        margin = CLEARLY * np.hypot(np.fmin(error, 0.25), plain.evidence_error) + 0.1
        beaten = plain.log_evidence > evidence + margin
    if beaten.any():
        label += f"; plain importance sampling did better for {beaten.sum()}"
    evidence = np.where(beaten, plain.log_evidence, evidence)
    errors = plain.elbo_error, np.where(beaten, plain.evidence_error, error)
    return Gap("annealed", label, plain.elbo, evidence, *errors, np.hypot(*errors))


def _why_not(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Unavailable as reason:
        return str(reason)
    return None


def choose(vae: VAE, subject: Subject, method: str, skipped: dict[str, str]) -> Route:
    """How to measure. A method that was asked for by name is never replaced by a weaker one."""
    layout = subject.data.layout
    if subject.data.role == "bound" and not vae.exact_encoder:
        if method != "auto":
            raise ProgramError(f"method={method!r} needs the full programs. {vae.refusal}")
        skipped["gap"] = f"it needs the full programs. {vae.refusal}".removesuffix(".")
        return "bound"
    if vae.exact_encoder or not layout.run.guide.of_kind("latent"):
        return "declared"
    points = weights.deterministic_latents(layout)
    if method in ("auto", "exact"):
        most = listing.CHEAP_STATES if method == "auto" and not points else listing.MOST_STATES
        unlisted = _why_not(lambda: listing.count_states(subject.kernels(Space), most))
        if unlisted is None:
            return "listed"
        if method == "exact" and not weights.all_summed(layout):
            raise ProgramError(f"method='exact' does not apply, because {unlisted}. Leave it out.")
    if method != "annealed" and weights.all_summed(layout):
        return "enumerated"
    if points and method == "auto" and all(layout.run.model.sites[n].discrete for n in points):
        skipped["gap"] = f"the encoder is deterministic, and {unlisted}"
        return "bound"
    for name in points:
        raise ProgramError(
            f"The guide gives {name!r} a single point, and importance sampling would then show a "
            "gap of zero whatever the truth. Give the guide a distribution with some spread; for "
            "discrete latents with at most 2^20 joint states, method='exact' measures the gap."
        )
    if method == "importance":
        return "importance"
    reason = _why_not(lambda: subject.kernels(Space))
    if reason is None:
        return "annealed"
    if method == "annealed":
        raise ProgramError(
            f"method='annealed' does not apply, because {reason}. Pass method='importance'."
        )
    skipped["annealing"] = reason
    return "importance"


def measure(vae: VAE, subject: Subject, route: Route, annealing: Annealing, found: Weights) -> Gap:
    if route == "declared":
        return by_declaration(vae, found.score)
    if route == "bound":
        return by_bound(found.score)
    if route == "listed":
        return by_listing(subject)
    if route == "enumerated":
        return by_enumeration(found.score)
    return by_annealing(subject, annealing, found) if route == "annealed" else by_importance(found)
