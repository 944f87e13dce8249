"""The steps of a user's own Pyro loop: stock ones at first, and then a trace of them."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ppl_vae.backends.protocol import Program
from ppl_vae.backends.pyro.form import Form
from ppl_vae.backends.pyro.params import Uncopied
from ppl_vae.backends.reachable import SCALARS, Watch
from ppl_vae.backends.stepper import Prepare
from ppl_vae.errors import EagerWarning

STOCK_STEPS = 8
MOST_FORMS, MOST_TRACES = 256, 16
MOST_RESTARTS = 64


@dataclass
class Seen:
    """What is known of the steps whose arguments have one form."""

    leaves: list[Any]
    """The arguments, with None for a tensor."""
    varying: set[int] = field(default_factory=set)
    """The places of floats that have changed, and so are inputs of the trace."""
    calm: int = 0
    watch: Watch | None = None
    form: Form | None = None
    refused: bool = False


class Stepper:
    """See `stepper.Stepper`."""

    def __init__(
        self, model: Program, guide: Program, optim: Any, loss: Any, prepare: Prepare
    ) -> None:
        self.stock, self.prepare = pyro.infer.SVI(model, guide, optim, loss), prepare
        # A VAE's programs hide what they wrap from a watch.
        self.sources = (
            model,
            guide,
            loss,
            *(getattr(p, "__wrapped__", None) for p in (model, guide)),
        )
        self.seen: dict[Hashable, Seen] = {}
        self.restarts = 0
        self.mode = "stock"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"seen": {}}

    def step(self, *args: Any, **kwargs: Any) -> float:
        leaves, structure = tree_flatten((args, kwargs))
        form = self.form_for(leaves, structure) if _plain_call(leaves) else None
        loss = form.step(leaves, self.stock.optim) if form else None
        self.mode = "stock" if form is None or loss is None else "traced"
        if loss is not None:
            return loss
        with Uncopied():
            return self.stock.step(*args, **kwargs)

    def form_for(self, leaves: list[Any], structure: Any) -> Form | None:
        key = (structure, pyro.infer.is_validation_enabled(), tuple(map(_form_of, leaves)))
        settings = [None if isinstance(x, Tensor) else x for x in leaves]
        seen = self.seen[key] = self.seen.pop(key, Seen(settings))  # the latest come last
        if len(self.seen) > MOST_FORMS:
            del self.seen[next(iter(self.seen))]
        if seen.refused:
            return None
        changed = {i for i, x in enumerate(settings) if type(x) is float and x != seen.leaves[i]}
        if not changed <= seen.varying:
            seen.varying, seen.form = seen.varying | changed, None
        if seen.form and (seen.form.watch.change() or seen.form.store.stale):
            seen.form, seen.calm, seen.watch = None, 0, None
        sources = (*self.sources, *(x for x in settings if not isinstance(x, SCALARS)))
        traces = sum(other.form is not None for other in self.seen.values()) if not seen.form else 0
        if seen.form is None and traces < MOST_TRACES and self.has_settled(seen, sources):
            seen.form = self.traced(sources, leaves, structure, seen.varying)
            seen.refused = seen.form is None or seen.form.traced.graph is None
        return seen.form

    def traced(
        self, sources: tuple[Any, ...], leaves: list[Any], structure: Any, varying: set[int]
    ) -> Form | None:
        try:
            args, kwargs = tree_unflatten(leaves, structure)
            script = self.prepare(args, kwargs, pyro.infer.is_validation_enabled())
            if not isinstance(script, str):
                return Form(script, sources, leaves, structure, varying)
        except Exception as error:  # stock steps have taken these programs so far
            script = f"{type(error).__name__}: {error}"
        warnings.warn(f"Taking stock steps: {script}", EagerWarning, stacklevel=6)
        return None

    def has_settled(self, seen: Seen, sources: tuple[Any, ...]) -> bool:
        """A trace freezes Python values, so it waits until they have stood still for a while."""
        change = seen.watch.change() if seen.watch else None
        if change or not seen.watch:
            seen.watch, seen.calm = Watch(sources), 0
        seen.calm += 1
        self.restarts = 0 if seen.calm > STOCK_STEPS else self.restarts + bool(change)
        if change and self.restarts == MOST_RESTARTS:
            warnings.warn(
                f"Taking stock steps while {change} keeps changing. Pass it to step as an "
                "argument, or keep it in a tensor.",
                EagerWarning,
                stacklevel=5,
            )
        return seen.calm > STOCK_STEPS


def _plain_call(leaves: list[Any]) -> bool:
    """An outer handler must see every site, and an argument may want a gradient."""
    dense = all(
        x.layout is torch.strided and not x.requires_grad for x in leaves if torch.is_tensor(x)
    )
    autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return dense and not (pyro.poutine.runtime._PYRO_STACK or autocast)


def _form_of(x: Any) -> object:
    if isinstance(x, Tensor):
        return x.shape, x.dtype, x.device
    if type(x) is float:
        return float
    return (type(x), x) if isinstance(x, SCALARS) else id(x)
