"""The steps of a user's own Pyro loop: stock ones at first, and then a trace of them."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from pyro.util import warn_if_nan
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ppl_vae.backends.protocol import Arrays, Program
from ppl_vae.backends.pyro.optimizers import step_together
from ppl_vae.backends.pyro.replay import Replayed
from ppl_vae.backends.pyro.traced import Traced, apart
from ppl_vae.backends.reachable import SCALARS, Watch
from ppl_vae.backends.stepper import Prepare, ScriptLoss
from ppl_vae.errors import EagerWarning

STOCK_STEPS = 8
STEPS_BETWEEN_CHECKS = 256
MOST_FORMS, MOST_TRACES = 256, 16
MOST_RESTARTS = 64


class Form:
    """The trace for arguments of one form, with all that must stay as it is for it to hold."""

    def __init__(
        self, script: ScriptLoss, sources: tuple[Any, ...], leaves: list[Any], structure: Any,
        varying: Iterable[int],
    ) -> None:  # fmt: skip
        self.store: Any = script.store
        self.trained, self.steps = script.trained & self.store.sites.used.keys(), 0
        self.places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) or i in varying]
        fixed = [None if i in self.places else x for i, x in enumerate(leaves)]

        def gradient(weights: Arrays, buffers: Arrays, given: list[Tensor]) -> Any:
            inputs = dict(enumerate(fixed)) | dict(zip(self.places, given, strict=True))
            with torch.enable_grad():
                loss, buffers = script.loss(*tree_unflatten(inputs.values(), structure))
                found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
            gradients = {n: x for n, x in zip(weights, found, strict=True) if x is not None}
            return {"loss": loss.detach()}, gradients, buffers

        self.traced = Traced(gradient, sources, self.store.device)
        self.call: Callable[..., Any] = self.traced
        inputs = self.inputs(leaves)
        self.traced.repeatably(self.traced.trace, *inputs[:2], list(map(apart, inputs[2])))
        self.traced.confirm(*inputs)
        self.capture(inputs)
        self.watch = Watch(sources)

    def inputs(self, leaves: list[Any]) -> tuple[Arrays, Arrays, list[Tensor]]:
        given = [leaves[place] for place in self.places]
        store = self.store
        given = [x if isinstance(x, Tensor) else store.place(torch.tensor(x)) for x in given]
        return store.weights, store.buffers, [x.contiguous() for x in given]

    def capture(self, inputs: tuple[Arrays, Arrays, list[Tensor]]) -> None:
        held, structure = tree_flatten((*inputs[:2], [x.clone() for x in inputs[2]]))
        if not (self.traced.graph and all(x.is_cuda for x in held)):
            return

        def flat(*leaves: Tensor) -> Any:
            return self.traced(*tree_unflatten(leaves, structure))

        try:
            replayed = self.traced.repeatably(Replayed, flat, [x.detach() for x in held])
            self.call = lambda *inputs: replayed(*(x.detach() for x in tree_flatten(inputs)[0]))
        except RuntimeError as error:  # some kernels read the host
            reason = str(error).partition("\n")[0]
            warnings.warn(f"Running without a CUDA graph: {reason}.", EagerWarning, stacklevel=2)

    def step(self, leaves: list[Any], optim: Any) -> float | None:
        """The loss, or None if the trace has proved wrong and nothing was done."""
        inputs, self.steps = self.inputs(leaves), self.steps + 1
        if self.steps % STEPS_BETWEEN_CHECKS == 0 and self.traced.confirm(*inputs):
            due = self.traced.repays_fusing(self.steps)
            if due and not self.traced.repays_fusing(self.steps - STEPS_BETWEEN_CHECKS):
                self.traced.fuse(*inputs)
                self.capture(inputs)
        if self.traced.graph is None:
            return None
        loss, gradients, buffers = self.call(*inputs)
        self.store.assign(buffers)
        weights, ours = inputs[0], {}
        for name, gradient in gradients.items():
            weight = weights[name]
            gradient = gradient if weight.grad is None else weight.grad + gradient
            if name in self.trained:
                ours[weight] = gradient
            else:  # for an optimizer of the script's own
                weight.grad = gradient.clone()
        step_together(optim, ours)
        value = loss["loss"].item()
        warn_if_nan(value, "loss")
        return value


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
        self.sources = (model, guide, *(getattr(p, "__wrapped__", None) for p in (model, guide)))
        self.seen: dict[Hashable, Seen] = {}
        self.restarts = 0
        self.mode = "stock"

    def step(self, *args: Any, **kwargs: Any) -> float:
        leaves, structure = tree_flatten((args, kwargs))
        form = self.form_for(leaves, structure) if _plain_call(leaves) else None
        loss = form.step(leaves, self.stock.optim) if form else None
        self.mode = "stock" if form is None or loss is None else "traced"
        return self.stock.step(*args, **kwargs) if loss is None else loss

    def form_for(self, leaves: list[Any], structure: Any) -> Form | None:
        key = (structure, tuple(map(_form_of, leaves)))
        settings = [None if isinstance(x, Tensor) else x for x in leaves]
        seen = self.seen[key] = self.seen.pop(key, None) or Seen(settings)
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
            script = self.prepare(*tree_unflatten(leaves, structure))
            if isinstance(script, str):
                warnings.warn(f"Taking stock steps: {script}", EagerWarning, stacklevel=4)
            else:
                seen.form = Form(script, sources, leaves, structure, seen.varying)
            seen.refused = seen.form is None or seen.form.traced.graph is None
        return seen.form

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


def _form_of(x: Any) -> Hashable:
    if isinstance(x, Tensor):
        return x.shape, x.dtype, x.device
    if type(x) is float:
        return float
    return (type(x), x) if isinstance(x, SCALARS) else id(x)
