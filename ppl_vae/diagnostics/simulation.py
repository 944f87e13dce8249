"""Data that the model itself draws: from its prior, or from the encoder's latents."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ppl_vae.core import sampling
from ppl_vae.core.feeds import Undrawable, feeds_of
from ppl_vae.diagnostics.subject import Subject, Unavailable


class Simulation(NamedTuple):
    subject: Subject
    latents: dict[str, np.ndarray]
    """What each example was drawn from, and so one exact draw from its posterior."""
    observed: dict[str, np.ndarray]

    def first(self, count: int) -> Simulation:
        latents, observed = ({n: x[:count] for n, x in part.items()} for part in self[1:])
        return Simulation(self.subject.take(slice(count)), latents, observed)


def _require_drawable(subject: Subject) -> None:
    layout = subject.data.layout
    for name, site in layout.run.model.of_kind("factor").items():
        if layout.is_local(site) and not site.training_only:
            raise Unavailable(f"the model's factor {name!r} cannot be drawn from")
    try:
        leaks = feeds_of(subject.data).leaks
    except Undrawable as error:
        raise Unavailable(error.reason) from error
    for name in leaks.values():
        raise Unavailable(f"the model's site {name!r} reads the data other than through obs=")


def simulate(subject: Subject, count: int) -> Simulation:
    """Draw (y, z) from P_gen. Conditioning arguments keep the values of the real examples."""
    _require_drawable(subject)
    feeds, layout = feeds_of(subject.data), subject.data.layout
    if feeds.placed != set(layout.observed):
        raise Unavailable("the model computes its observations from the data")
    template = subject.take(np.arange(count) % len(subject))
    values = sampling.over_rows(template.data, sampling.decode, ((), (), ()), {}, subject.seed())
    if not all(np.isfinite(value).all() for value in values.values()):
        raise Unavailable("the model draws values that are not finite")
    columns = tuple(
        feeds.whole[index].assemble(np, values).astype(x.dtype) if index in feeds.whole else x
        for index, x in enumerate(template.data.columns)
    )
    observed = {name: values.pop(name) for name in layout.observed}
    return Simulation(subject.with_columns(columns), values, observed)


def predict(subject: Subject, draws: int) -> dict[str, np.ndarray]:
    """y' ~ P_dec(. | z) for z ~ P_enc(. | y), as (draws, examples, ...): draws, not means."""
    _require_drawable(subject)
    layout = subject.data.layout
    settings = ((), tuple(layout.run.model.of_kind("latent")), ())
    parts = [
        sampling.over_rows(subject.data, sampling.decode, settings, {}, subject.seed())
        for _ in range(draws)
    ]
    return {name: np.stack([part[name] for part in parts]) for name in layout.observed}
