"""Pyro's own ELBO objects, as losses for `fit`."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_vae.backends.protocol import Arrays, StockELBO, Weighting
from ppl_vae.backends.reachable import switched


def describe(candidate: Any) -> StockELBO | None:
    if not isinstance(candidate, pyro.infer.ELBO):
        return None
    return StockELBO(
        lineage=tuple(cls.__name__ for cls in type(candidate).__mro__),
        particles=candidate.num_particles,
        has_score_term=not isinstance(
            candidate, pyro.infer.TraceMeanField_ELBO | pyro.infer.TraceTailAdaptive_ELBO
        ),
        plain=type(candidate) in (pyro.infer.Trace_ELBO, pyro.infer.JitTrace_ELBO),
    )


class _Weigh(Messenger):
    def __init__(self, weighting: Weighting) -> None:
        super().__init__()
        self.weighting = weighting

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        plate, outside = self.weighting
        if not (site_is_subsample(msg) or any(f.name in plate for f in msg["cond_indep_stack"])):
            msg["scale"] = msg["scale"] * outside


def loss(
    elbo: Any,
    model: Callable[[], Any],
    guide: Callable[[], Any],
    weights: Arrays,
    weighting: Weighting,
) -> Tensor:
    """`loss_and_grads` is the one method that all of them have; turn its result into a graph."""
    weigh = _Weigh(weighting)
    with (
        switched(((weight, "grad", None) for weight in weights.values()), setattr),
        pyro.get_param_store().scope(),
    ):
        value = elbo.loss_and_grads(weigh(model), weigh(guide))
        linear = sum((x * x.grad).sum() for x in weights.values() if x.grad is not None)
    linear = torch.as_tensor(linear)
    return linear - linear.detach() + float(value)
