"""Users' own code as a source: a dataset of examples, or a stream of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ppl_vae.backends.generators import seeded_globals
from ppl_vae.data.arrays import Columns, descends_from, matching, signature_of
from ppl_vae.data.sources import SAMPLE_ROWS, Source
from ppl_vae.errors import DataError

ToArrays = Callable[[Any], Columns]
"""Reads one batch, as the user holds it."""
Enough = Callable[[int], float]
"""Maps a stream's batch size to the most rows that will be read."""
EXAMPLES_A_BATCH = 128
SECONDS_BEFORE_A_BAR = 2


def parts_of(item: Any) -> tuple[Any, ...]:
    """The arguments in an example or a batch. A list of numbers is one argument."""
    if isinstance(item, Mapping):
        return tuple(item.values())
    of_arrays = type(item) is list and len(item) > 0 and len(getattr(item[0], "shape", ())) > 0
    return tuple(item) if of_arrays or isinstance(item, tuple) else (item,)


def _collated(examples: Iterable[Any]) -> Any:
    examples = list(examples)
    parts = tuple(
        [x.detach().cpu().numpy() if hasattr(x, "detach") else x for x in part]
        for part in zip(*map(parts_of, examples), strict=True)
    )
    named = examples and isinstance(examples[0], Mapping)
    return dict(zip(examples[0], parts, strict=True)) if named else parts


class Indexed(Source):
    """Anything with a length whose items are examples, such as a torch Dataset."""

    runs_code = True

    def __init__(self, dataset: Any, to_arrays: ToArrays) -> None:
        self.dataset, self.to_arrays, self.length = dataset, to_arrays, len(dataset)
        if not self.length:
            raise DataError("The dataset is empty. Pass at least one example.")

    def read(self, rows: np.ndarray, seed: int) -> Columns:
        with seeded_globals((seed, int(rows[0]))):
            examples = [self.dataset[row] for row in rows.tolist()]
        return self.to_arrays(_collated(examples))


class Stream(Source):
    """Batches that can be gone through again and again, such as a DataLoader's."""

    in_order = runs_code = True

    def __init__(self, batches: Any, to_arrays: ToArrays, enough: Enough | None) -> None:
        if isinstance(batches, Iterator):
            raise DataError(
                "The data is an iterator, which is exhausted after one pass. Pass a function that "
                "makes it, such as `lambda: batches(path)`, or a DataLoader."
            )
        self.batches, self.to_arrays = batches, to_arrays
        first_pass = self.one_pass(0)
        if (first := next(first_pass, None)) is None:
            raise DataError("The data yields no batch: it is empty, or exhausted. Make it anew.")
        self.empty = tuple(x[:0] for x in first)
        if not descends_from(batches, "torch", "IterableDataset"):
            self.batch_size = len(first[0])
        most = enough(self.batch_size or EXAMPLES_A_BATCH) if enough else np.inf
        self.length, self.whole = self.count(len(first[0]), first_pass, max(most, SAMPLE_ROWS))
        self.seed, self.start, self.batch, self.rest = -1, 0, self.empty, first_pass

    def count(self, rows: int, rest: Iterator[Columns], most: float) -> tuple[int, bool]:
        """The rows of one pass, and whether that is all of them: a stream may have no end."""
        loader = self.batches
        if (
            descends_from(loader, "torch", "DataLoader")
            and loader.batch_size == self.batch_size
            and getattr(loader.collate_fn, "__name__", "") == "default_collate"
            and not descends_from(loader.dataset, "torch", "IterableDataset")
            and hasattr(loader.sampler, "__len__")
        ):
            return min(len(loader.sampler), len(loader) * loader.batch_size), True
        for batch in tqdm(rest, "counting", unit="batch", delay=SECONDS_BEFORE_A_BAR, leave=False):
            if rows >= most:
                return rows, False
            rows += len(batch[0])
        return rows, True

    def one_pass(self, seed: int) -> Iterator[Columns]:
        batches, own = self.batches, getattr(self.batches, "generator", None)
        if hasattr(getattr(batches, "sampler", None), "set_epoch"):
            batches.sampler.set_epoch(seed)
        with seeded_globals((seed,), own):
            items = iter(batches if isinstance(batches, Iterable) else batches())
        if descends_from(batches, "torch", "IterableDataset"):
            examples = items
            items = iter(lambda: _collated(itertools.islice(examples, EXAMPLES_A_BATCH)), ())
        for number in itertools.count(1):
            with seeded_globals((seed, number), own):
                item = next(items, None)
            if item is None:
                return
            batch = self.to_arrays(item)
            if len(batch[0]):  # a filter may have emptied it
                yield batch

    def read(self, rows: np.ndarray, seed: int) -> Columns:
        """Rows that are read in order come from one pass, however it shuffles."""
        if seed != self.seed or rows[0] < self.start:
            self.seed, self.start, self.rest = seed, 0, self.one_pass(seed)
            self.batch = self.empty
        parts = []
        while len(rows):
            held = np.searchsorted(rows, self.start + len(self.batch[0]))
            if held:
                parts.append(tuple(x[rows[:held] - self.start] for x in self.batch))
                rows = rows[held:]
            else:
                self.advance()
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def advance(self) -> None:
        end = self.start + len(self.batch[0])
        batch = next(self.rest, None)
        if batch is None:
            raise DataError(
                f"The data ended after {end} rows, and its first pass had {self.length}. "
                "If it wraps an iterator, that is exhausted: make a new one for each pass."
            )
        batch = matching(batch, signature_of(self.empty))
        if end < SAMPLE_ROWS:  # the checks read the first rows many times, so they are kept
            self.batch = tuple(map(np.concatenate, zip(self.batch, batch, strict=True)))
        else:
            self.start, self.batch = end, batch
        end += len(batch[0])
        if self.whole and end >= self.length and (end > self.length or next(self.rest, None)):
            raise DataError(
                f"The data has more than the {self.length} rows of its first pass, and they would "
                "be lost. Make each pass equally long."
            )
