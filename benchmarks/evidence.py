"""The log evidence of 784-200-200-50 from 5,000 draws, beside Pyro's vectorized RenyiELBO.

The peer runs the same networks with no validation, at the best of several numbers of images a call.
"""

import argparse

import numpy as np
import pyro
import torch
from timing import in_turns, seconds

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=int, default=128)
parser.add_argument("--draws", type=int, default=5000)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

images = (np.random.default_rng(0).random((args.images, 784)) < 0.13).astype(np.float32)
vaes = {
    backend: GaussianVAE(784, 50, hidden=(200, 200), activation="tanh", backend=backend).to()
    for backend in ("pyro", "numpyro")
}
vae = vaes["pyro"]
data = vae.runtime.store.place(images)


def model(y):
    decoder = vae.ppl.module("decoder", vae.decoder)
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", pyro.distributions.Normal(y.new_zeros(50), 1.0).to_event(1))
        pyro.sample("y", pyro.distributions.Bernoulli(logits=decoder(z)).to_event(1), obs=y)


def stock(rows):
    elbo = pyro.infer.RenyiELBO(0, args.draws, max_plate_nesting=1, vectorize_particles=True)
    programs = vae.runtime.store.expose(model), vae.guide
    with torch.no_grad(), pyro.validation_enabled(False):
        return -sum(elbo.loss(*programs, y) for y in data.split(rows)) / len(data)


runs = {f"RenyiELBO, {rows} a call": lambda rows=rows: stock(rows) for rows in (1, 4)}
for name, ours in vaes.items():
    runs[f"evaluate, {name}"] = lambda ours=ours: pv.evaluate(
        ours, images, draws=args.draws, progress=False
    ).log_evidence.mean()
found = {name: run() for name, run in runs.items()}
times = in_turns({name: lambda run=run: seconds(run) for name, run in runs.items()}, args.rounds)
peer = min(time for name, time in times.items() if "Renyi" in name)
for name, time in times.items():
    print(
        f"{name:22}{1e3 * time / len(images):7.2f} ms an image{peer / time:6.2f}x{found[name]:9.2f}"
    )
