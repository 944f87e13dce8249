"""The structure of a model and guide, read off runs at two batch sizes, and its checks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ppl_vae.backends.site import Site
from ppl_vae.core.enumeration import find_marked
from ppl_vae.core.programs import Marked, Run
from ppl_vae.errors import ProgramError

# An axis is the batch's only if it has each of these lengths in turn.
PROBE_ROWS = (7, 5)


@dataclass(frozen=True)
class Layout:
    run: Run
    """A run on `rows` rows. Only its shapes and types may be read."""
    other: Run
    plate: frozenset[str]
    marked: tuple[Marked, ...]
    rows: int = PROBE_ROWS[0]
    footprint: int = 0
    """The values that a network holds at once for one example, where a family says so."""

    def sites(self) -> Iterator[Site]:
        for trace in self.run:
            yield from trace.scored.values()

    def is_local(self, site: Site) -> bool:
        return site.plate(self.plate) is not None

    def latents(self, local: bool) -> dict[str, Site]:
        sites = self.run.model.of_kind("latent")
        return {name: site for name, site in sites.items() if self.is_local(site) == local}

    @property
    def observed(self) -> dict[str, Site]:
        sites = self.run.model.of_kind("observed").items()
        return {name: s for name, s in sites if self.is_local(s) and not s.training_only}

    @property
    def padded(self) -> list[str]:
        """Latents that both programs mask, as past the end of a short sequence."""
        guide = self.run.guide.of_kind("latent")
        masked = (name for name, site in self.latents(local=True).items() if site.mask is not None)
        return [name for name in masked if name in guide and guide[name].mask is not None]

    @property
    def drawn_per_example(self) -> int:
        local = (site for site in self.run.model.scored.values() if self.is_local(site))
        return max(1, sum(math.prod(site.shape) for site in local) // self.rows)

    @property
    def values_per_example(self) -> int:
        """The size of one particle's work, which decides how many fit into a block."""
        states = math.prod(len(mark.states) for mark in self.marked)
        return max(self.drawn_per_example * states, self.footprint)

    def _scale(self, local: bool, rows: int) -> tuple[float, float]:
        """The program's own weight on a batch of `rows`, as c rows^-p, and that power p."""
        sites = self.run.model.scored.values()
        name = next((s.name for s in reversed(sites) if self.is_local(s) == local), None)
        if name is None:
            return 1.0, 0.0
        first, second = (_known_scale(run.model.sites[name]) for run in (self.run, self.other))
        power = round(math.log(second / first) / math.log(PROBE_ROWS[0] / PROBE_ROWS[1]), 6)
        return (first * (PROBE_ROWS[0] / rows) ** power if power else 1.0), power

    def scaling(self, rows: int, examples: int) -> Scaling:
        """How to weigh a batch of `rows` out of `examples`, whatever the programs do themselves."""
        local, local_power = self._scale(True, rows)
        shared, shared_power = self._scale(False, rows)
        if local_power - shared_power == 1:  # the programs declare the data's size
            return Scaling(1 / (local * rows), 1.0, local / shared * rows)
        return Scaling(1 / (local * rows), rows / examples, examples)

    def require_per_example(self, routine: str) -> None:
        for site in self.sites():
            if site.kind == "latent" and not self.is_local(site):
                raise ProgramError(
                    f"{routine} works on one example at a time, and latent site {site.name!r} "
                    "lies outside the data plate, shared by all examples. Make it a param, move "
                    "it into the plate, or use pv.fit with pv.ELBO(), which handles it."
                )
            if site.subsampling(self.plate) != 1:
                raise ProgramError(
                    f"{routine} needs whole log-densities, and site {site.name!r} is in a "
                    "subsampled inner plate. Turn that subsampling off, by eval_kwargs=."
                )


@dataclass(frozen=True)
class Scaling:
    row: float
    """Times the sum of a batch's local terms, it gives the loss for one example."""
    outside: float
    """The weight of terms outside the data plate, relative to those inside."""
    examples: float


def _known_scale(site: Site) -> float:
    return site.scale if isinstance(site.scale, int | float) else site.subsampling(())


