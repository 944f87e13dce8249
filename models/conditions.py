"""What a family is conditioned on: a label, covariates, or both."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Backend, Batch
from ppl_vae.errors import DataError, require_choice, require_count
from ppl_vae.nets.classes import one_hot

PARTS = ("prior", "encoder", "decoder")


@dataclasses.dataclass(frozen=True)
class Condition:
    """With it, the data is `(y, labels)`, `(y, covariates)` or `(y, labels, covariates)`.

    Args:
        labels: the number of classes, or their names.
        covariates: the number of real values, near unit size, for each example.
        parts: which of the prior, the encoder and the decoder see them.
    """

    labels: int | Sequence[str] = 0
    covariates: int = 0
    parts: Sequence[str] = PARTS

    def __post_init__(self) -> None:
        labels: Any = self.labels
        if np.ndim(labels):
            labels = tuple(labels)
            if not all(isinstance(name, str) for name in labels) or len(set(labels)) < len(labels):
                raise ValueError("labels must be a number of classes, or their distinct names.")
        else:
            labels = require_count("labels", labels, least=0)
        parts = (self.parts,) if isinstance(self.parts, str) else tuple(self.parts)
        for part in parts:
            require_choice("Each entry of parts", part, PARTS)
        object.__setattr__(self, "labels", labels)
        object.__setattr__(self, "parts", parts)
        require_count("covariates", self.covariates, least=0)

    @classmethod
    def of(cls, spec: "int | dict[str, Any] | Condition | None") -> "Condition":
        if isinstance(spec, Condition):
            return spec
        return cls(**spec) if isinstance(spec, dict) else cls(0 if spec is None else spec)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def classes(self) -> int:
        return self.labels if isinstance(self.labels, int) else len(self.labels)

    def width(self, part: str) -> int:
        """The length of the vector that a part sees."""
        return self.classes + self.covariates if part in self.parts else 0

    def example(self) -> dict[str, np.ndarray]:
        """Each argument after y, by the name under which `generate` takes it."""
        label = {"label": np.zeros((), np.int64)} if self.classes else {}
        covariates = {"covariates": np.zeros(self.covariates, np.float32)}
        return label | (covariates if self.covariates else {})

    def vector(self, ppl: Backend, given: Batch) -> Array:
        parts = [one_hot(ppl, self.classes, given[0])] if self.classes else []
        parts += [given[len(parts)]] if self.covariates else []
        return ppl.xp.concat(parts, axis=-1)

    def numbered(self, labels: Any) -> Any:
        """Names as the numbers of their classes."""
        if isinstance(self.labels, int) or np.asarray(labels[:1]).dtype.kind not in "OUT":
            return labels
        numbers = {name: number for number, name in enumerate(self.labels)}
        try:
            return np.array([numbers[name] for name in np.ravel(labels).tolist()])
        except KeyError as error:
            raise DataError(f"The label {error} is none of {list(self.labels)}.") from None

    def checked(self, name: str, array: np.ndarray) -> np.ndarray:
        """One of the arguments in `example`, or the "size" factor, in the form programs take."""
        width = self.covariates if name == "covariates" else 1
        if array.shape[1:] != (width,) and not (width == 1 and array.ndim == 1):
            raise DataError(f"Pass {width} of {name} for each example, not shape {array.shape}.")
        if name == "label":
            valid, wanted = np.isin(array, range(self.classes)), f"from 0 to {self.classes - 1}"
        elif name == "size":
            valid, wanted = np.isfinite(array) & (array > 0), "above 0; drop rows that are empty"
        else:
            valid, wanted = np.isfinite(array), "that are finite; fill any holes"
        if not valid.all():
            raise DataError(f"The {name} argument holds {array[~valid][0]}. Pass values {wanted}.")
        array = array.reshape(-1, width) if name == "covariates" else array.ravel()
        return array.astype(np.int64 if name == "label" else np.float32, copy=False)
