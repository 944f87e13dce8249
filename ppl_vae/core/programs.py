"""A model and a guide at given weights: what objectives and diagnostics are written against."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ppl_vae.backends import Array, Arrays, Backend, Batch
from ppl_vae.backends.protocol import Intervention, Program, Store
from ppl_vae.backends.site import Trace

PRECISIONS = ("float32", "bf16")


class Run(NamedTuple):
    """The guide's trace, and the model's at the guide's latents."""

    guide: Trace
    model: Trace


class Marked(NamedTuple):
    """A site that is summed out."""

    name: str
    in_guide: bool
    dims: frozenset[tuple[int, str]]
    """The axis and the name of each of its plates."""
    states: np.ndarray
    """All values of one position."""
    per_unit: int
    dtype: Any


@dataclass(frozen=True)
class Programs:
    ppl: Backend
    store: Store
    model: Program
    guide: Program
    weights: Arrays
    buffers: Arrays
    training: bool
    plate: frozenset[str] = frozenset()
    """The names under which the programs declare the data plate."""
    training_only: frozenset[str] = frozenset()
    marked: tuple[Marked, ...] = ()
    subsamples: Arrays = field(default_factory=dict)
    """Indices that every run uses, where the programs subsample for themselves."""
    detached_in_model: Collection[str] = ()
    detached_in_guide: Collection[str] = ()
    """Weights that get no gradient from one of the programs."""
    detached_draws: bool = False
    resting: str | None = None
    """The program, "model" or "guide", that must not update its buffers."""

    def trace(
        self,
        program: Callable[..., Any],
        batch: Batch,
        given: Mapping[str, Array] | None = None,
        **how: Any,
    ) -> Trace:
        side = "guide" if program is self.guide else "model"
        detached = self.detached_in_guide if side == "guide" else self.detached_in_model
        weights = self.weights | {n: self.ppl.stop_gradient(self.weights[n]) for n in detached}
        given = {**self.subsamples, **(given or {})}
        intervention = Intervention(given, detach=self.detached_draws, **how)
        trace = self.store.run(
            lambda: program(*batch), weights, self.buffers, self.training, intervention
        )
        for name in self.training_only & trace.sites.keys():
            site = trace.sites[name]
            trace.sites[name] = replace(site, infer={**site.infer, "training_only": True})
        return replace(trace, buffers=self.buffers) if side == self.resting else trace

    def run(self, batch: Batch, given: Mapping[str, Array] | None = None, **how: Any) -> Run:
        """Run the guide, at `given` latents if any, and replay the model."""
        guide = self.trace(self.guide, batch, given, **how)
        replayed = {**(given or {}), **guide.subsamples, **guide.values("latent")}
        after_guide = replace(self, buffers=guide.buffers)
        return Run(guide, after_guide.trace(self.model, batch, replayed, **how))

    def draw_subsamples(self, batch: Batch) -> Arrays:
        run = self.run(batch, score=False)
        return run.guide.subsamples | run.model.subsamples

    def at_precision(self, precision: str) -> Programs:
        """Sites are scored once a program has returned, and so always at full precision."""

        def lowered(program: Program) -> Program:
            def run(*batch: Array) -> Any:
                with self.ppl.in_bf16():
                    return program(*batch)

            return run

        if precision == "float32":
            return self
        return replace(self, model=lowered(self.model), guide=lowered(self.guide))

    def jostled(self) -> Programs:
        """At weights moved off any zero start, which would hide what depends on what."""
        moved = {
            name: x + 0.03 * self.constant(np.random.default_rng(0).normal(size=x.shape), x.dtype)
            for name, x in self.weights.items()
        }
        return replace(self, weights=moved)

    def constant(self, array: np.ndarray, dtype: Any) -> Array:
        return self.ppl.xp.astype(self.store.place(array), dtype)
