"""A training step of the MLP workload: `fit` beside stock SVI, on the same programs.

784-400-50 with softplus, binary images, Adam, float32. Uses the GPU if there is one.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import in_turns, per_step

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

Runs = dict[str, Callable[[int], object]]
ROWS = 10_240


def ours(vae: pv.VAE, images: np.ndarray, batch: int) -> Callable[[int], object]:
    return lambda n: pv.fit(vae, images, steps=n, batch_size=batch, lr=1e-3, progress=False)


def on_pyro(images: np.ndarray, batch: int, hidden: int, latent: int) -> Runs:
    import pyro
    import pyro.distributions as dist
    import torch
    from torch import nn

    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = torch.tensor(images, device=device)

    def programs() -> tuple[Any, Any]:
        encoder = nn.Sequential(
            nn.Linear(784, hidden), nn.Softplus(), nn.Linear(hidden, 2 * latent)
        )
        decoder = nn.Sequential(nn.Linear(latent, hidden), nn.Softplus(), nn.Linear(hidden, 784))
        encoder, decoder = encoder.to(device), decoder.to(device)

        def model(y: torch.Tensor) -> None:
            pyro.module("decoder", decoder)
            with pyro.plate("data", len(y)):
                z = pyro.sample("z", dist.Normal(y.new_zeros(latent), y.new_ones(1)).to_event(1))
                pyro.sample("y", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=y)

        def guide(y: torch.Tensor) -> None:
            loc, log_scale = pyro.module("encoder", encoder)(y).chunk(2, -1)
            with pyro.plate("data", len(y)):
                pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))

        return model, guide

    svi = pyro.infer.SVI(*programs(), pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())

    def stock(steps: int) -> None:
        for rows in torch.randint(ROWS, (steps, batch), device=device):
            svi.step(data[rows])

    return {"Pyro SVI": stock, "fit, the same programs": ours(pv.VAE(*programs()), images, batch)}


def on_numpyro(images: np.ndarray, batch: int, hidden: int, latent: int) -> Runs:
    import jax
    import numpyro
    import numpyro.distributions as dist
    from jax.example_libraries import stax

    def network(outputs: int) -> Any:
        return stax.serial(stax.Dense(hidden), stax.Softplus, stax.Dense(outputs))

    def model(y: jax.Array) -> None:
        decoder = numpyro.module("decoder", network(784), (1, latent))
        with numpyro.plate("data", len(y)):
            z = numpyro.sample("z", dist.Normal().expand([latent]).to_event(1))
            numpyro.sample("y", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=y)

    def guide(y: jax.Array) -> None:
        out = numpyro.module("encoder", network(2 * latent), (1, 784))(y)
        with numpyro.plate("data", len(y)):
            scale = jax.numpy.exp(out[:, latent:])
            numpyro.sample("z", dist.Normal(out[:, :latent], scale).to_event(1))

    data, rng = jax.numpy.asarray(images), np.random.default_rng(0)
    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(1e-3), numpyro.infer.Trace_ELBO())
    start = svi.init(jax.random.key(0), data[:batch])

    @jax.jit
    def scan(state: Any, data: jax.Array, rows: jax.Array) -> Any:
        return jax.lax.scan(lambda state, row: svi.update(state, data[row]), state, rows)

    def stock(steps: int) -> None:
        jax.block_until_ready(scan(start, data, rng.integers(ROWS, size=(steps, batch))))

    own = pv.VAE(model, guide, backend="numpyro")
    return {"NumPyro's update in a scan": stock, "fit, the same programs": ours(own, images, batch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["pyro", "numpyro"])
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--hidden", type=int, default=400)
    parser.add_argument("--latent", type=int, default=50)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    images = (np.random.default_rng(0).random((ROWS, 784)) < 0.13).astype(np.float32)
    peers = {"pyro": on_pyro, "numpyro": on_numpyro}[args.backend]
    runs = peers(images, args.batch, args.hidden, args.latent)
    family = GaussianVAE(
        784, args.latent, hidden=args.hidden, activation="softplus", backend=args.backend
    )
    runs["fit, GaussianVAE"] = ours(family, images, args.batch)
    times = in_turns({name: per_step(run, args.steps) for name, run in runs.items()}, args.rounds)
    peer = next(iter(times.values()))
    for name, time in times.items():
        print(f"{name:28} {time:7.3f} ms a step {peer / time:6.2f}x")


if __name__ == "__main__":
    main()
