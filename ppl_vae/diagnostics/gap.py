"""KL(P_enc(z | y), P_gen(z | y)) = ln p(y) - ELBO for each example, by one of three methods."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl_vae.diagnostics import listing, pareto, weights
from ppl_vae.diagnostics.annealing import Annealing, jackknife_error, log_mean_exp
from ppl_vae.diagnostics.evidence import Moments, Score
from ppl_vae.diagnostics.subject import Subject
from ppl_vae.vae import VAE


class Weights(NamedTuple):
    """What the encoder's own importance weights say about each example."""

    score: Score
    gap_error: np.ndarray
    pareto_k: np.ndarray
    tail: np.ndarray


@dataclass(frozen=True)
class Gap:
    method: str
    """It is "exact", "annealed", "importance" or "declared"."""
    label: str
    elbo: np.ndarray
    log_evidence: np.ndarray
    elbo_error: np.ndarray
    evidence_error: np.ndarray
    gap_error: np.ndarray


def weigh(vae: VAE, subject: Subject, draws: int, seed: int) -> Weights:
    moments, held, parts = Moments(len(subject)), [], []
    for rows, block in weights.blocks(subject.data, draws, seed, subject.progress):
        moments.add(rows, block)
        held.append(block)
        if moments.count[rows.start] == draws:
            log_weights = np.concatenate(held)
            held.clear()
            with np.errstate(invalid="ignore"):
                # The delta method. The two terms share their draws, and their errors partly cancel.
                influence = np.exp(log_weights - log_mean_exp(log_weights)) - log_weights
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


def by_listing(subject: Subject, states: int) -> Gap:
    elbo, evidence = listing.elbo_and_evidence(subject)
    errors = np.zeros((3, len(subject)))
    return Gap("exact", f"exact, from all {states} states of the latents", elbo, evidence, *errors)


def by_annealing(subject: Subject, annealing: Annealing, score: Score) -> Gap:
    log_weights = annealing.log_weights(subject)[0]
    label = (
        f"a lower estimate by annealed importance sampling, {annealing.chains} chains of "
        f"{annealing.temperatures} temperatures"
    )
    errors = score.elbo_error, jackknife_error(log_weights)
    return Gap("annealed", label, score.elbo, log_mean_exp(log_weights), *errors, np.hypot(*errors))
