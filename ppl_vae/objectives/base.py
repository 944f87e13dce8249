"""What every objective shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ppl_vae.backends import Array, Batch
from ppl_vae.backends.protocol import Store
from ppl_vae.backends.site import Site, pad_right
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.enumeration import logsumexp
from ppl_vae.core.ownership import SIDES
from ppl_vae.core.programs import Programs
from ppl_vae.core.script import Script, script_for
from ppl_vae.core.table import Table, total
from ppl_vae.errors import ProgramError


@dataclass(frozen=True)
class Context:
    """What a loss may know beyond the programs and the batch."""

    row_mask: Array | None = None
    """1 for each row that counts, and 0 for padding."""
    outside: Array = 1.0
    """The weight of terms outside the data plate."""
    counter: Array | None = None
    """The number of steps that the VAE has taken."""

    def weigh(self, table: Table, site: Site, term: Array) -> Array:
        """Weigh an array shaped like the site's log-density."""
        plate = site.plate(table.plate)
        if plate is None:
            return term * self.outside
        return term if self.row_mask is None else term * pad_right(self.row_mask, -1 - plate.dim)

    def sum_rows(self, table: Table, per_example: Array) -> Array:
        """Sum a loss over the examples, at the one scale that the programs give them."""
        sites = [*table.model.values(), *table.guide.values()]
        first, *others = [s for s in sites if table.is_local(s) and not s.training_only]
        for site in (first, *others):
            if not isinstance(site.scale, int | float) or abs(site.scale / first.scale - 1) > 1e-9:
                raise ProgramError(
                    f"This objective weighs whole examples, and site {site.name!r} has a scale of "
                    "its own. Scale all sites of both programs by one number, or use pv.ELBO()."
                )
        weighted = per_example if self.row_mask is None else per_example * self.row_mask
        return first.scale * table.xp.sum(weighted)

    def side_terms(self, table: Table, sides: tuple[str, ...] = SIDES) -> Array:
        """The cost of sites that are no part of an example's weight, as a mean over particles."""
        signed = {"generator": (-1, table.model), "encoder": (1, table.guide)}
        return total(
            sign
            * table.xp.sum(self.weigh(table, site, site.scale * site.log_density))
            / len(site.log_density)
            for sign, sites in map(signed.__getitem__, sides)
            for site in sites.values()
            if site.training_only or not table.is_local(site)
        )


def normalized_weights(table: Table) -> Array:
    """w / sum w over the particles of each example, with no gradient."""
    log_weight = table.importance.log_weight
    return table.xp.exp(log_weight - logsumexp(table.ppl, log_weight, 0))


class Objective(ABC):
    """A loss for `fit`, for both stock SVIs, and for users' own loops."""

    can_infer_discrete = True  # NumPyro's SVI asks
    warmup: int = 0
    """The steps until it is the loss that it is meant to be."""

    def prepared(self, data: Admitted, steps: int | None, batch_size: int) -> Objective:
        """Refuse programs that it cannot train, and return it ready for these.

        `steps` is None in a user's own script, where nothing counts the steps.
        """
        return self

    @abstractmethod
    def loss_and_table(
        self, programs: Programs, batch: Batch, context: Context
    ) -> tuple[Array, Table]:
        """The loss, summed over the batch as Trace_ELBO's is, and the table of its run."""

    @property
    def needs_data(self) -> bool:
        return True

    @property
    def takes_shortcuts(self) -> bool:
        """Whether programs with the same expected ELBO give it the same expected loss."""
        return False

    def groups(self) -> dict[str, tuple[str, ...]] | None:
        """Once prepared, the weights of each side that it trains; None trains all as one."""
        return None

    def active(self, side: str, counter: Array) -> Array | None:
        """Whether a side is updated on this step; None for always."""
        return None

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Array:
        """The loss of Pyro programs as a tensor, for `backward` in a torch or Lightning loop."""
        return self._in_script("pyro", None, {}, model, guide, args, kwargs)[0]

    __call__ = differentiable_loss  # what Pyro's SVI does with a loss that is not its own

    def loss(self, *args: Any, **kwargs: Any) -> Array:
        """NumPyro's `loss(key, params, model, guide, ...)` or Pyro's `loss(model, guide, ...)`."""
        if callable(args[0]):
            return self.differentiable_loss(*args, **kwargs).item()
        return self.loss_with_mutable_state(*args, **kwargs)["loss"]

    def loss_with_mutable_state(
        self, rng_key: Any, param_map: Any, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        loss, state = self._in_script("numpyro", rng_key, param_map, model, guide, args, kwargs)
        return {"loss": loss, "mutable_state": state or None}

    def _in_script(
        self, backend: str, key: Any, params: Any, model: Any, guide: Any, args: Any, kwargs: Any
    ) -> tuple[Array, Any]:
        script, ready = self.for_script(backend, model, guide, args, kwargs)
        loss, table = ready.script_loss(script, key, params, args, kwargs)
        store = script.runtime.store
        return loss, store.hand_back(ready.trained(store), table.buffers)

    def for_script(
        self, backend: str, model: Any, guide: Any, args: Any, kwargs: Any
    ) -> tuple[Script, Objective]:
        """The programs as inspected for these arguments, and this objective ready for them."""
        script = script_for(backend, model, guide, args, kwargs)
        return script, script.prepared(self, lambda data: self.prepared(data, None, len(data)))

    def script_loss(
        self, script: Script, key: Any, params: Any, args: Any, kwargs: Any
    ) -> tuple[Array, Table]:
        with script.running(key, params, args, kwargs) as (programs, batch):
            return self.loss_and_table(programs, batch, Context())

    def trained(self, store: Store) -> list[str]:
        groups = self.groups() or {"all": tuple(store.weights)}
        return [name for group in groups.values() for name in group]


def require_counter(option: str, steps: int | None, remedy: str) -> None:
    if steps is None:
        raise ValueError(f"{option} needs the step number, which only pv.fit has. {remedy}.")
