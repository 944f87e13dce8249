"""`diagnose`: how far the encoder is from the true posterior, and why."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ppl_vae.core.admitted import Admitted
from ppl_vae.core.sampling import example_shape
from ppl_vae.diagnostics import gap, pareto, reference, survey, weights
from ppl_vae.diagnostics.annealing import Annealing, two_sided
from ppl_vae.diagnostics.calibration import MOST_SIMULATIONS, calibrate
from ppl_vae.diagnostics.collapse import measure_collapse
from ppl_vae.diagnostics.evidence import Score
from ppl_vae.diagnostics.refinement import refine
from ppl_vae.diagnostics.report import Report
from ppl_vae.diagnostics.simulation import predict, simulate
from ppl_vae.diagnostics.subject import Subject, Unavailable, joined
from ppl_vae.errors import require_choice, require_count
from ppl_vae.vae import VAE

METHODS = ("auto", "exact", "annealed", "importance")
CHECKS = ("split", "bounds", "reference", "calibration", "collapse", "predictive")
QUICK_CHECKS = ("collapse", "predictive")
MOST_DRAWS, MOST_STEPS, MOST_CHAINS = 2**24, 10**7, 1024
MOST_KEPT_VALUES = 2**24
KEPT_DRAWS, FEWEST_KEPT_DRAWS, PREDICTIVE_DRAWS = 200, 4, 10
BOUNDED_EXAMPLES = 32


def diagnose(
    vae: VAE,
    data: Any,
    *,
    method: str = "auto",
    checks: Collection[str] | None = None,
    draws: int = 2000,
    temperatures: int = 250,
    chains: int = 4,
    leapfrogs: int = 4,
    refine_steps: int = 300,
    reference_examples: int = 24,
    reference_draws: int = 200,
    simulations: int = 500,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Measure the gap KL(P_enc(z | y), P_gen(z | y)) of each example, and look for its causes.

    Args:
        method: "exact" lists the states of discrete latents, "annealed" runs annealed importance
            sampling, and "importance" is the quick setting. "auto" takes the first that applies.
        checks: any of "split", "bounds", "reference", "calibration", "collapse" and "predictive".
            By default all, or the last two in the quick setting. One that does not apply to the
            programs is left out, and `report.skipped` says why.
        draws: from the encoder, for the ELBO and Pareto k.
        temperatures: the moves of an annealing run.
        chains: the annealing runs of each example.
        leapfrogs: the steps of each move.
        refine_steps: of Adam, to fit each example's own guide for the split.
        reference_examples: how many examples, spread over the data, get a reference posterior.
        reference_draws: for each of its 8 chains, after a warm-up of the same length.
        simulations: examples drawn from the model, for the calibration.
    """
    require_choice("method", method, METHODS)
    default = QUICK_CHECKS if method == "importance" else CHECKS
    wanted = set(default if checks is None else [checks] if isinstance(checks, str) else checks)
    for check in wanted:
        require_choice("Each check", check, CHECKS)
    draws = _within("draws", draws, pareto.FEWEST_DRAWS, MOST_DRAWS)
    annealing = Annealing(
        _within("temperatures", temperatures, 1, MOST_STEPS),
        _within("chains", chains, 2, MOST_CHAINS),
        _within("leapfrogs", leapfrogs, 1, MOST_STEPS),
    )
    refine_steps = _within("refine_steps", refine_steps, 1, MOST_STEPS)
    reference_examples = require_count("reference_examples", reference_examples)
    reference_draws = _within(
        "reference_draws", reference_draws, reference.FEWEST_DRAWS, MOST_STEPS
    )
    simulations = _within("simulations", simulations, BOUNDED_EXAMPLES, MOST_SIMULATIONS)
    seed = require_count("seed", seed, least=0)

    admitted = weights.admit_for_scoring(vae, data, "diagnose", weights.role_of(vae), whole=True)
    if annealing.chains * len(admitted) > weights.MOST_HELD_VALUES:
        raise ValueError(f"{chains} chains for {len(admitted)} examples exceed 2^27. Take fewer.")
    subject = Subject.of(admitted, seed, progress)
    skipped: dict[str, str] = {}
    route = gap.choose(vae, subject, method, skipped)
    abridged = admitted.role == "bound"
    if abridged or route == "bound":
        found = gap.unweighed(vae, subject, seed)
    else:
        found = gap.weigh(vae, subject, draws, seed)
    measured, listed = gap.measure(vae, subject, route, annealing, found), route == "listed"
    if route != "annealed" and checks is None:
        wanted.discard("bounds")
    if route in ("declared", "bound"):
        wanted &= set() if abridged else {"predictive"}
    kept, observed = _no_draws(subject, found.score) if abridged else _encoder_draws(subject)

    def attempt(check: str, run: Callable[[], Any]) -> Any:
        try:
            return run() if check in wanted else None
        except Unavailable as reason:
            skipped[check] = str(reason)
            return None

    def bounds() -> Any:
        if route != "annealed":
            raise Unavailable("they test the annealing, and there was none")
        simulated = simulate(subject, BOUNDED_EXAMPLES)
        return two_sided(annealing, simulated.subject, simulated.latents)

    def posterior() -> Any:
        rows = np.linspace(0, len(subject) - 1, min(reference_examples, len(subject))).astype(int)
        lengths = reference_draws, reference_draws
        return reference.sample_reference(subject, rows, reference.CHAINS, *lengths, listed)

    def calibration() -> Any:
        if simulations * admitted.layout.drawn_per_example > weights.MOST_HELD_VALUES:
            raise Unavailable(f"{simulations} simulations hold over 2^27 values; take fewer")
        return calibrate(simulate(subject, simulations))

    room = weights.MOST_HELD_VALUES // 2 // (len(subject) * admitted.layout.drawn_per_example)
    return Report(
        measured,
        found,
        kept.latents,
        kept.likelihood,
        observed,
        refined=attempt(
            "split", lambda: refine(subject, refine_steps, draws // 2, listed, measured)
        ),
        bounds=attempt("bounds", bounds),
        reference=attempt("reference", posterior),
        calibration=attempt("calibration", calibration),
        collapse=attempt("collapse", lambda: measure_collapse(subject, kept)),
        predictive=attempt(
            "predictive", lambda: predict(subject, max(1, min(room, PREDICTIVE_DRAWS)))
        ),
        skipped=skipped,
        fingerprint=fingerprint(subject.data),
        discrete=frozenset(n for n, s in admitted.layout.run.model.scored.items() if s.discrete),
    )


def _within(name: str, value: object, least: int, most: int) -> int:
    count = require_count(name, value, least)
    if count > most:
        raise ValueError(f"{name} must be at most {most}, not {count}.")
    return count


def _no_draws(subject: Subject, score: Score) -> tuple[survey.Draws, dict[str, np.ndarray]]:
    """A family's bound has no latents. Its mean reconstruction term counts as one draw."""
    likelihood = sum(score.kl.values(), score.elbo)[None]
    observed = dict(zip(subject.data.layout.observed, subject.data.columns, strict=False))
    return survey.Draws({}, {}, {}, {}, likelihood), observed


def _encoder_draws(subject: Subject) -> tuple[survey.Draws, dict[str, np.ndarray]]:
    """The draws that the report keeps, and the observed values by site."""
    sites = subject.data.layout.latents(local=True).values()
    size = len(subject) * sum(math.prod(example_shape(site, subject.data)) for site in sites)
    count = min(KEPT_DRAWS, max(FEWEST_KEPT_DRAWS, MOST_KEPT_VALUES // max(1, size)))
    parts, observed = [], []
    for block, draws in survey.survey(subject, count, "drawing"):
        parts.append(draws)
        first = {name: z[0] for name, z in draws.latents.items()}
        observed.append(survey.score_at(subject, block, first)[1])
    *by_site, likelihood = zip(*parts, strict=True)
    latents, prior, divergence, counted = (joined(list(part), 1) for part in by_site)
    kept = survey.Draws(latents, prior, divergence, counted, np.concatenate(likelihood, 1))
    return kept, joined(observed, 0)


def fingerprint(data: Admitted) -> str:
    """Equal for equal examples, as the programs see them, whatever their dtype and shape."""
    digest = hashlib.sha256(str(len(data)).encode())
    for index, column in enumerate(data.columns):
        if index and column.dtype.kind == "i" and (column == -1).all():  # no label is known
            continue
        digest.update(np.ascontiguousarray(column, np.float32).tobytes())
    return digest.hexdigest()
