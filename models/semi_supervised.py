"""The M2 model of Kingma, Rezende, Mohamed and Welling (2014)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array, Batch
from ppl_vae.core import sampling
from ppl_vae.core.enumeration import logsumexp
from ppl_vae.core.programs import Programs
from ppl_vae.data import Columns
from ppl_vae.errors import DataError, require_count
from ppl_vae.likelihoods import Likelihood
from ppl_vae.models.categorical import CategoricalVAE
from ppl_vae.nets.classes import one_hot

UNKNOWN = -1
RULED_OUT = -1e4


class SemiSupervisedVAE(CategoricalVAE):
    """A CategoricalVAE whose class is known for some rows. Its data is `(y, labels)`, or `y` alone.

    A label of -1 or NaN is unknown. Such a row is scored by P_gen(y), with the class summed out
    under a uniform prior; a labeled row is scored by P_gen(y | k). Training adds
    -alpha ln P_enc(k | y) for each labeled row, which reaches no score.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        classes: int,
        latent: int = 32,
        likelihood: str | Likelihood = "bernoulli",
        *,
        alpha: float = 50.0,
        network: str = "mlp",
        hidden: int | Sequence[int] | None = None,
        activation: str = "silu",
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        if not 0 <= alpha < float("inf"):
            raise ValueError(f"alpha must be finite and not negative, not {alpha!r}.")
        self.alpha = alpha
        super().__init__(
            shape, classes, latent, likelihood,
            network=network, hidden=hidden, activation=activation, binarize=binarize,
            backend=backend, seed=seed,
        )  # fmt: skip

    def model(self, y: Array, labels: Array | None = None) -> Array:
        uniform = self.ppl.xp.zeros(self.classes, device=device(y))
        return self.model_given(y, self.unless_known(labels, uniform))

    def guide(self, y: Array, labels: Array | None = None) -> None:
        ppl = self.ppl
        logits = self.class_logits(y)
        if labels is not None:
            surprise = logsumexp(ppl, logits, -1) - logits
            cost = ppl.xp.sum(one_hot(ppl, self.classes, labels) * surprise, axis=-1)
            with ppl.plate("data", y.shape[0]):
                ppl.penalty("classification", self.alpha * cost, in_guide=True)
        self.guide_given(y, self.unless_known(labels, logits))

    def unless_known(self, labels: Array | None, logits: Array) -> Array:
        if labels is None:
            return logits
        certain = RULED_OUT * (1 - one_hot(self.ppl, self.classes, labels))
        return self.ppl.xp.where(labels[:, None] == UNKNOWN, logits, certain)

    def clean(self, columns: Columns) -> Columns:
        if len(columns) == 1:
            return columns
        labels = np.nan_to_num(columns[1].astype(float), nan=UNKNOWN)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        wrong = labels[~np.isin(labels, np.arange(UNKNOWN, self.classes))]
        if len(columns) > 2 or labels.ndim > 1 or wrong.size:
            found = f"hold {wrong[0]:g}" if wrong.size else f"have shape {labels.shape}"
            raise DataError(
                f"Pass (y, labels), with one label a row from 0 to {self.classes - 1}, and -1 or "
                f"NaN where it is unknown. The labels {found}."
            )
        return columns[0], labels.astype(np.int64)

    def generate(self, n: int | None = None, *, label: Any = None, **options: Any) -> Any:
        """As `VAE.generate`; `label` is one class, or one for each example."""
        if label is not None:
            labels = np.atleast_1d(label)
            options["like"] = np.zeros((len(labels), *self.shape), np.float32), labels
        return super().generate(n, **options)

    def class_probabilities(self, y: Any, *, seed: int = 0) -> np.ndarray:
        """P_enc(k | y), as (examples, classes)."""
        data = self._admit(y[0] if isinstance(y, tuple) else y)
        seed = require_count("seed", seed, least=0)
        return sampling.over_rows(data, _probabilities, (), {}, seed)["k"]

    def classify(self, y: Any, *, seed: int = 0) -> np.ndarray:
        """The likeliest class of each example."""
        return self.class_probabilities(y, seed=seed).argmax(axis=1)


def _probabilities(programs: Programs, batch: Batch, _: object) -> dict[str, Array]:
    return {"k": programs.trace(programs.guide, batch, score=False).sites["k"].base.probs}
