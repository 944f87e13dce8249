"""Seeding, vectorizing, compiling and analyzing jax functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend.core import jaxprs_in_params, set_current_trace, take_current_trace
from jax.interpreters.partial_eval import dce_jaxpr

from ppl_vae.backends.numpyro.options import HASTY, WIDE, where_known
from ppl_vae.backends.numpyro.rewrites import slow_in_a_loop
from ppl_vae.backends.protocol import Arrays, Usage

with jax.ensure_compile_time_eval(), take_current_trace() as _EAGER:
    pass


@contextmanager
def seeded(key: Any) -> Iterator[None]:
    """Seeded noise, and no validation: under jit it gives a silent -inf, not an error."""
    with (
        numpyro.handlers.block(),
        numpyro.handlers.seed(rng_seed=key),
        numpyro.validation_enabled(False),
    ):
        yield


@contextmanager
def outside_trace() -> Iterator[None]:
    with numpyro.handlers.block(), set_current_trace(_EAGER):
        yield


def _with_seed(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(seed: Any, *arrays: Any) -> Any:
        with seeded(jax.random.key(seed)), jax.default_matmul_precision("highest"):
            return fn(*arrays)

    return call


def compile(fn: Callable[..., Any], device: Any, hasty: bool = False) -> Callable[..., Any]:
    options = where_known(HASTY if hasty else WIDE, device)
    compiled = jax.jit(_with_seed(fn), compiler_options=options)

    def call(seed: int, *arrays: Any) -> Any:
        with jax.default_device(device):
            return compiled(np.uint32(seed), *arrays)

    return call


def sketch(fn: Callable[..., Any], device: Any, *arrays: Any) -> Any:
    results = []
    jax.eval_shape(lambda *args: results.append(_with_seed(fn)(*args)), np.uint32(0), *arrays)
    return results[0]


def vectorize(fn: Callable[[Any], Any], inputs: Any, count: int, noise: str) -> Any:
    def one(key: Any, x: Any) -> Any:
        with numpyro.handlers.seed(rng_seed=key):
            return fn(x)

    key = numpyro.prng_key()
    if count == 1:
        return jax.tree.map(lambda x: x[None], one(key, jax.tree.map(lambda x: x[0], inputs)))
    if noise == "same":
        return jax.vmap(one, in_axes=(None, 0), axis_size=count)(key, inputs)
    return jax.vmap(one)(jax.random.split(key, count), inputs)


def loop(times: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    key = numpyro.prng_key()

    def seeded_body(index: Any, state: Any) -> Any:
        with numpyro.handlers.seed(rng_seed=jax.random.fold_in(key, index)):
            return body(index, state)

    return jax.lax.fori_loop(0, times, seeded_body, state)


def scan(body: Callable[[Any, Any], Any], carry: Any, inputs: Any) -> Any:
    @jax.jit
    def seeded_body(carry: Any, keyed: Any) -> Any:
        with numpyro.handlers.seed(rng_seed=keyed[0]):
            return body(carry, keyed[1])

    keyed = jax.random.split(numpyro.prng_key(), len(inputs[0])), inputs
    traced = seeded_body.trace(carry, jax.tree.map(lambda x: x[0], keyed))
    unroll = slow_in_a_loop(traced.jaxpr.jaxpr, jax.default_backend())
    carry, outputs = jax.lax.scan(seeded_body, carry, keyed, unroll=unroll)
    return carry, jax.tree.map(lambda x: x.mean(0), outputs)


def contains(jaxpr: Any, *primitives: str) -> bool:
    return any(
        equation.primitive.name in primitives
        or any(contains(inner, *primitives) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def usage(fn: Callable[..., Any], device: Any, weights: Arrays, *arrays: Any) -> Usage:
    def of_list(values: list[Any], *rest: Any) -> Any:
        return _with_seed(fn)(np.uint32(0), dict(zip(weights, values, strict=True)), *rest)

    jaxpr = jax.make_jaxpr(of_list)(list(weights.values()), *arrays).jaxpr
    jaxpr, needed = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    used = frozenset(name for name, flag in zip(weights, needed, strict=False) if flag)
    return Usage(used, contains(jaxpr, "random_bits", "random_gamma"))
