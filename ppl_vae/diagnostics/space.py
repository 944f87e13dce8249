"""All latents of one example as one vector: unconstrained numbers, and the indices of classes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.backends.calculus import Classes
from ppl_vae.backends.site import Site, Trace, move_axis
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.programs import Programs
from ppl_vae.diagnostics.subject import Inputs, Kernels, Unavailable


@dataclass(frozen=True)
class Slot:
    """Where one site lies in the vector."""

    name: str
    columns: slice
    shape: tuple[int, ...]
    """The unconstrained value's shape, or that of the class indices, in the layout's run."""
    axis: int
    """The examples' axis in `shape`, from the left."""
    classes: Classes | None
    constrained: bool
    dtype: Any


class Space(Kernels):
    """Positions have shape (examples, size), and hold the latents that the guide draws."""

    def __init__(self, data: Admitted) -> None:
        super().__init__(data)
        guide = self.layout.run.guide
        for site in guide.scored.values():
            if (site.auxiliary or site.kind == "factor") and not site.training_only:
                raise Unavailable(f"the guide's site {site.name!r} has no twin in the model")
        sites = [s for s in self.layout.latents(local=True).values() if s.name in guide.sites]
        store = self.runtime.store
        batch = self.runtime.place(data.probe_batch())
        inputs = Inputs(store.weights, store.buffers, batch)
        shapes = self.ppl.sketch(self._free_shapes, store.device, inputs)
        self.slots: list[Slot] = []
        self.size = 0
        for site in sites:
            shape, classes = shapes[site.name], self.calculus.classes(site.base)
            columns = slice(self.size, self.size + math.prod(shape) // self.layout.rows)
            axis = len(site.shape) + site.row_axis(self.layout.plate)
            constrained = not (classes or self.calculus.is_real(site.base))
            dtype = guide.sites[site.name].value.dtype
            self.slots.append(Slot(site.name, columns, shape, axis, classes, constrained, dtype))
            self.size = columns.stop
        self.classes = np.zeros(self.size, np.int64)
        """The number of classes in each column, or 0 for a continuous one."""
        for slot in self.slots:
            self.classes[slot.columns] = slot.classes.number if slot.classes else 0
        self.continuous = self.classes == 0

    def _free_shapes(self, inputs: Inputs) -> dict[str, tuple[int, ...]]:
        programs = self.programs(inputs)
        run = programs.run(inputs.batch, score=False)
        latents = run.guide.values("latent")
        shapes = {}
        for name in latents:
            site = run.model.sites[name]
            if site.point_mass or (site.discrete and not self.calculus.classes(site.base)):
                raise Unavailable(f"latent {name!r} is neither continuous, binary nor categorical")
            try:
                shapes[name] = tuple(self._free(site).shape)
            except NotImplementedError as error:
                raise Unavailable(f"no bijection leads to the support of {name!r}") from error
        try:  # copies, as a transform may remember the inverse of its own draw
            programs.trace(
                programs.guide, inputs.batch, given={n: z + 0 for n, z in latents.items()}
            )
        except (KeyError, NotImplementedError) as error:
            raise Unavailable("the guide can score only its own draws") from error
        return shapes

    def _free(self, site: Site) -> Array:
        xp, classes = self.xp, self.calculus.classes(site.base)
        value = xp.broadcast_to(site.value, site.shape)
        if classes:
            return xp.argmax(value, axis=-1) if classes.one_hot else value
        if self.calculus.is_real(site.base):
            return value
        return self.calculus.bijection(site.distribution).inv(value)

    def position(self, model: Trace) -> Array:
        """The position at which a trace of the model was run."""
        xp, floats = self.xp, self.xp.zeros(()).dtype
        parts = [move_axis(xp, self._free(model.sites[s.name]), s.axis, 0) for s in self.slots]
        return xp.concat([xp.astype(x, floats).reshape(len(x), -1) for x in parts], axis=1)

    def values(self, programs: Programs, batch: Batch, position: Array) -> tuple[Arrays, Array]:
        """Each site's value, and ln |det d values / d position| for each example."""
        xp, rows = self.xp, len(position)
        given: Arrays = {}
        free: Arrays = {}
        for slot in self.slots:
            shape = (rows, *slot.shape[: slot.axis], *slot.shape[slot.axis + 1 :])
            part = move_axis(xp, position[:, slot.columns].reshape(shape), 0, slot.axis)
            if slot.classes:
                part = self.ppl.stop_gradient(part)
                if slot.classes.one_hot:
                    part = part[..., None] == xp.arange(slot.classes.number)
                part = xp.astype(part, slot.dtype)
            (free if slot.constrained else given)[slot.name] = part
        log_dets = [xp.zeros(rows)]
        axes = {slot.name: slot.axis for slot in self.slots}

        def constrain(name: str, distribution: Any) -> Array | None:
            if name not in free:
                return None
            transform = self.calculus.bijection(distribution)
            given[name] = transform(free[name])
            log_det = transform.log_abs_det_jacobian(free[name], given[name])
            log_dets.append(xp.sum(move_axis(xp, log_det, axes[name], 0).reshape(rows, -1), axis=1))
            return given[name]

        if free:  # a support may depend on earlier latents, so the model has to say what it is
            programs.trace(programs.model, batch, given=dict(given), choose=constrain, score=False)
        for name in free.keys() - given.keys():
            raise Unavailable(f"the constrained latent {name!r} lies inside a scan")
        return given, sum(log_dets[1:], log_dets[0])
