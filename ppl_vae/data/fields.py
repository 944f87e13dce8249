"""One column of a table: from its values to numbers for a likelihood, and back."""

import dataclasses
import warnings
from typing import Any, Literal

import numpy as np
import pandas as pd

from ppl_vae.errors import DataError

Kind = Literal["real", "count", "fraction", "class", "constant", "identifier", "unused"]
MODELED = ("real", "count", "fraction", "class")
DAY = pd.Timedelta(days=1)


def pack(values: pd.Index) -> dict[str, Any]:
    """Distinct values as JSON."""
    if isinstance(values, pd.IntervalIndex):
        return {"left": pack(values.left), "right": pack(values.right), "closed": values.closed}
    plain = values.astype(str) if values.dtype.kind in "mM" else values
    items = [x.item() if isinstance(x, np.generic) else x for x in plain.tolist()]
    for item in (x for x in items if not isinstance(x, str | int | float)):
        raise TypeError(f"it holds a {type(item).__name__}")
    return {"dtype": str(values.dtype), "values": items}


def unpack(packed: dict[str, Any]) -> pd.Index:
    if "closed" in packed:
        ends = unpack(packed["left"]), unpack(packed["right"])
        return pd.IntervalIndex.from_arrays(*ends, closed=packed["closed"])
    return pd.Index(packed["values"], dtype=packed["dtype"])


def with_holes(series: pd.Series) -> pd.Series:
    """Blank text is missing, as it is to `pandas.read_csv`."""
    if series.dtype.kind != "O":
        return series
    return series.mask(series.astype(str).str.strip().eq("").to_numpy(bool, na_value=False))


