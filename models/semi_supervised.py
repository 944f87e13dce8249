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
from ppl_vae.errors import require_count, require_number
from ppl_vae.likelihoods import Likelihood
from ppl_vae.models.categorical import CategoricalVAE
from ppl_vae.models.conditions import Condition
from ppl_vae.models.discrete import read_labels
from ppl_vae.models.family import Conditioning
from ppl_vae.nets.classes import one_hot

UNKNOWN = -1
RULED_OUT = -1e4


class SemiSupervisedVAE(CategoricalVAE):
    """A CategoricalVAE whose class is known for some rows. Its data is `(y, labels)`, or `y` alone.

    A labeled row is scored by P_gen(y | k), the integral of N(z; 0, I) P_dec(y | k, z) over z. A
    label of -1 or NaN is unknown, and its row is scored by P_gen(y) = sum_k P_gen(y | k) / classes.
    Covariates and a size factor follow the labels, which must then be there. `generate` takes a
    `label`.

    Args:
        classes: the number of values of k.
        latent: the length of the style z.
        alpha: training adds -alpha ln P_enc(k | y) for each labeled row, which reaches no score.

    The other arguments are GaussianVAE's.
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
        missing: bool = False,
        condition: Conditioning = None,
        binarize: str | None = None,
        backend: str = "pyro",
        seed: int = 0,
    ) -> None:
        self.alpha = require_number("alpha", alpha)
        if Condition.of(condition).classes:
            raise ValueError("Its labels are its classes. Pass others one-hot, as covariates.")
        super().__init__(
            shape, classes, latent, likelihood,
            network=network, hidden=hidden, activation=activation, binarize=binarize,
            missing=missing, condition=condition, backend=backend, seed=seed,
        )  # fmt: skip

    def assemble(self, backend: str, seed: int, *own: np.ndarray, **options: Any) -> None:
        own = (np.array(UNKNOWN),) if self.given else ()
        super().assemble(backend, seed, *own, **options)

    def model(self, y: Array, labels: Array | None = None, *given: Array) -> Array:
        """P_pri(k) N(z; 0, I) P_dec(y | k, z), where a known label has P_pri(k) = 1"""
        uniform = self.ppl.xp.zeros(self.classes, device=device(y))
        logits = self.shifted(uniform, self.shift, given)
        return self.model_given(y, given, self.unless_known(labels, logits))

    def guide(self, y: Array, labels: Array | None = None, *given: Array) -> None:
        """P_enc(k | y) P_enc(z | y, k), where a known label has P_enc(k | y) = 1"""
        ppl = self.ppl
        logits = self.class_logits(y, given)
        if labels is not None:
            surprise = logsumexp(ppl, logits, -1) - logits
            cost = ppl.xp.sum(one_hot(ppl, self.classes, labels) * surprise, axis=-1)
            with ppl.plate("data", y.shape[0]):
                ppl.penalty("classification", self.alpha * cost, in_guide=True)
        self.guide_given(y, given, self.unless_known(labels, logits))

    def unless_known(self, labels: Array | None, logits: Array) -> Array:
        """The logits, or for a labeled row ones that rule out the other classes."""
        if labels is None:
            return logits
        certain = RULED_OUT * (1 - one_hot(self.ppl, self.classes, labels))
        return self.ppl.xp.where(labels[:, None] == UNKNOWN, logits, certain)

    def clean(self, columns: Columns) -> Columns:
        if len(columns) == 1 and not self.given:
            return columns
        given = self.clean_given(columns[2:], ("y", "labels"))
        return columns[0], read_labels(columns[1], self.classes), *given

    def condition_examples(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """`generate` takes a `label`, which may be left out."""
        if given:
            given.setdefault("label", UNKNOWN)
        return ({"label": np.array(UNKNOWN)} if "label" in given else {}) | self.given

    def _unlabeled(self, y: Any) -> Any:
        if not isinstance(y, tuple):
            return y
        return (y[0], np.full(len(y[1]), UNKNOWN), *y[2:]) if self.given else y[0]

    def class_probabilities(self, y: Any, *, seed: int = 0) -> np.ndarray:
        """P_enc(k | y), as (examples, classes)."""
        data = self._admit(self._unlabeled(y))
        seed = require_count("seed", seed, least=0)
        return sampling.over_rows(data, _probabilities, (), {}, seed)["k"]

    def classify(self, y: Any, *, seed: int = 0) -> np.ndarray:
        """argmax_k P_enc(k | y) for each example. Labels in the data are ignored."""
        return self.class_probabilities(y, seed=seed).argmax(axis=1)


def _probabilities(programs: Programs, batch: Batch, _: object) -> dict[str, Array]:
    return {"k": programs.trace(programs.guide, batch, score=False).sites["k"].base.probs}
