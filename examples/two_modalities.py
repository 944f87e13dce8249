"""A VAE of two modalities in plain Pyro, of which the second is often absent.

Its guide is a product of experts (Wu and Goodman 2018): the prior, and one for each modality.
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import nn

import ppl_vae as pv

LATENT, READINGS, TAGS, NOISE = 2, 4, 8, 0.5
TO_READINGS, TO_TAGS = np.split(np.random.default_rng(0).normal(size=(LATENT, 12)), [READINGS], 1)


def records(n, seed=0, tagged=0.5):
    """Real readings, binary tags, and whether each record has tags. Absent ones are 0."""
    rng = np.random.default_rng(seed)
    z, has_tags = rng.normal(size=(n, LATENT)), rng.random(n) < tagged
    tags = rng.logistic(size=(n, TAGS)) < 3 * z @ TO_TAGS
    return rng.normal(z @ TO_READINGS, NOISE), 1.0 * tags * has_tags[:, None], has_tags


class TwoModalities(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoders = nn.ModuleList(nn.Linear(LATENT, size) for size in (READINGS, TAGS))
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(size, 32), nn.Tanh(), nn.Linear(32, 2 * LATENT))
            for size in (READINGS, TAGS)
        )

    def model(self, readings, tags, has_tags):
        to_readings, to_tags = pyro.module("decoders", self.decoders)
        with pyro.plate("records", len(readings)):
            z = pyro.sample("z", dist.Normal(readings.new_zeros(LATENT), 1).to_event(1))
            pyro.sample("readings", dist.Normal(to_readings(z), NOISE).to_event(1), obs=readings)
            tagging = dist.Bernoulli(logits=to_tags(z)).to_event(1)
            pyro.sample("tags", tagging.mask(has_tags), obs=tags)

    def guide(self, readings, tags, has_tags):
        experts = pyro.module("experts", self.experts)
        precision, pull = 1.0, 0.0  # the prior's
        for expert, x, present in (experts[0], readings, 1), (experts[1], tags, has_tags[:, None]):
            loc, log_precision = expert(x).chunk(2, -1)
            weight = log_precision.exp() * present
            precision, pull = precision + weight, pull + weight * loc
        with pyro.plate("records", len(readings)):
            pyro.sample("z", dist.Normal(pull / precision, precision.rsqrt()).to_event(1))


def tags_right(vae, readings, tags):
    """The share of tags that are guessed right from the readings alone."""
    _, chances = vae.impute((readings, 0 * tags, np.zeros(len(tags), bool)), draws=200)
    return np.mean(chances.round() == tags)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    train, test, whole = records(4000), records(50, seed=1), records(500, seed=2, tagged=1)
    for objective in (pv.ELBO(), pv.EMVAE(5, wake=0.5)):
        torch.manual_seed(0)
        programs = TwoModalities()
        vae = pv.VAE(programs.model, programs.guide, backend="pyro")
        pv.fit(vae, train, objective, steps=200 if quick else 1500, lr=0.03, schedule="cosine")
        right = tags_right(vae, *whole[:2])
        print(f"{type(objective).__name__} guesses {right:.0%} of the absent tags.")
        print(pv.evaluate(vae, test, draws=100) if quick else pv.diagnose(vae, test))
    print("New readings and tags:", *vae.generate(3, like=whole), sep="\n")
