"""Which argument feeds which observed site, found by perturbing the arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.backends.site import Site, failing_site, move_axis
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.programs import Programs
from ppl_vae.core.table import counts_for_rows
from ppl_vae.data import perturbed
from ppl_vae.errors import ProgramError


@dataclass(frozen=True)
class Feed:
    """An argument that the observed sites hold whole, perhaps reshaped, sliced or permuted."""

    sites: tuple[str, ...]
    order: np.ndarray | None
    """Where each value of one example lies among those sites' values; None if in the same order."""
    shape: tuple[int, ...]

    def assemble(self, xp: Any, observed: Arrays) -> Array:
        """The argument, from the sites' values with the examples first."""
        parts = [xp.reshape(observed[name], (len(observed[name]), -1)) for name in self.sites]
        flat = parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)
        flat = (
            flat
            if self.order is None
            else xp.take(flat, xp.asarray(self.order, device=device(flat)), axis=1)
        )
        return xp.reshape(flat, (len(flat), *self.shape))


@dataclass(frozen=True)
class Feeds:
    sources: dict[int, tuple[str, ...]]
    """For each argument that reaches observed sites, their names. The others are conditioning."""
    whole: dict[int, Feed]
    leaks: dict[int, str]
    """For each source that the model also reads other than through obs=, a site that it moves."""
    guide_only: set[int]
    """Arguments that the guide reads and the model does not."""

    @property
    def placed(self) -> set[str]:
        """The observed sites whose draws can be put back into an argument."""
        return {name for feed in self.whole.values() for name in feed.sites}

    totals: set[int]
    """Sources from which the model reads a Multinomial's total, so that draws need real rows."""


class Undrawable(ProgramError):
    """A site can be scored, and not drawn."""

    def __init__(self, site: str, error: Exception) -> None:
        self.reason = f"drawing site {site!r} raises {type(error).__name__} ({error})"
        super().__init__(
            f"The model cannot generate or dream, as {self.reason}. Give the site a distribution "
            "that can be sampled; pv.ELBO() and pv.evaluate need only its density."
        )


def rows_first(xp: Any, site: Site, plate: frozenset[str]) -> Array:
    return move_axis(xp, site.value, site.row_axis(plate), 0)


def observed_values(programs: Programs, batch: Batch) -> Arrays:
    sites = programs.trace(programs.model, batch, score=False).of_kind("observed").items()
    return {
        name: rows_first(programs.ppl.xp, site, programs.plate)
        for name, site in sites
        if counts_for_rows(site, programs.plate)
    }


def _free_run(programs: Programs, batch: Batch) -> dict[str, Arrays]:
    """What a free run of the model gives, and a run of the guide, at weights off any zero start."""
    ppl, programs = programs.ppl, programs.jostled()
    try:
        model = programs.trace(programs.model, batch, free=True).scored
    except Exception as error:
        if isinstance(error, ProgramError) or not (site := failing_site(error)):
            raise
        raise Undrawable(site[0], error) from error
    drawn = {n: s for n, s in model.items() if s.kind != "factor" and not s.training_only}
    guide = programs.trace(programs.guide, batch).of_kind("latent")
    return {
        "draws": {
            name: [site.value, ppl.rescore(replace(site, mask=None), site.value).log_density]
            for name, site in drawn.items()
        },
        "model": {name: [site.log_density] for name, site in model.items()},
        "guide": {name: [site.value, site.log_density] for name, site in guide.items()},
        "totals": {
            name: [ppl.xp.asarray(site.base.total_count)]
            for name, site in drawn.items()
            if site.multinomial and site.kind == "observed"
        },
    }


def _piled(counts: np.ndarray, place: int) -> np.ndarray:
    """The same totals, all in one class."""
    piled = np.zeros_like(counts)
    piled[..., place] = counts.sum(-1)
    return piled


def _differ(first: Any, second: Any) -> bool:
    return not np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)


def find_feeds(data: Admitted) -> Feeds:
    batch = data.probe_batch()
    observe, dream = data.trial(observed_values), data.trial(_free_run)

    def swapped(index: int, array: np.ndarray) -> Batch:
        return data.runtime.place((*batch[:index], array, *batch[index + 1 :]))

    def whole(index: int, names: tuple[str, ...]) -> Feed | None:
        # Spell each entry's position in bits, which any argument may hold, and read them back.
        real = batch[index]
        rows, size = len(real), real[0].size
        if any(len(observed[name]) != rows for name in names):
            return None
        positions: Any = 0
        for bit in range(max(1, (size - 1).bit_length())):
            bits = np.broadcast_to((np.arange(size) >> bit & 1).reshape(real.shape[1:]), real.shape)
            seen = observe(0, swapped(index, bits.astype(real.dtype)))
            positions += np.concatenate([seen[name][0].ravel() for name in names]) * 2.0**bit
        order = np.argsort(positions, kind="stable")
        if not np.array_equal(np.sort(positions), np.arange(size)):
            return None
        feed = Feed(names, None if (order == np.arange(size)).all() else order, real.shape[1:])
        noise = np.random.default_rng(0).integers(2, size=real.shape).astype(real.dtype)
        for trial in (real, perturbed(real), noise):
            known = np.isfinite(trial)
            if _differ(feed.assemble(np, observe(0, swapped(index, trial)))[known], trial[known]):
                return None
        return feed

    def moved_by(first: Any, *others: Any) -> dict[str, list[str]]:
        return {
            part: [n for n in sites if any(any(map(_differ, sites[n], r[part][n])) for r in others)]
            for part, sites in first.items()
        }

    def at_equal_totals(index: int, feed: Feed, seen: Arrays) -> list[str]:
        """The draws that move with the argument while each Multinomial keeps its totals."""

        def run(values: Arrays) -> Any:
            return dream(0, swapped(index, feed.assemble(np, values).astype(batch[index].dtype)))

        found = []
        for start, end in ((observed, seen), (seen, observed)):  # the first may be blank
            others = (
                end | {n: _piled(start[n], place) for n in counted.intersection(feed.sites)}
                for place in (0, -1)
            )
            found += moved_by(run(start), *map(run, others))["draws"]
        return found

    feeds = Feeds({}, {}, {}, set(), set())
    counted = {name for name, site in data.layout.observed.items() if site.multinomial}
    observed, dreamed = observe(0, data.runtime.place(batch)), dream(0, data.runtime.place(batch))
    for index, array in enumerate(batch):
        other = swapped(index, perturbed(array))
        seen = observe(0, other)
        names = tuple(name for name in data.layout.observed if _differ(observed[name], seen[name]))
        # Scaling keeps every sign, so also try the rows in another order.
        runs = [dream(0, other), dream(0, swapped(index, np.roll(array, 1, axis=0)))]
        moved = moved_by(dreamed, *runs)
        if not names:
            if moved["guide"] and not (moved["model"] or moved["draws"]):
                feeds.guide_only.add(index)
            continue
        feeds.sources[index] = names
        if feed := whole(index, names):
            feeds.whole[index] = feed
            if counted.intersection(names):  # draws keep the totals, which thus only condition
                moved["draws"] = at_equal_totals(index, feed, seen)
                if moved["totals"]:
                    feeds.totals.add(index)
        if moved["draws"]:
            feeds.leaks[index] = min(moved["draws"], key=list(data.layout.run.model.sites).index)
    return feeds


def feeds_of(data: Admitted) -> Feeds:
    return data.remembered(find_feeds)