def read_layout(run: Run, other: Run) -> Layout:
    pairs = []
    for trace, twin in zip(run, other, strict=True):
        for name in sorted(trace.sites.keys() ^ twin.sites.keys()):
            raise ProgramError(
                f"Site {name!r} exists in some runs only. Replace a loop over examples by "
                "`with plate('data', y.shape[0]):`, and a branch on a draw by a mask."
            )
        pairs += [(site, twin.sites[name]) for name, site in trace.scored.items()]
    names = set()
    for site, twin_site in pairs:
        for plate, twin_plate in zip(site.plates, twin_site.plates, strict=True):
            if (plate.size, twin_plate.size) == PROBE_ROWS:
                names.add(plate.name)
            elif (plate.full_size, twin_plate.full_size) == PROBE_ROWS:
                raise ProgramError(
                    f"Plate {plate.name!r} draws its own subsample of the batch. ppl_vae makes the "
                    "batches and scales the loss: remove subsample_size, and size it by y.shape[0]."
                )
    layout = Layout(run, other, frozenset(names), ())
    for site, twin_site in pairs:
        _check_batch_axis(site, twin_site, layout.plate)
    check_match(run, layout.plate)
    if not any(map(layout.is_local, run.model.of_kind("observed", "factor").values())):
        raise ProgramError(
            "The model observes nothing inside a data plate. Pass the data as obs= to a sample "
            "statement inside `with plate('data', y.shape[0]):`."
        )
    return replace(layout, marked=find_marked(run, layout.plate))


def guess_layout(run: Run, rows: int) -> Layout:
    """For programs that cannot be run at other sizes, the data plate is read off the evidence.

    It is the plate as long as the first argument, or else the outermost one.
    """
    evidence = [s for s in run.model.of_kind("observed", "factor").values() if s.plates]
    names: frozenset[str] = frozenset()
    if evidence:
        data = max(evidence[0].plates, key=lambda plate: plate.size == rows)
        plates = (plate for trace in run for site in trace.sites.values() for plate in site.plates)
        names = frozenset(plate.name for plate in plates if plate[1:] == data[1:])
    check_match(run, names)
    return Layout(run, run, names, find_marked(run, names), max(rows, 1))


def _check_batch_axis(site: Site, twin: Site, plate: frozenset[str]) -> None:
    shapes = [_scored_shape(x) for x in (site, twin)]
    axes = zip(reversed(shapes[0]), reversed(shapes[1]), strict=False)
    growing = [-1 - i for i, (first, second) in enumerate(axes) if first != second]
    if site.plate(plate) is None:
        if growing:
            raise ProgramError(
                f"Site {site.name!r} has an axis for the examples and is in no plate of their "
                "number. Put it inside `with plate('data', y.shape[0]):`, and fold its other axes "
                "into one example by .to_event(...)."
            )
    elif growing != [site.row_axis(plate)]:
        raise ProgramError(
            f"Site {site.name!r} has shape {shapes[0]} for {PROBE_ROWS[0]} examples, so each "
            "example would be counted against all others. Add a forgotten .to_event(1), or "
            "remove an axis of length 1."
        )


def _scored_shape(site: Site) -> tuple[int, ...]:
    """The shape over which a site is scored: its value's and its distribution's, broadcast."""
    return (*site.log_density.shape, *site.distribution.event_shape)


def check_match(run: Run, plate: frozenset[str]) -> None:
    """Hold the guide's latents to the model's."""
    guide, model = run.guide.of_kind("latent"), run.model.of_kind("latent")
    for name, site in model.items():
        if name not in guide and site.enumerated:
            continue
        if name not in guide:
            raise ProgramError(
                f"The guide lacks latent site {name!r}. Sample it there under the same name, "
                "pass obs= if it is data, or mark a discrete one infer={'enumerate': 'parallel'}."
            )
        if (site.plate(plate) is None) != (guide[name].plate(plate) is None):
            raise ProgramError(
                f"Site {name!r} is in the data plate in one program only. Put it there in both."
            )
    for name, site in guide.items():
        if name not in model and not site.auxiliary:
            raise ProgramError(
                f"The guide samples site {name!r}, which is no latent of the model. Correct the "
                "name, or mark it infer={'is_auxiliary': True}."
            )
    for name, site in run.guide.of_kind("observed").items():
        if not site.training_only:
            raise ProgramError(
                f"The guide observes site {name!r}. Move the observation into the model."
            )
