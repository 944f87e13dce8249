"""Drawing (y, z) from the generator, in the form that an unchanged guide takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.backends.site import Site, pad_right
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.feeds import Feed, Feeds, feeds_of, observed_values, rows_first
from ppl_vae.core.programs import Programs
from ppl_vae.core.table import counts_for_rows
from ppl_vae.data import perturbed
from ppl_vae.errors import ProgramError

ToArguments = Callable[..., Any]
"""(observed values by site, *real arguments) -> the arguments that hold those values"""
MAPPING = (
    "Pass to_arguments=, a function from the observed values by site and the real arguments to "
    "the dreamed arguments, such as `lambda observed, y: observed['y'] * 255`"
)
NO_DREAMS = "or train the encoder on real data alone, by pv.EMVAE(particles=10, wake=1.0)"


@dataclass(frozen=True)
class Dreamer:
    feeds: Feeds
    to_arguments: ToArguments | None
    discrete: frozenset[str]

    def dream(self, programs: Programs, batch: Batch) -> tuple[Batch, Arrays]:
        """Arguments and latents for each row. Conditioning and masked entries stay real."""
        ppl, xp = programs.ppl, programs.ppl.xp
        drawing = replace(programs, detached_draws=True)
        trace = drawing.trace(drawing.model, batch, free=True, score=False)
        sites = {
            name: site
            for name, site in trace.of_kind("observed").items()
            if counts_for_rows(site, programs.plate)
        }
        masked = any(site.mask is not None for site in sites.values())
        if masked:
            real = programs.trace(programs.model, batch, trace.values("latent"), score=False).sites
            sites = {name: _behind_mask(xp, site, real[name]) for name, site in sites.items()}
        observed = {name: rows_first(xp, site, programs.plate) for name, site in sites.items()}
        dreamed = tuple(map(ppl.stop_gradient, self.arguments(xp, observed, batch)))
        if masked:  # the site may hold a filling, where the guide must see the hole
            pairs = zip(batch, dreamed, strict=True)
            dreamed = tuple(
                xp.where(xp.isnan(y), y, x) if x.dtype == y.dtype else x for y, x in pairs
            )
        return dreamed, trace.values("latent")

    def arguments(self, xp: Any, observed: Arrays, batch: Batch) -> Batch:
        if self.to_arguments:
            mapped = self.to_arguments(observed, *batch)
            return mapped if isinstance(mapped, tuple) else (mapped,)
        whole = self.feeds.whole
        return tuple(
            self.typed(xp, whole[i], observed, real) if i in whole else real
            for i, real in enumerate(batch)
        )

    def typed(self, xp: Any, feed: Feed, observed: Arrays, real: Array) -> Array:
        """In the real argument's dtype, unless that cannot hold a draw."""
        dreamed = feed.assemble(xp, observed)
        if xp.isdtype(real.dtype, "real floating"):
            return xp.astype(dreamed, real.dtype)
        if not self.discrete.issuperset(feed.sites):
            return dreamed
        narrow = real.dtype in (xp.uint8, xp.int8, xp.int16)
        return xp.astype(dreamed, xp.int32 if narrow else real.dtype)


def _behind_mask(xp: Any, drawn: Site, real: Site) -> Site:
    if drawn.mask is None:
        return drawn
    if drawn.mask is False:
        return real
    mask = pad_right(drawn.mask, len(drawn.base.event_shape))
    return replace(drawn, value=xp.where(mask, drawn.value, real.value))


def make_dreamer(data: Admitted, to_arguments: ToArguments | None) -> Dreamer:
    """Refuse programs whose dreams would not be draws from P_gen(y, z)."""
    layout, feeds = data.layout, feeds_of(data)
    for name, site in layout.run.model.of_kind("factor").items():
        if layout.is_local(site) and not site.training_only:
            raise ProgramError(
                f"The model cannot dream: factor {name!r} changes its density and not its draws. "
                f"Observe a distribution instead, list the site in training_only, {NO_DREAMS}."
            )
    for index, name in feeds.leaks.items():
        raise ProgramError(
            f"The model cannot dream: site {name!r} reads argument {index} other than through "
            "obs=, as teacher forcing or a size factor does. Use the value that the sample "
            f"statement returns, pass what is read as an argument of its own, {NO_DREAMS}."
        )
    dreamer = Dreamer(
        feeds, to_arguments, frozenset(n for n, s in layout.observed.items() if s.discrete)
    )
    if to_arguments:
        _check_mapping(data, dreamer)
        return dreamer
    placed = feeds.placed
    for name in (name for name in layout.observed if name not in placed):
        raise ProgramError(
            f"Site {name!r} does not observe an argument as it is, reshaped or sliced, so its "
            f"dreams cannot be passed to the guide. {MAPPING}; {NO_DREAMS}."
        )
    for index in sorted({*feeds.guide_only, *feeds.sources} - set(feeds.whole)):
        raise ProgramError(
            f"The model does not draw argument {index}, and the guide may read it. If it is made "
            f"from the data, real values would be paired with dreamed latents. {MAPPING}."
        )
    return dreamer


def _check_mapping(data: Admitted, dreamer: Dreamer) -> None:
    """Given other observations, the mapping must give arguments that hold them."""
    ppl, place, observe = data.runtime.ppl, data.runtime.place, data.trial(observed_values)
    real = data.probe_batch()
    other = tuple(perturbed(x) if i in dreamer.feeds.sources else x for i, x in enumerate(real))
    wanted = observe(0, place(other))
    observed = dict(zip(wanted, place(tuple(wanted.values())), strict=True))
    mapped = dreamer.arguments(ppl.xp, observed, place(real))
    shapes = [[tuple(x.shape) for x in batch] for batch in (mapped, real)]
    if shapes[0] != shapes[1]:
        raise ProgramError(f"to_arguments returns shapes {shapes[0]}. Return all of {shapes[1]}.")
    for name, found in observe(0, mapped).items():
        if not np.allclose(found, wanted[name], rtol=1e-3, atol=1e-4, equal_nan=True):
            raise ProgramError(
                f"The arguments from to_arguments do not hold the values of site {name!r} that it "
                "was given. Make it the inverse of what the model does before obs=."
            )
