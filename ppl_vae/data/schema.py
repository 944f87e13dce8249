"""Choosing how to model each column of a DataFrame."""

import math
import re
import unicodedata
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_vae.data.fields import MODELED, Field, Kind, pack, with_holes
from ppl_vae.errors import DataError

KINDS: dict[str, Kind] = {
    "normal": "real",
    "student_t": "real",
    "poisson": "count",
    "negative_binomial": "count",
    "zero_inflated_negative_binomial": "count",
    "continuous_bernoulli": "fraction",
    "bernoulli": "class",
    "categorical": "class",
}
TIMES: dict[str, Any] = {
    "datetime64": "date",
    "datetime": "date",
    "date": "day",
    "timedelta64": "span",
    "timedelta": "span",
}
NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")
FEWEST_IDENTIFIERS = 20
MOST_CLASSES = 4096
MOST_NUMBERED_CLASSES = 10
LARGEST_COUNT = 2**24
UNIT_RANGE = (1e-12, 1e12)
LEAST_FLOOR = 0.01
NEAR_ZERO = 3
"""Standard deviations."""
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key)$)|[a-z](Id|ID)$")
ISO_DAY = r"\s*\d{4}-\d{2}-\d{2}\s*"
DATE_TEXT = r"\W*(\d{1,4}[-/.]\s?\w{1,9}[-/.]\s?\d{1,4}|(\d\d? \w+|\w+ \d\d?,) \d{4})([ T].*)?"
NUMBER_TEXT = r"[^\w]*\d[\d.,'\u2019\s]*([eE][-+]?\d+)?\W*([a-zA-Z]{1,3}\W*)?"  # and any unit
LEFT_OUT = {
    "constant": "constant, so new rows repeat the value",
    "identifier": "identifiers or free text, so new rows get new numbers or no value",
    "unused": "empty, and stay so",
}


def require_frame(frame: Any) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"A TabularVAE takes a pandas DataFrame, not a {type(frame).__name__}.")
    if frame.empty:
        raise DataError(f"The DataFrame is empty (shape {frame.shape}). Pass at least one row.")
    for name in frame.columns[frame.columns.duplicated()]:
        raise DataError(f"Column {name!r} is there twice. Rename or drop one of them.")


def read_schema(frame: Any, chosen: Mapping[Any, dict[str, Any] | None]) -> list[Field]:
    """`chosen` holds the user's likelihood for some columns as JSON, or None to leave one out."""
    require_frame(frame)
    for name in (name for name in chosen if name not in frame.columns):
        raise DataError(f"There is no column {name!r} among {list(frame.columns)}.")
    if frame.shape[1] == 1 and len(re.findall(r"[;\t|]", str(frame.columns[0]))) > 1:
        raise DataError(
            f"The one column is {frame.columns[0]!r}. Read the file with its separator."
        )
    fields = []
    for name in frame.columns.tolist():
        if not isinstance(name, str | int):
            raise DataError(f"Column {name!r} needs a name that is text or a whole number.")
        blank = Field(name, str(frame[name].dtype), "unused")
        try:
            fields.append(_read(blank, with_holes(frame[name]), chosen.get(name, {})))
        except TypeError as error:
            raise blank.refuse(f"cannot be modeled: {error}. Convert it, or drop it.") from error
    if not any(field.kind in MODELED for field in fields):
        raise DataError(
            f"None of the columns {list(frame.columns)[:5]} can be modeled: each is constant, "
            "empty or an identifier. Check how the file was read, such as its separator."
        )
    for kind, effect in LEFT_OUT.items():
        names = [f.name for f in fields if f.kind == kind and chosen.get(f.name, {}) is not None]
        if names:
            warnings.warn(f"The columns {names} are not modeled: they are {effect}.", stacklevel=3)
    return fields


def _read(field: Field, series: pd.Series, likelihood: dict[str, Any] | None) -> Field:
    present = series.dropna()
    declared = isinstance(series.dtype, pd.CategoricalDtype)
    if declared:
        field = replace(field, levels=pack(series.cat.categories), ordered=bool(series.cat.ordered))
    if likelihood is None or (present.empty and not (declared and likelihood)):
        return field
    kind = KINDS.get(likelihood["name"]) if likelihood else None
    if likelihood and (kind is None or (declared and kind != "class")):
        raise field.refuse(f"of dtype {field.dtype} cannot take {likelihood['name']!r}.")
    held = "categories" if declared else pd.api.types.infer_dtype(present)
    may_vary = declared and len(series.cat.categories) > 1
    if kind is None and present.nunique() == 1 and not may_vary:
        value = pd.Index(present.iloc[:1].astype(object) if declared else present.iloc[:1])
        if held not in ("date", "decimal"):
            return replace(field, kind="constant", levels=field.levels or pack(value))
    if held == "string" and kind != "class" and present.str.fullmatch(ISO_DAY).all():
        field = replace(field, time="text")
    field = replace(field, time=field.time or TIMES.get(held))
    if kind == "class" or not (kind or field.time or held in NUMBERS):
        if kind is None and not declared and _is_identifier_text(field, present):
            return replace(field, kind="identifier")
        return _classes(field, present, likelihood)
    return _numeric(field, present, likelihood)


