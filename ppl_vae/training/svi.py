"""`SVI`: the fast step, for a Pyro loop of one's own."""

import math
import operator
from typing import Any

from ppl_vae.backends import Array, Arrays, get_backend
from ppl_vae.backends.protocol import Program
from ppl_vae.backends.stepper import ScriptLoss, Stepper, get_stepper
from ppl_vae.core.checks import outside_support
from ppl_vae.objectives import ELBO, Objective


class SVI:
    """Stands in for `pyro.infer.SVI`, with the same arguments, parameter store and noise.

    The first steps on arguments of each shape are Pyro's own. Later ones replay a trace of the
    programs, for as long as the Python values that they can see stand still.

    Args:
        optim: one of `pyro.optim`'s. Its schedulers, `save` and `load` work as ever.
        loss: `Trace_ELBO`, or one of ppl_vae's objectives. Any other takes stock steps.
    """

    def __init__(self, model: Program, guide: Program, optim: Any, loss: Any = None) -> None:
        self.model, self.guide, self.optim = model, guide, optim
        self.loss = ELBO() if loss is None else loss
        self._parts: tuple[Any, ...] = (None,) * 4

    @property
    def _stepper(self) -> Stepper:
        parts = self.model, self.guide, self.optim, self.loss
        if any(map(operator.is_not, parts, self._parts)):  # a script may replace any of them
            self._parts, self._current = parts, get_stepper("pyro")(*parts, self._prepare)
        return self._current

    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one gradient step on these arguments of the programs, and return the loss."""
        return self._stepper.step(*args, **kwargs)

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """The loss, with no step."""
        return self._stepper.stock.evaluate_loss(*args, **kwargs)

    @property
    def mode(self) -> str:
        """How the last step ran: "stock" or "traced"."""
        return self._stepper.mode

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], validate: bool
    ) -> ScriptLoss | str:
        ppl = get_backend("pyro")
        facts = ppl.stock_elbo(self.loss)
        if not (isinstance(self.loss, Objective) or (facts and facts.plain)):
            return f"{type(self.loss).__name__} cannot be traced. Trace_ELBO and pv.ELBO() can."
        objective = ELBO(facts.particles) if facts else self.loss
        script, ready = objective.for_script("pyro", self.model, self.guide, args, kwargs)
        if facts and script.data.layout.marked:
            return (
                "Trace_ELBO draws the sites that are marked for enumeration. pv.ELBO() sums them."
            )

        def loss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Array, Arrays]:
            value, table = ready.script_loss(script, None, {}, args, kwargs)
            for site in table.model.values() if facts and validate else ():
                if site.kind == "observed":  # NaN hands the step to Pyro, which raises
                    value = value + ppl.xp.where(outside_support(ppl.xp, site).any(), math.nan, 0.0)
            return value, table.buffers

        store = script.runtime.store
        return ScriptLoss(loss, store, frozenset(ready.trained(store)))
