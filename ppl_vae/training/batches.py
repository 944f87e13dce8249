"""How a step's rows are divided among processes, devices and accumulated batches."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from ppl_vae.backends.team import Team
from ppl_vae.core.admitted import Admitted
from ppl_vae.data import source_of, take
from ppl_vae.data.sources import sample_rows
from ppl_vae.errors import DataError

BATCH_SIZE = 128


@dataclass(frozen=True)
class Batches:
    examples: int
    """In the data of all processes together."""
    per_epoch: int
    rows: int
    """Of one step, over all processes."""
    accumulate: int
    part: int
    """The rows that the programs see at once."""
    width: int
    """The rows of one step in this process, with any padding."""
    shared: bool
    """Whether all processes were given the same data, and so each takes a slice of each step."""
    fingerprint: int
    whole: bool
    """False for a stream that is longer than the run."""


def divide(
    data: Admitted, team: Team, batch_size: int | None, accumulate: int, checked: bool
) -> Batches:
    """A run that is `checked` on resuming needs the data's fingerprint, as a team does."""
    source = source_of(data.columns)
    if source and not source.whole and not all(map(data.layout.is_local, data.layout.sites())):
        raise DataError(
            "Sites outside the data plate are weighed by the data's size, and steps= ends before "
            "the stream does. Give epochs=, so that it is counted."
        )
    own_size = source.batch_size if source else None
    own = fingerprint(data) if checked or team.size > 1 else 0
    found = team.gather([len(data), own, own_size or 0]).astype(np.int64)
    lengths, shared = found[:, 0], bool((found == found[0]).all())
    holders = 1 if shared else team.size
    if batch_size is None:
        batch_size = int(found[:, 2].max()) * holders or BATCH_SIZE
    longest = int(lengths.max())
    rows = min(math.ceil(batch_size * accumulate / holders), longest)
    part = math.ceil(rows * holders / (team.replicas * accumulate))
    steady = not (checked and source and source.runs_code) or own == fingerprint(data, anew=True)
    checksum = 0 if team.any(not steady) else int(found[:holders, 1].sum())
    return Batches(
        int(lengths[:holders].sum()),
        math.ceil(longest / rows),
        rows * holders,
        accumulate,
        part,
        part * accumulate * team.devices,
        shared,
        checksum,
        source is None or source.whole,
    )


def fingerprint(data: Admitted, anew: bool = False) -> int:
    """A checksum of arrays in memory, or of a sample of a source, perhaps from a new pass."""
    columns, checksum = data.columns, 0
    if anew:
        take(columns, np.arange(1), seed=1)
    for column in take(columns, sample_rows(columns)) if source_of(columns) else columns:
        for rows in np.array_split(column, -(-column.size // 2**20)):
            checksum = zlib.crc32(rows.astype(np.float32).tobytes(), checksum)
    return checksum