def _is_identifier_text(field: Field, present: pd.Series) -> bool:
    """Text that seems to stand for numbers or dates is refused: only its owner can read it."""
    text, distinct = present.astype(str), present.nunique()
    if ID_NAME.search(str(field.name)) and distinct > FEWEST_IDENTIFIERS:
        return True
    dates, numbers = text.str.fullmatch(DATE_TEXT), text.str.fullmatch(NUMBER_TEXT)
    as_classes = f"or give from_frame likelihoods={{{field.name!r}: 'categorical'}}, or None"
    if dates.mean() > 0.5:
        raise field.refuse(
            f"holds dates as text, such as {text[dates].iloc[0]!r}. Convert it by "
            f"pandas.to_datetime with its format, {as_classes}."
        )
    if numbers.mean() > 0.5 and distinct > MOST_NUMBERED_CLASSES:
        odd = text[pd.to_numeric(text, errors="coerce").isna()]
        raise field.refuse(
            f"holds numbers as text, such as {[*odd[:1], text.iloc[0]][0]!r}. Convert it, by "
            f"read_csv's decimal=, thousands= or na_values=, {as_classes}."
        )
    return distinct > max(FEWEST_IDENTIFIERS, len(present) / 2)


def _classes(field: Field, present: pd.Series, likelihood: dict[str, Any]) -> Field:
    levels = field.levels or pack(pd.Index(sorted(present.unique(), key=str), dtype=present.dtype))
    count = len(levels.get("left", levels)["values"])
    if not 2 <= count <= (2 if likelihood.get("name") == "bernoulli" else MOST_CLASSES):
        raise field.refuse(
            f"has {count} classes. A categorical takes 2 to {MOST_CLASSES}, and a Bernoulli 2. "
            "Merge the rare ones, or drop the column."
        )
    spellings: dict[str, str] = {}
    for level in (x for x in levels.get("values", ()) if isinstance(x, str)):
        if (twin := spellings.setdefault(_spelling(level), level)) != level:
            warnings.warn(
                f"Column {field.name!r} has the classes {twin!r} and {level!r}. If they are one, "
                "spell them alike.",
                stacklevel=5,
            )
            break
    chosen = {"name": "categorical", "classes": count} if count > 2 else {"name": "bernoulli"}
    return replace(field, kind="class", levels=levels, likelihood=chosen, time=None)


def _spelling(text: str) -> str:
    """Without what typing and exporting vary: case, width, spaces and a closing period."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    return "".join(filter(str.isprintable, plain)).replace(" ", "").rstrip(".")


def _numeric(field: Field, present: pd.Series, likelihood: dict[str, Any]) -> Field:
    values = field.numbers(present)
    distinct, whole = np.unique(values), bool((values % 1 == 0).all())
    if not likelihood and whole and not field.time:
        if distinct.tolist() == [0, 1]:
            return _classes(field, present, {})
        numbered = len(distinct) == len(values) and np.ptp(distinct) < 2 * len(values)
        if len(distinct) > FEWEST_IDENTIFIERS and (numbered or ID_NAME.search(str(field.name))):
            return replace(field, kind="identifier", whole=True, center=float(distinct[-1] + 1))
        # A negative binomial is never narrower than a Poisson.
        if distinct[0] == 0 and distinct[-1] < LARGEST_COUNT and values.var() > 0.8 * values.mean():
            likelihood = {"name": "negative_binomial"}
    likelihood = likelihood or {"name": "normal"}
    kind, unit = KINDS[likelihood["name"]], float(values.std()) or 1.0
    if not UNIT_RANGE[0] < unit < UNIT_RANGE[1]:
        raise field.refuse(f"has a spread of {unit:g}, outside {UNIT_RANGE}. Change its unit.")
    if likelihood.get("scale"):  # given in the column's own units
        likelihood = likelihood | {"scale": likelihood["scale"] / unit}
    if kind == "real" and whole and len(distinct) <= MOST_NUMBERED_CLASSES:  # a rating, or a year
        field = replace(field, least=float(distinct[0]), most=float(distinct[-1]))
    elif kind == "real" and 0 <= distinct[0] < NEAR_ZERO * unit:  # an amount
        field = replace(field, least=float(distinct[0]))
    resolution = np.diff(distinct).min() if len(distinct) > 1 else 0.0
    field = replace(
        field,
        kind=kind,
        likelihood=likelihood,
        center=float(values.mean()),
        unit=unit,
        floor=max(LEAST_FLOOR, float(resolution) / math.sqrt(12) / unit),
        whole=whole and kind != "fraction",
    )
    field.encode(present)
    return field
