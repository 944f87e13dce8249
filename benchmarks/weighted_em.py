"""A weighted EM step beside Pyro's ReweightedWakeSleep, with 10 particles and batch 256.

784-200-200-50 with tanh. Pyro's sleep phase cannot take this guide, so the peer runs its wake
phases alone, which is the work of `wake=1`; at `wake=0.5` ours also dreams.
Uses the GPU if there is one.
"""

import argparse
import itertools

import numpy as np
import pyro
import torch
from timing import in_turns, per_step

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

images = (np.random.default_rng(0).random((2560, 784)) < 0.13).astype(np.float32)
device = "cuda" if torch.cuda.is_available() else "cpu"
data = torch.tensor(images, device=device)


def layers(*widths):
    pairs = [(torch.nn.Linear(a, b), torch.nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return torch.nn.Sequential(*[layer for pair in pairs for layer in pair][:-1]).to(device)


encoder, decoder, dist = layers(784, 200, 200, 100), layers(50, 200, 200, 784), pyro.distributions


def model(y):
    pyro.module("decoder", decoder)
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Normal(y.new_zeros(50), y.new_ones(1)).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=y)


def guide(y):
    loc, raw = pyro.module("encoder", encoder)(y).chunk(2, -1)
    with pyro.plate("data", len(y)):
        pyro.sample("z", dist.Normal(loc, torch.nn.functional.softplus(raw)).to_event(1))


loss = pyro.infer.ReweightedWakeSleep(10, vectorize_particles=True, max_plate_nesting=1)
svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), loss)


def stock(steps):
    with pyro.validation_enabled(False):
        for rows in torch.randint(len(data), (steps, 256), device=device):
            svi.step(data[rows])


def ours(backend, wake):
    vae = GaussianVAE(784, 50, hidden=(200, 200), activation="tanh", backend=backend)
    options = {"batch_size": 256, "lr": 1e-3, "progress": False}
    return lambda steps: pv.fit(vae, images, pv.EMVAE(10, wake=wake), steps=steps, **options)


runs = {"ReweightedWakeSleep": stock}
for backend, wake in itertools.product(["pyro", "numpyro"], [1, 0.5]):
    runs[f"{backend}, wake={wake}"] = ours(backend, wake)
times = in_turns({name: per_step(run, args.steps) for name, run in runs.items()}, args.rounds)
for name, time in times.items():
    print(f"{name:22} {time:7.2f} ms a step {times['ReweightedWakeSleep'] / time:6.2f}x")
