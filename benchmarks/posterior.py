"""The reference posterior beside stock NUTS, on the CPU, for each example and at equal ESS.

The VAE is 784-200-200-50 with tanh. Everyone runs 4 chains of 200 + 200 draws for each example,
and is timed with the warm-up and without compilation. The peers get a bare decoder and the
encoder's draws to start from. The ESS is ArviZ's, for the worst unit of the median example.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import trained
from arviz_stats.base import array_stats

from ppl_vae.diagnostics import reference_posterior

CHAINS = 4
Sampler = Callable[[np.ndarray], np.ndarray]
"""Images to draws of shape (chains, draws, examples, 50)."""

args = trained.parser(__doc__).parse_args()
DRAWS = 40 if args.quick else 200
vaes = {backend: trained.vae(args, "deep", backend).to("cpu") for backend in ("pyro", "numpyro")}
params = vaes["pyro"].ppl.to_numpy(vaes["pyro"].params)
LAYERS = [[params[f"decoder.layers.{i}.{key}"] for key in ("weight", "bias")] for i in range(3)]


def decode(layers: Any, tanh: Any, z: Any) -> Any:
    for weight, bias in layers[:-1]:
        z = tanh(z @ weight + bias)
    return z @ layers[-1][0] + layers[-1][1]


def starts(images: np.ndarray) -> np.ndarray:
    return np.stack([vaes["pyro"].encode(images, seed=chain) for chain in range(CHAINS)])


def ours(backend: str) -> Sampler:
    settings = {"chains": CHAINS, "warmup": DRAWS, "draws": DRAWS, "progress": False}
    return lambda images: reference_posterior(vaes[backend], images, **settings).latents["z"]


def pyro_nuts(jit: bool) -> Sampler:
    import pyro
    import pyro.distributions as dist
    import torch

    layers = [[torch.tensor(x) for x in layer] for layer in LAYERS]
    pyro.set_rng_seed(0)

    def model(y: torch.Tensor) -> None:
        z = pyro.sample("z", dist.Normal(torch.zeros(50), 1.0).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=decode(layers, torch.tanh, z)).to_event(1), obs=y)

    def chain(image: np.ndarray, start: np.ndarray) -> np.ndarray:
        kernel = pyro.infer.NUTS(model, jit_compile=jit, ignore_jit_warnings=True)
        first = {"z": torch.tensor(start)}
        mcmc = pyro.infer.MCMC(kernel, DRAWS, DRAWS, initial_params=first, disable_progbar=True)
        mcmc.run(torch.tensor(image.ravel()))
        return mcmc.get_samples()["z"].numpy()

    return lambda images: np.array(
        [np.stack(list(map(chain, images, row)), axis=1) for row in starts(images)]
    )


def numpyro_nuts() -> Sampler:
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    def model(y: jax.Array) -> None:
        z = numpyro.sample("z", dist.Normal(jnp.zeros(50), 1.0).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=decode(LAYERS, jnp.tanh, z)).to_event(1), obs=y)

    @jax.jit
    @jax.vmap
    def chain(key: jax.Array, image: jax.Array, start: jax.Array) -> jax.Array:
        kernel = numpyro.infer.NUTS(model)
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=DRAWS, num_samples=DRAWS, progress_bar=False)
        mcmc.run(key, image.ravel(), init_params={"z": start})
        return mcmc.get_samples()["z"]

    def sample(images: np.ndarray) -> np.ndarray:
        keys = jax.random.split(jax.random.key(0), CHAINS * len(images))
        draws = chain(keys, np.tile(images, (CHAINS, 1, 1)), np.concatenate(starts(images)))
        return np.asarray(draws).reshape(CHAINS, len(images), DRAWS, -1).swapaxes(1, 2)

    return sample


def measure(name: str, sampler: Sampler, examples: int, compiles: bool) -> np.ndarray:
    """Milliseconds for 100 effective draws of one example, in the bulk and in the tails."""
    images = trained.test_images(args, examples)
    if compiles:
        sampler(images)
    started = time.perf_counter()
    draws = sampler(images)
    each = 1e3 * (time.perf_counter() - started) / examples
    axes = {"chain_axis": 0, "draw_axis": 1}
    bulk = array_stats.ess(draws, **axes)
    tail = array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes)
    ess = np.array([np.median(x.min(axis=-1)) for x in (bulk, tail)])
    print(f"{name:26}{examples:3} examples, {each:.0f} ms each, bulk and tail ESS {ess.round()}")
    return 100 * each / ess


many, few = (4, 1) if args.quick else (64, 2)
library = {f"ours on {name}": measure(f"ours on {name}", ours(name), many, True) for name in vaes}
peers = {
    name: measure(name, *setting)
    for name, setting in {
        "NumPyro NUTS, vectorized": (numpyro_nuts(), many, True),
        "Pyro NUTS": (pyro_nuts(jit=False), few, False),
        "Pyro NUTS, jit_compile": (pyro_nuts(jit=True), few, False),
    }.items()
}
for name, cost in library.items():
    for peer, theirs in peers.items():
        bulk, tail = theirs / cost
        print(f"{name} is {bulk:.1f}x (bulk) and {tail:.1f}x (tail) as fast as {peer}")
