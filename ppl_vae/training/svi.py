"""`SVI`: the fast step, for a Pyro loop of one's own."""

from typing import Any

from ppl_vae.backends import Array, Arrays, get_backend
from ppl_vae.backends.protocol import Program
from ppl_vae.backends.stepper import ScriptLoss, get_stepper
from ppl_vae.errors import DataError, ProgramError
from ppl_vae.objectives import ELBO
from ppl_vae.objectives.stock import Stock, as_objective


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
        self._stepper = get_stepper("pyro")(model, guide, optim, self.loss, self._prepare)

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

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ScriptLoss | str:
        try:
            objective = as_objective(get_backend("pyro"), self.loss)
        except TypeError:
            return "a loss function of your own cannot be traced."
        if isinstance(objective, Stock) and not objective.facts.plain:
            return f"{type(self.loss).__name__} cannot be traced. Trace_ELBO and pv.ELBO() can."
        try:
            script, ready = objective.for_script("pyro", self.model, self.guide, args, kwargs)
        except (ProgramError, DataError) as error:  # stock SVI has taken these programs so far
            return str(error)
        if isinstance(objective, Stock) and script.data.layout.marked:
            return (
                "Trace_ELBO draws the sites that are marked for enumeration. pv.ELBO() sums them."
            )

        def loss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Array, Arrays]:
            return ready.script_loss(script, None, {}, args, kwargs)

        store = script.runtime.store
        return ScriptLoss(loss, store, frozenset(ready.trained(store)))
