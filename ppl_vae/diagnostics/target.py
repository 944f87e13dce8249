"""The densities that samplers move between, as functions of a position."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, NamedTuple

from ppl_vae.backends import Array, Arrays
from ppl_vae.backends.site import Kind, Site, Trace, counted_values, move_axis, pad_right
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.table import row_sum
from ppl_vae.diagnostics.space import Space
from ppl_vae.diagnostics.subject import Inputs, Kernels
from ppl_vae.diagnostics.terms import JOINT, PRIOR, model_density

Source = Literal["prior", "guide"]
SOURCES: tuple[Source, ...] = ("prior", "guide")


class Point(NamedTuple):
    """Positions (chains, examples, size), with two log-densities and the gradient of each."""

    position: Array
    joint: Array
    """ln P_gen(y, z)"""
    source: Array
    """ln P_enc(z | y) or ln P_pri(z)"""
    joint_gradient: Array
    source_gradient: Array


def blend(xp: Array, beta: Array, joint: Array, source: Array) -> Array:
    """beta joint + (1 - beta) source, in which a source of -inf has no effect at beta = 1."""
    beta = pad_right(beta, joint.ndim - beta.ndim)
    return xp.where(beta == 1, joint, beta * joint + (1 - beta) * source)


class Target(Kernels):
    """The path source(z)^(1 - beta) P_gen(y, z)^beta, as densities of the position.

    Methods that take a `position` of two axes serve one chain, and the others all chains.
    """

    def __init__(self, data: Admitted, space: Space, source: Source) -> None:
        super().__init__(data)
        self.space, self.source = space, source
        self.densities, self.force = self.stage(self._densities), self.stage(self._force)
        self._staged_point = self.stage(self._point)
        self.locate = self.compile(self._locate)
        self.describe = self.compile(self.stage(self._describe))
        self.begin, self.measure = self.compile(self.point), self.compile(self.densities)
        self._draws = {
            "guide": self.compile(self._guide_draws),
            "prior": self.compile(self._prior_draws),
        }

    def draws(self, source: Source, seed: int, inputs: Inputs, chains: int) -> Array:
        return self._draws[source](seed, inputs, self.xp.zeros(chains))

    def _guide_draws(self, inputs: Inputs, chains: Array) -> Array:
        return self.ppl.vectorize(lambda _: self.encoded(inputs), {}, len(chains), "different")

    def encoded(self, inputs: Inputs) -> Array:
        """One draw from the guide as `log_source` scores it, with the prior at the padding."""
        programs = self.programs(inputs)
        model = programs.run(inputs.batch, score=False).model
        if kept := {n: counted_values(self.xp, model.sites[n]) for n in self.layout.padded}:
            given = model.values("latent")
            model = programs.trace(programs.model, inputs.batch, given, kept=kept, score=False)
        return self.space.position(model)

    def _prior_draws(self, inputs: Inputs, chains: Array) -> Array:
        return self.ppl.vectorize(lambda _: self._locate(inputs, {}), {}, len(chains), "different")

    def _locate(self, inputs: Inputs, latents: Arrays) -> Array:
        """The position of latents that have the examples first; missing ones are drawn."""
        programs, slots = self.programs(inputs), self.space.slots
        given = {s.name: move_axis(self.xp, latents[s.name], 0, s.axis) for s in slots if latents}
        trace = programs.trace(programs.model, inputs.batch, given=given, score=False)
        return self.space.position(trace)

    def _padding(self, trace: Trace) -> Array:
        """The prior's density at units that both programs mask, which would else drift away."""
        sites = []
        for site in (trace.sites[name] for name in self.layout.padded):
            whole = self.ppl.rescore(replace(site, mask=None), site.value).log_density
            sites.append(replace(site, log_density=whole - site.log_density))
        return row_sum(self.xp, sites, self.layout.plate)

    def log_model(self, inputs: Inputs, position: Array, kinds: tuple[Kind, ...]) -> Array:
        programs = self.programs(inputs)
        values, log_det = self.space.values(programs, inputs.batch, position)
        density, trace = model_density(programs, inputs.batch, values, kinds)
        return density + log_det + self._padding(trace)

    def log_source(self, inputs: Inputs, position: Array, source: Source) -> Array:
        if source == "prior":
            return self.log_model(inputs, position, PRIOR)
        programs = self.programs(inputs)
        values, log_det = self.space.values(programs, inputs.batch, position)
        guide = programs.trace(programs.guide, inputs.batch, given=values)
        sites = [self._within_support(site) for site in guide.of_kind("latent").values()]
        if any(site.mask is not None for site in sites):
            log_det = log_det + self._padding(programs.trace(programs.model, inputs.batch, values))
        return row_sum(self.xp, sites, self.layout.plate) + log_det

    def _within_support(self, site: Site) -> Site:
        """Without validation, a density gives a meaningless number outside its support."""
        if site.discrete or site.point_mass or self.calculus.is_real(site.base):
            return site
        inside = self.xp.broadcast_to(
            site.base.support.check(site.value), site.unit_log_density.shape
        )
        inside = self.xp.all(inside.reshape(*site.log_density.shape, -1), axis=-1)
        return replace(site, log_density=self.xp.where(inside, site.log_density, -self.xp.inf))

    def _both(self, inputs: Inputs, first: Array, second: Array) -> tuple[Array, Array]:
        def one(pair: tuple[Array, Array]) -> tuple[Array, Array]:
            joint = self.log_model(inputs, pair[0], JOINT)
            return joint, self.log_source(inputs, pair[1], self.source)

        return self.ppl.vectorize(one, (first, second), len(first), "different")

    def _densities(self, inputs: Inputs, position: Array) -> tuple[Array, Array]:
        return self._both(inputs, position, position)

    def _point(self, inputs: Inputs, position: Array) -> tuple[Array, ...]:
        if not self.space.continuous.any():
            zero = self.xp.zeros_like(position)
            return *self._densities(inputs, position), zero, zero

        def summed(pair: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            joint, source = self._both(inputs, *pair)
            return self.xp.sum(joint) + self.xp.sum(source), (joint, source)

        # Two copies of the position keep the two gradients apart, in one backward pass.
        gradients, densities = self.calculus.gradient(summed, (position, position))
        return *densities, *gradients

    def point(self, inputs: Inputs, position: Array) -> Point:
        return Point(position, *self._staged_point(inputs, position))

    def _force(self, inputs: Inputs, position: Array, beta: Array) -> Array:
        """The gradient alone, which spares the logarithms of the likelihood."""
        return blend(self.xp, beta, *self._point(inputs, position)[2:])

    def _describe(self, inputs: Inputs, position: Array) -> tuple[Arrays, Array, Array, Array]:
        """The latents with the examples first, ln P_dec(y | z), the joint, and the log weight."""

        def one(position: Array) -> tuple[Arrays, Array, Array, Array]:
            values = self.space.values(self.programs(inputs), inputs.batch, position)[0]
            latents = {
                s.name: move_axis(self.xp, values[s.name], s.axis, 0) for s in self.space.slots
            }
            joint = self.log_model(inputs, position, JOINT)
            prior, guide = (self.log_source(inputs, position, source) for source in SOURCES)
            return latents, joint - prior, joint, joint - guide

        return self.ppl.vectorize(one, position, len(position), "different")
