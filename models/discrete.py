"""Reading users' tokens and class labels."""

import math
from typing import Any

import numpy as np

from ppl_vae.data import to_host
from ppl_vae.errors import DataError
from ppl_vae.nets.tokens import BLANK


def read_sequences(data: Any, vocab: int, length: int, pad: int = BLANK) -> np.ndarray:
    """An array, or a list of sequences of any lengths, as (rows, length) with blanks at the end."""
    if isinstance(data, tuple) and len(data) == 1:
        data = data[0]
    if isinstance(data, list) and data and all(np.ndim(row) == 1 for row in data):
        rows = [to_host(row, f"Sequence {index}") for index, row in enumerate(data)]
        data = np.full((len(rows), max(map(len, rows))), float(BLANK))
        for target, row in zip(data, rows, strict=True):
            target[: len(row)] = row
    tokens = to_host(data, "The data")
    if tokens.ndim != 2:
        raise DataError(
            f"The data has shape {tokens.shape}. Pass whole numbers as (sequences, positions), or "
            "a list of sequences; cut one long text into rows."
        )
    blank = (tokens == pad) | (tokens == BLANK)
    wrong = ~blank & ~((tokens >= 0) & (tokens < vocab))
    if tokens.dtype.kind == "f":
        wrong |= tokens != np.floor(tokens)
    for row, position in np.argwhere(wrong)[:1]:
        raise DataError(
            f"Row {row} holds {tokens[row, position]} at position {position}, and tokens are the "
            f"whole numbers from 0 to {vocab - 1}. Raise vocab=, or name the padding by pad=."
        )
    faults = {
        "has padding before a token. Pad at the end": (blank[:, :-1] & ~blank[:, 1:]).any(axis=1),
        f"has over {length} tokens. Cut it, or raise length=": ~blank[:, length:].all(axis=1),
    }
    for fault, found in faults.items():
        if found.any():
            raise DataError(f"Row {found.argmax()} {fault}.")
    result = np.full((len(tokens), length), BLANK, np.int16 if vocab < 2**15 else np.int32)
    kept = min(length, tokens.shape[1])
    np.copyto(result[:, :kept], tokens[:, :kept], casting="unsafe", where=~blank[:, :kept])
    return result


def read_labels(labels: Any, classes: int) -> np.ndarray:
    """One class for each row, with -1 or NaN where it is unknown."""
    labels = np.nan_to_num(to_host(labels, "The labels").astype(float), nan=-1)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    wrong = labels[~np.isin(labels, np.arange(-1, classes))]
    if labels.ndim > 1 or wrong.size:
        found = f"hold {wrong[0]:g}" if wrong.size else f"have shape {labels.shape}"
        raise DataError(
            f"Pass (y, labels), with one label a row from 0 to {classes - 1}, and -1 or NaN where "
            f"it is unknown. The labels {found}."
        )
    return labels.astype(np.int64)


def read_codes(tokens: Any, codes: int, shape: tuple[int, ...]) -> np.ndarray:
    """Tokens of shape (rows, *shape), or with each row flat, as (rows, positions)."""
    tokens, positions = to_host(tokens, "The tokens"), math.prod(shape)
    single = [()] if positions == 1 else []
    if tokens.shape[1:] not in [shape, (positions,), *single] or not len(tokens):
        raise DataError(f"Pass tokens of shape {('rows', *shape)}, not {tokens.shape}.")
    wrong = tokens[~((tokens >= 0) & (tokens < codes) & (tokens % 1 == 0))]
    if wrong.size:
        raise DataError(f"The tokens hold {wrong[0]}. Pass whole numbers from 0 to {codes - 1}.")
    return tokens.reshape(-1, positions).astype(np.int64)
