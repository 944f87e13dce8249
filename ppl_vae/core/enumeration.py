"""Summing out the sites marked `infer={"enumerate": "parallel"}`.

The programs are mapped over the joint states, so networks need no extra axis. All positions of a
plate take a state at once, which is exact only if no term mixes them: `locality.py` tests that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ppl_vae.backends import Array, Arrays, Backend, Batch
from ppl_vae.backends.site import Site, pad_right, sum_last
from ppl_vae.core.programs import Marked, Programs, Run
from ppl_vae.errors import ProgramError
from ppl_vae.nets.arithmetic import gumbel

MOST_STATES = 2**14
Dims = frozenset[tuple[int, str]]


def dims_of(site: Site, data: frozenset[str]) -> Dims:
    """A site's plates. Siblings share an axis, and the data plate may have several names."""
    return frozenset((p.dim, "" if p.name in data else p.name) for p in site.plates)


def class_count(categorical: Any) -> int:
    parameters = vars(categorical)
    return int(parameters["logits" if "logits" in parameters else "probs"].shape[-1])


def _unit_states(site: Site) -> np.ndarray:
    family = type(site.base).__name__
    if "_scan_current_index" not in site.infer:
        if family.startswith("Bernoulli"):
            return np.arange(2)
        if family.startswith("Categorical"):
            return np.arange(class_count(site.base))
        if family == "OneHotCategorical":
            return np.eye(site.shape[-1])
    raise ProgramError(
        f"Site {site.name!r} is marked for enumeration, which takes a Bernoulli, Categorical or "
        "OneHotCategorical outside any scan. Remove the mark, and sample it in the guide."
    )


def find_marked(run: Run, plate: frozenset[str]) -> tuple[Marked, ...]:
    """The marked sites, outermost plate first and the guide's before the model's."""
    guide = run.guide.of_kind("latent")
    sites = [site for site in guide.values() if site.enumerated]
    sites += [s for s in run.model.sites.values() if s.enumerated and s.name not in guide]
    sites.sort(key=lambda site: len(site.plates))
    units = [site.shape[len(site.distribution.batch_shape) :][: site.unit_dims] for site in sites]
    counts = [len(_unit_states(s)) ** math.prod(u) for s, u in zip(sites, units, strict=True)]
    if math.prod(counts) > MOST_STATES:
        count = math.prod(counts)
        shown = f"{count:,}" if count < 10**18 else f"about 10^{int(math.log10(count))}"
        raise ProgramError(
            f"Enumerating {[site.name for site in sites]} takes {shown} joint states, and the "
            f"limit is {MOST_STATES:,}. Sample some in the guide, under pv.EMVAE or pv.IWAE."
        )
    _check_structure(run, sites, plate)
    marked = []
    for site, unit_shape in zip(sites, units, strict=True):
        single = _unit_states(site)
        joint = np.array(list(itertools.product(single, repeat=math.prod(unit_shape))))
        states = joint.reshape(-1, *unit_shape, *single.shape[1:])
        marked.append(
            Marked(
                site.name,
                site.name in guide,
                dims_of(site, plate),
                states,
                len(single),
                site.value.dtype,
            )
        )
    return tuple(marked)


def _check_structure(run: Run, sites: list[Site], plate: frozenset[str]) -> None:
    guide = run.guide.of_kind("latent")
    everywhere = [*run.guide.scored.values(), *run.model.scored.values()]
    for outer, site in zip([None, *sites], sites, strict=False):
        later = list(guide.values())[list(guide).index(site.name) :] if site.name in guide else []
        faults = {
            "it lies outside the data plate": site.plate(plate) is None,
            "a plate inside the data plate is subsampled": any(
                other.subsampling(plate) != 1 for other in everywhere
            ),
            "it has an axis that is neither a plate nor under to_event": any(
                size != 1 and -1 - axis not in {p.dim for p in site.plates}
                for axis, size in enumerate(reversed(site.distribution.batch_shape))
            ),
            "the guide goes on to sample a site with no reparameterization": any(
                not (other.reparameterized or other.enumerated) for other in later
            ),
        }
        if outer is not None:
            faults[f"its plates are not nested in those of {outer.name!r}"] = not (
                dims_of(outer, plate) <= dims_of(site, plate)
            )
            faults[f"the guide has it but lacks {outer.name!r}, further out"] = (
                site.name in guide and outer.name not in guide
            )
        for fault in (fault for fault, present in faults.items() if present):
            raise ProgramError(
                f"Site {site.name!r} cannot be enumerated, because {fault}. Change that, or "
                "remove the mark and sample the site in the guide."
            )


def logsumexp(ppl: Backend, x: Array, axis: int) -> Array:
    """ln sum exp, keeping the axis."""
    xp = ppl.xp
    top = ppl.stop_gradient(xp.max(x, axis=axis, keepdims=True))
    top = xp.where(xp.isfinite(top), top, 0.0)
    return top + xp.log(xp.sum(xp.exp(x - top), axis=axis, keepdims=True))


class Term(NamedTuple):
    dims: Dims
    array: Array
    """An axis for each marked site, then one for each level of plates."""


