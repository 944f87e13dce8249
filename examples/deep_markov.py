"""A deep Markov model in plain Pyro, on sequences of different lengths.

The model and its guide follow Krishnan, Shalit and Sontag (2017). The data is linear and Gaussian,
so a Kalman filter gives the score to aim for.
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import multivariate_normal
from torch import nn

import ppl_vae as pv

STEPS, STATE, SEEN, HIDDEN = 5, 2, 3, 16
TURN = np.array([[0.8, -0.5], [0.5, 0.8]])
VIEW = np.array([[1.0, 0.0], [0.0, 1.0], [0.7, -0.7]])
DRIFT, NOISE = 0.4, 0.5


def sequences(n, seed=0):
    """Sequences padded with zeros, and their lengths."""
    rng = np.random.default_rng(seed)
    z = [rng.normal(size=(n, STATE))]
    while len(z) < STEPS:
        z.append(rng.normal(z[-1] @ TURN.T, DRIFT))
    y, lengths = rng.normal(np.stack(z, 1) @ VIEW.T, NOISE), rng.integers(2, STEPS + 1, n)
    return y * (np.arange(STEPS) < lengths[:, None])[..., None], lengths


def kalman(y, length):
    """log p(y) of one sequence under the true system."""
    mean, cov, total = np.zeros(STATE), np.eye(STATE), 0.0
    for seen in y[:length]:
        spread = VIEW @ cov @ VIEW.T + NOISE**2 * np.eye(SEEN)
        total += multivariate_normal.logpdf(seen, VIEW @ mean, spread)
        gain = cov @ VIEW.T @ np.linalg.inv(spread)
        mean, cov = mean + gain @ (seen - VIEW @ mean), cov - gain @ VIEW @ cov
        mean, cov = TURN @ mean, TURN @ cov @ TURN.T + DRIFT**2 * np.eye(STATE)
    return total


class Gaussian(nn.Module):
    """A Normal whose mean and scale a small network computes."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 2 * outputs)
        )

    def forward(self, x):
        loc, scale = self.net(x).chunk(2, -1)
        return dist.Normal(loc, nn.functional.softplus(scale)).to_event(1)


class DeepMarkov(nn.Module):
    def __init__(self):
        super().__init__()
        self.transition, self.emission = Gaussian(STATE, STATE), Gaussian(STATE, SEEN)
        self.reader = nn.RNN(SEEN + 1, HIDDEN, batch_first=True)
        self.combiner = Gaussian(STATE + HIDDEN, STATE)

    def model(self, y, lengths):
        pyro.module("transition", self.transition)
        pyro.module("emission", self.emission)
        prior = dist.Normal(y.new_zeros(STATE), 1).to_event(1)
        with pyro.plate("sequences", len(y)):
            for t in range(STEPS):
                with pyro.poutine.mask(mask=t < lengths):
                    z = pyro.sample(f"z_{t}", prior)
                    pyro.sample(f"y_{t}", self.emission(z), obs=y[:, t])
                prior = self.transition(z)

    def guide(self, y, lengths):
        pyro.module("reader", self.reader)
        pyro.module("combiner", self.combiner)
        real = (torch.arange(STEPS, device=y.device) < lengths[:, None])[..., None]
        # Read backwards: given the state before it, a state depends only on what is yet to come.
        future = self.reader(torch.cat([y * real, real], -1).flip(1))[0].flip(1)
        z = y.new_zeros(len(y), STATE)
        with pyro.plate("sequences", len(y)):
            for t in range(STEPS):
                with pyro.poutine.mask(mask=t < lengths):
                    z = pyro.sample(f"z_{t}", self.combiner(torch.cat([z, future[:, t]], -1)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    train, test = sequences(4000), sequences(50, seed=1)
    print(f"The true system scores {np.mean(list(map(kalman, *test))):.2f} nats.")
    objectives = [pv.ELBO(), pv.EMVAE(5, wake=0.5)]
    for objective in objectives[1:] if quick else objectives:
        torch.manual_seed(0)
        programs = DeepMarkov()
        vae = pv.VAE(programs.model, programs.guide, backend="pyro")
        pv.fit(vae, train, objective, steps=70 if quick else 1000, lr=0.02, schedule="cosine")
        print(type(objective).__name__)
        print(pv.evaluate(vae, test, draws=100) if quick else pv.diagnose(vae, test))
    print("A new sequence:", vae.generate(1, like=test)[0, : test[1][0]], sep="\n")