@dataclasses.dataclass(frozen=True)
class Field:
    name: str | int
    dtype: str
    kind: Kind
    likelihood: dict[str, Any] | None = None
    levels: dict[str, Any] | None = None
    """The classes, or the categories of a column that is not modeled."""
    ordered: bool = False
    constant: int = 0
    """Which level a constant column holds."""
    time: Literal["date", "span", "text", "day"] | None = None
    """Times count in days. "text" is a date such as 2024-01-31, and "day" a `datetime.date`."""
    center: float = 0.0
    """The mean, which is taken off a real column; for identifiers, the next free number."""
    unit: float = 1.0
    floor: float = 0.0
    """The least scale, in units. Below the data's resolution, a density could grow without end."""
    whole: bool = False
    least: float | None = None
    most: float | None = None
    """Where a Normal would give impossible values, new ones are kept within the data's."""

    def refuse(self, fault: str) -> DataError:
        return DataError(f"Column {self.name!r} {fault}")

    def numbers(self, series: pd.Series) -> np.ndarray:
        """Its values as float64, with NaN for holes."""
        series = with_holes(series)
        try:
            if series.isna().all():
                return np.full(len(series), np.nan)
            if self.time == "span":
                series = pd.to_timedelta(series) / DAY
            elif self.time:
                if series.dtype.kind in "iuf":
                    raise TypeError("it holds numbers")
                dates = pd.to_datetime(series, utc=True, format="ISO8601").dt.tz_localize(None)
                series = (dates - np.datetime64(0, "s")) / DAY
            elif series.dtype.kind in "mM":
                raise TypeError("it holds times")
            values = pd.to_numeric(series).astype("Float64").to_numpy(float, na_value=np.nan)
        except (ValueError, TypeError) as error:
            wanted, cause = "dates or times" if self.time else "numbers", str(error).split("\n")[0]
            raise self.refuse(f"must hold {wanted} ({cause}). Convert it first.") from error
        if np.isinf(values).any():
            raise self.refuse("holds inf. Replace that by NaN, which stands for a missing value.")
        return values

    def encode(self, series: pd.Series) -> np.ndarray:
        if self.kind == "class":
            codes, unseen = self.codes(series)
            if len(unseen):
                raise self.refuse(
                    f"holds {unseen[:3]}, which from_frame did not see. Set such values to NaN, "
                    "or give from_frame a pandas Categorical that lists all of the categories."
                )
            return np.where(codes < 0, np.nan, codes)
        values = self.numbers(series)
        if self.kind == "real":
            return values - self.center
        count = self.kind == "count"
        wrong = values[(values < 0) | (values % 1 > 0 if count else values > 1)]
        if len(wrong):
            wanted = "counts" if count else "values from 0 to 1"
            raise self.refuse(
                f"holds {wrong[0]:g}, and its likelihood takes {wanted}. Correct it, or give "
                f"from_frame likelihoods={{{self.name!r}: 'normal'}}."
            )
        return values

    def codes(self, series: pd.Series) -> tuple[np.ndarray, list[Any]]:
        """Each value's level or -1, and the values that are at none."""
        series, levels = with_holes(series), unpack(self.levels or {})
        place = {level: code for code, level in enumerate(levels)}  # in which True is 1 is 1.0
        found, distinct = pd.factorize(series)
        codes = np.array([*(place.get(value, -1) for value in distinct), -1])[found]
        return codes, [value for value in distinct.tolist() if value not in place]

    def check_constant(self, series: pd.Series) -> None:
        codes, unseen = self.codes(series)
        if unseen or ((codes >= 0) & (codes != self.constant)).any():
            warnings.warn(
                f"Column {self.name!r} was constant, and is not now. It is not modeled, so its "
                "values count for nothing. Call from_frame on data in which it varies.",
                stacklevel=2,
            )

    def decode(self, values: np.ndarray) -> pd.Series:
        """A column of the original dtype. For one that is not modeled, only `len` is read."""
        if self.kind in ("class", "constant"):
            codes = np.full(len(values), self.constant) if self.kind == "constant" else values
            return self.typed(unpack(self.levels or {}).take(np.round(codes).astype(int)))
        if self.kind == "identifier" and self.whole:
            return self.typed(int(self.center) + np.arange(len(values)))
        if self.kind not in MODELED:
            holds_none = self.dtype.startswith(("int", "uint", "bool")) and self.dtype != "boolean"
            return self.typed([None] * len(values), "object" if holds_none else None)
        values = values.astype(float) + (self.center if self.kind == "real" else 0)
        values = values.round() if self.whole else values
        values = values if self.least is None else values.clip(self.least, self.most)
        if self.time:
            return self.times(values)
        dtype = pd.api.types.pandas_dtype(self.dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
            values = values.clip(limits.min, min(limits.max, 2**63 - 1024))
        return self.typed(values)

    def filled(self, series: pd.Series, guesses: pd.Series) -> pd.Series:
        """Its holes take the guesses. It keeps its dtype, unless it is empty and so has none."""
        holes = with_holes(series).isna().to_numpy()
        guesses = guesses.set_axis(series.index)
        if holes.all():
            return guesses
        series, new = series.copy(), guesses[holes].astype(object)
        if isinstance(series.dtype, pd.CategoricalDtype):
            series = series.cat.add_categories(
                [x for x in new.unique() if x not in series.cat.categories]
            )
        try:
            series.iloc[np.flatnonzero(holes)] = pd.array(new.to_numpy(), dtype=series.dtype)
        except (TypeError, ValueError) as error:
            raise self.refuse(
                f"is {series.dtype} here, which cannot hold its values. Convert it to {self.dtype}."
            ) from error
        return series

    def times(self, days: np.ndarray) -> pd.Series:
        unit = getattr(pd.array([], dtype=self.dtype), "unit", "s")
        ticks = days * (DAY / pd.Timedelta(1, unit))
        ticks = ticks.round().clip(-9e18, 9e18).astype(np.int64)
        times = pd.Series(ticks.view(f"{'m' if self.time == 'span' else 'M'}8[{unit}]"))
        if self.time in ("text", "day"):
            times = times.dt.strftime("%Y-%m-%d") if self.time == "text" else times.dt.date
        return self.typed(times.dt.tz_localize("UTC") if "," in self.dtype else times)

    def typed(self, values: Any, dtype: Any = None) -> pd.Series:
        if self.dtype == "category":
            dtype = pd.CategoricalDtype(unpack(self.levels or {}), self.ordered)
        return pd.Series(values, name=self.name).astype(dtype or self.dtype)
