"""A model and a guide at given weights: what objectives and diagnostics are written against."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ppl_vae.backends import Array, Arrays, Backend, Batch
from ppl_vae.backends.protocol import Intervention, Program, Store
from ppl_vae.backends.site import Trace


class Run(NamedTuple):
    """The guide's trace, and the model's at the guide's latents."""

    guide: Trace
    model: Trace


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

    def trace(self, program: Callable[..., Any], batch: Batch, **how: Any) -> Trace:
        trace = self.store.run(
            lambda: program(*batch), self.weights, self.buffers, self.training, Intervention(**how)
        )
        for name in self.training_only & trace.sites.keys():
            site = trace.sites[name]
            trace.sites[name] = replace(site, infer={**site.infer, "training_only": True})
        return trace

    def run(self, batch: Batch, given: Mapping[str, Array] | None = None, **how: Any) -> Run:
        """Run the guide, at `given` latents if any, and replay the model."""
        given = given or {}
        guide = self.trace(self.guide, batch, given=given, **how)
        replayed = {**given, **guide.subsamples, **guide.values("latent")}
        after_guide = replace(self, buffers=guide.buffers)
        return Run(guide, after_guide.trace(self.model, batch, given=replayed, **how))

    def detached(self, names: Collection[str]) -> Programs:
        """The same programs, with no gradient reaching the named weights."""
        stopped = {name: self.ppl.stop_gradient(self.weights[name]) for name in names}
        return replace(self, weights=self.weights | stopped)