@dataclass(frozen=True)
class Grid:
    """One particle's run at every joint state of the marked sites."""

    ppl: Backend
    plate: frozenset[str]
    marked: tuple[Marked, ...]
    run: Run
    """For shapes and types alone."""
    arrays: Any
    """What `collect` returned, with the joint state as first axis."""

    @property
    def depth(self) -> int:
        return max(site.log_density.ndim for trace in self.run for site in trace.scored.values())

    def term(self, site: Site, stacked: Array) -> Term:
        """Unfold the states of an array shaped like a site's log-density, perhaps with units."""
        padding = (1,) * (self.depth - site.log_density.ndim)
        shape = (*(len(mark.states) for mark in self.marked), *padding, *stacked.shape[1:])
        return Term(dims_of(site, self.plate), self.ppl.xp.reshape(stacked, shape))

    def eliminate(
        self, terms: Sequence[Term], axes: Sequence[int]
    ) -> tuple[list[Term], dict[int, Array]]:
        """Sum sites out, innermost first: what is left, and each one's log conditional."""
        xp, conditionals, rest = self.ppl.xp, {}, list(terms)
        for axis in sorted(axes, reverse=True):
            dims = self.marked[axis].dims
            others = tuple(dim for dim in range(-self.depth, 0) if dim not in dict(dims))
            inside = [term.array for term in rest if dims <= term.dims]
            joint = sum(xp.sum(x, axis=others, keepdims=True) if others else x for x in inside)
            marginal = logsumexp(self.ppl, joint, axis)
            conditionals[axis] = joint - marginal
            rest = [Term(t.dims, _first(t.array, axis)) for t in rest if not dims <= t.dims]
            rest.append(Term(dims, marginal))
        return rest, conditionals

    def expect(self, site: Site, stacked: Array, probabilities: dict[int, Array]) -> Array:
        """The mean over states of one of a site's arrays, given each marked site's conditional."""
        xp, (dims, x) = self.ppl.xp, self.term(site, stacked)
        units = stacked.ndim - 1 - site.log_density.ndim
        for axis in reversed(range(len(self.marked))):
            if self.marked[axis].dims <= dims:
                p = pad_right(probabilities[axis], units)
                for inner in range(axis + 1, len(self.marked)):
                    p = _first(p, inner)
                x = xp.sum(p * xp.where(p > 0, x, 0.0), axis=axis, keepdims=True)
            else:
                x = _first(x, axis)
        return xp.reshape(x, stacked.shape[1:])


def _first(x: Array, axis: int) -> Array:
    return x[(slice(None),) * axis + (slice(0, 1),)]


def normalized(xp: Any, site: Site, marked: Sequence[Marked]) -> Array:
    """A site's log-density, in which a masked unit of a marked site is uniform, not 1."""
    mark = next((mark for mark in marked if mark.name == site.name), None)
    if mark is None or site.mask is None:
        return site.log_density
    uniform = xp.zeros_like(site.unit_log_density) - math.log(mark.per_unit)
    unit = uniform if site.mask is False else xp.where(site.mask, site.unit_log_density, uniform)
    return sum_last(xp, unit, site.unit_dims)


def joint_states(marked: Sequence[Marked]) -> dict[str, np.ndarray]:
    """For each site, its state's number in each joint state."""
    numbers = np.indices([len(mark.states) for mark in marked]).reshape(len(marked), -1)
    return {mark.name: row for mark, row in zip(marked, numbers, strict=True)}


def run_states(
    programs: Programs,
    batch: Batch,
    given: Arrays,
    collect: Callable[[Run], Any],
    numbers: dict[str, np.ndarray] | None = None,
) -> Grid:
    """Run the programs at each joint state of the marked sites that are not given."""
    xp = programs.ppl.xp
    marked = tuple(mark for mark in programs.marked if mark.name not in given)
    numbers = numbers or joint_states(marked)
    values = {m.name: programs.constant(m.states[numbers[m.name]], m.dtype) for m in marked}
    runs: list[Run] = []

    def at(state: Arrays) -> Any:
        def choose(name: str, distribution: Any) -> Array | None:
            return xp.broadcast_to(state[name], distribution.shape()) if name in state else None

        runs[:] = [programs.run(batch, given, choose=choose)]
        return collect(runs[0])

    arrays = programs.ppl.vectorize(at, values, len(numbers[marked[0].name]), "same")
    return Grid(programs.ppl, programs.plate, marked, runs[0], arrays)


def complete_run(programs: Programs, batch: Batch, given: Arrays, **how: Any) -> Run:
    """One run, in which sites that only the model has are drawn from their exact posterior.

    With `choose`, as for means, they take their likeliest states.
    """
    run = programs.run(batch, given, **how)
    if all(mark.in_guide or mark.name in given for mark in programs.marked):
        return run
    ppl, xp = programs.ppl, programs.ppl.xp
    given = {**given, **run.guide.subsamples, **run.guide.values("latent")}

    def densities(run: Run) -> Arrays:
        sites = run.model.scored.items()
        return {n: normalized(xp, s, programs.marked) for n, s in sites if not s.training_only}

    grid = run_states(replace(programs, guide=lambda *_: None), batch, given, densities)
    terms = [grid.term(grid.run.model.sites[name], x) for name, x in grid.arrays.items()]
    conditionals = grid.eliminate(terms, range(len(grid.marked)))[1]
    picked: list[Array] = []
    for axis, mark in enumerate(grid.marked):
        logits = conditionals[axis]
        for outer, chosen in enumerate(picked):
            logits = xp.sum(xp.where(chosen, logits, 0.0), axis=outer, keepdims=True)
        if not how.get("choose"):
            logits = logits + gumbel(ppl, logits)
        number = xp.argmax(logits, axis=axis, keepdims=True)
        all_numbers = programs.constant(np.arange(len(mark.states)), number.dtype)
        picked.append(pad_right(all_numbers, logits.ndim - 1 - axis) == number)
        states = programs.constant(mark.states, mark.dtype)[xp.reshape(number, (-1,))]
        given[mark.name] = xp.reshape(states, run.model.sites[mark.name].shape)
    return programs.run(batch, given, **how)
