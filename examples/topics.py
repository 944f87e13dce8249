"""A topic model in plain NumPyro, on documents of different lengths.

The model is ProdLDA (Srivastava and Sutton 2017), here with a standard Normal prior.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.example_libraries import stax

import ppl_vae as pv

TOPICS, WORDS, LONGEST = 3, 18, 60
TRUE_TOPICS = 5.0 * np.eye(TOPICS).repeat(WORDS // TOPICS, axis=1)  # each favors six words


def documents(n, seed=0):
    rng = np.random.default_rng(seed)
    shares = np.exp(rng.normal(size=(n, TOPICS)))
    chances = np.exp(shares / shares.sum(-1, keepdims=True) @ TRUE_TOPICS)
    lengths = rng.integers(10, LONGEST + 1, n)
    return rng.multinomial(lengths, chances / chances.sum(-1, keepdims=True)), lengths


# The lengths are an argument of their own, so that dreams and new documents can keep them.
def model(counts, lengths):
    topics = numpyro.param("topics", lambda key: jax.random.normal(key, (TOPICS, WORDS)))
    with numpyro.plate("documents", len(counts)):
        z = numpyro.sample("z", dist.Normal().expand([TOPICS]).to_event(1))
        logits = jax.nn.softmax(z) @ topics
        words = dist.Multinomial(lengths, logits=logits, total_count_max=LONGEST)
        numpyro.sample("counts", words, obs=counts)


def guide(counts, lengths):
    net = stax.serial(stax.Dense(32), stax.Tanh, stax.Dense(2 * TOPICS))
    encoder = numpyro.module("encoder", net, (1, WORDS))
    loc, scale = jnp.split(encoder(jnp.log1p(counts)), 2, -1)
    with numpyro.plate("documents", len(counts)):
        numpyro.sample("z", dist.Normal(loc, jax.nn.softplus(scale)).to_event(1))


def top_words(vae):
    ranked = np.argsort(vae.params["topics"], axis=1)
    return sorted(np.sort(ranked[:, -WORDS // TOPICS :]).tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    train, test = documents(2000), documents(50, seed=1)
    objectives = [pv.ELBO(), pv.EMVAE(5, wake=0.5)]
    for objective in objectives[1:] if quick else objectives:
        vae = pv.VAE(model, guide, backend="numpyro")
        pv.fit(vae, train, objective, steps=150 if quick else 2000, lr=0.03, schedule="cosine")
        print(type(objective).__name__, "finds the topics", top_words(vae))
        print(pv.evaluate(vae, test, draws=100) if quick else pv.diagnose(vae, test))
    new = vae.generate(3, like=test)
    print(f"New documents of {test[1][:3]} words:", new, sep="\n")
