"""The few rows that show whether any row lies outside a support."""

import math

import numpy as np

from ppl_vae.data.arrays import Columns

MOST_SUSPECTS = 2048
VALUES_A_PASS = 2**20


class Extremes:
    """Each feature's least and greatest value, first NaN and first fraction, in the rows so far.

    If any row lies outside an interval or off the integers, one of theirs does. The values of an
    image or other grid count as one feature.
    """

    def __init__(self) -> None:
        self.worst: dict[int, np.ndarray] = {}

    def new_in(self, columns: Columns) -> np.ndarray:
        """The rows of these arrays that go beyond all earlier ones."""
        rows = np.concatenate([self._scan(*pair) for pair in enumerate(columns)])
        return np.array(list(dict.fromkeys(rows[rows >= 0].tolist()))[:MOST_SUSPECTS], int)

    def _scan(self, index: int, column: np.ndarray) -> np.ndarray:
        values = math.prod(column.shape[1:])
        features = values if column.ndim == 2 and values <= 1024 else 1
        worst = self.worst.setdefault(index, np.full((4, features), np.nan))
        where = np.full((4, features), -1)
        stride = max(1, VALUES_A_PASS // values)
        for start in range(0, len(column), stride):
            block = column[start : start + stride].reshape(-1, features)
            if block.dtype.kind == "f":
                measures = [block, -block, np.isnan(block), block > np.floor(block)]
            else:
                measures = [block, ~block]  # ~ reverses the order of integers, unsigned ones too
            for kind, measure in enumerate(measures):
                top = np.fmax.reduce(measure, axis=0)
                worse = np.flatnonzero(~(top <= worst[kind]) & (top == top))
                worst[kind, worse] = top[worse]
                at = np.argmax(measure[:, worse] == top[worse], axis=0)
                where[kind, worse] = start + at // (values // features)
        return where[::-1].ravel()
