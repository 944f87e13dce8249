"""NumPyro's own ELBO objects, as losses for `fit`."""

from collections.abc import Callable
from typing import Any

import numpyro
from jax import Array
from numpyro.infer import ELBO, Trace_ELBO
from numpyro.primitives import Messenger

from ppl_vae.backends.protocol import StockELBO, Weighting


def describe(candidate: Any) -> StockELBO | None:
    if not isinstance(candidate, ELBO):
        return None
    return StockELBO(
        lineage=tuple(cls.__name__ for cls in type(candidate).__mro__),
        particles=candidate.num_particles,
        has_score_term=candidate.can_infer_discrete,
        plain=type(candidate) is Trace_ELBO and not candidate.multi_sample_guide,
    )


class _Weigh(Messenger):
    def __init__(self, fn: Callable[[], Any], weighting: Weighting) -> None:
        super().__init__(fn)
        self.weighting = weighting

    def process_message(self, msg: dict[str, Any]) -> None:
        plate, outside = self.weighting
        if msg["type"] == "sample" and not any(f.name in plate for f in msg["cond_indep_stack"]):
            numpyro.handlers.scale(scale=outside).process_message(msg)


def loss(
    elbo: Any, model: Callable[[], Any], guide: Callable[[], Any], weighting: Weighting
) -> Array:
    key = numpyro.prng_key()
    with numpyro.handlers.block():
        return elbo.loss(key, {}, _Weigh(model, weighting), _Weigh(guide, weighting))
