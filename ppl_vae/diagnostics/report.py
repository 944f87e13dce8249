"""`diagnose`: the gap between the encoder and the true posterior, for each example."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.core import sampling
from ppl_vae.diagnostics import pareto, weights
from ppl_vae.diagnostics.evidence import Moments, Score, mean_and_error
from ppl_vae.errors import ProgramError, require_count
from ppl_vae.vae import VAE

MOST_DRAWS = 2**24
KEPT_DRAWS = 100


@dataclass(frozen=True, repr=False)
class Report:
    """One value for each example, in nats."""

    score: Score
    gap: np.ndarray
    """KL(P_enc(z | y), P_gen(z | y)) = log p(y) - ELBO; a sampled figure is a lower estimate."""
    pareto_k: np.ndarray
    """The tail of the importance weights; above `good_k`, the gap is likely understated."""
    tail: np.ndarray
    """It is "fitted", or why k is infinite: "flat" or "tied" (-inf), or "collapsed" (inf)."""
    latents: dict[str, np.ndarray]
    """Draws from the encoder, as (draws, examples, ...)."""
    observed: dict[str, np.ndarray]

    @property
    def elbo(self) -> np.ndarray:
        return self.score.elbo

    @property
    def log_evidence(self) -> np.ndarray:
        return self.score.log_evidence

    @property
    def good_k(self) -> float:
        return pareto.good_k(self.score.draws)

    def __repr__(self) -> str:
        unreliable = float(np.mean(self.pareto_k > self.good_k))
        lines = [
            f"Posterior gap on {len(self.gap)} examples, mean ± standard error in nats",
            f"  ELBO         {mean_and_error(self.elbo)}",
            f"  log evidence {mean_and_error(self.log_evidence)}  {self.score.method}",
            f"  gap          {mean_and_error(self.gap)}  KL(encoder, true posterior)",
            f"  Pareto k     {unreliable:9.0%} of examples above {self.good_k:.2f}",
            f"  median ESS   {np.median(self.score.ess):9.1f} of {self.score.draws} draws",
            self._verdict(unreliable),
        ]
        return "\n".join([*lines, *self.score.notes])

    def _verdict(self, unreliable: float) -> str:
        gap = self.gap.mean()
        if gap < 0.05:
            return "The encoder matches the posterior where it draws; it may still miss a mode."
        if unreliable > 0.1:
            return (
                f"The encoder is at least {gap:.1f} nats from the posterior. Its weights have "
                "heavy tails, so the true gap is likely larger."
            )
        return f"The encoder is about {gap:.2f} nats from the posterior, unless it misses a mode."

    def to_arviz(self) -> Any:
        """A DataTree with the groups posterior, observed_data and diagnostics.

        The posterior holds the encoder's independent draws as one chain, so R-hat does not apply.
        """
        from arviz_base import from_dict

        per_example = {
            "elbo": self.elbo,
            "log_evidence": self.log_evidence,
            "gap": self.gap,
            "pareto_k": self.pareto_k,
            "importance_ess": self.score.ess,
        }
        groups = {
            "posterior": {name: draws[None] for name, draws in self.latents.items()},
            "observed_data": self.observed,
        }
        shapes = {name: x.ndim - 2 for name, x in self.latents.items()}
        shapes |= {name: x.ndim - 1 for name, x in self.observed.items()}
        tree = from_dict(
            {group: arrays for group, arrays in groups.items() if arrays},
            dims={n: ["example", *(f"{n}_dim_{i}" for i in range(r))] for n, r in shapes.items()},
        )
        tree["diagnostics"] = from_dict(
            {"constant_data": per_example}, dims={name: ["example"] for name in per_example}
        )["constant_data"]
        tree["diagnostics"].attrs |= {"method": self.score.method, "good_k": self.good_k}
        return tree


def diagnose(
    vae: VAE, data: Any, *, draws: int = 5000, seed: int = 0, progress: bool = True
) -> Report:
    """Measure how far the encoder is from the true posterior, by importance sampling."""
    draws = require_count("draws", draws, least=pareto.FEWEST_DRAWS)
    seed = require_count("seed", seed, least=0)
    admitted = weights.admit_for_scoring(vae, data, "diagnose", "full")
    for name in () if vae.exact_encoder else weights.deterministic_latents(admitted.layout):
        raise ProgramError(
            f"The guide gives {name!r} a single point, and importance sampling would then show a "
            "gap of zero whatever the truth. Give the guide a distribution with some spread."
        )
    if draws > MOST_DRAWS:
        raise ValueError(f"diagnose holds an example's weights at once: at most 2^24, not {draws}.")
    moments, parts, fitted = Moments(len(admitted)), [], []
    for rows, block in weights.blocks(admitted, draws, seed, progress):
        moments.add(rows, block)
        parts.append(block)
        if moments.count[rows.start] == draws:
            fitted.append(pareto.pareto_k(np.concatenate(parts).T))
            parts.clear()
    k, tail = (np.concatenate(arrays) for arrays in zip(*fitted, strict=True))
    score = moments.score(vae, admitted)
    gap = np.zeros(len(k)) if vae.exact_encoder else np.maximum(score.log_evidence - score.elbo, 0)
    return Report(score, gap, k, tail, *sampling.encoder_draws(admitted, KEPT_DRAWS, seed))
