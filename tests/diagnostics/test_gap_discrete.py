"""Discrete and mixed latents against brute force."""

import functools
import itertools

import numpy as np
import pytest
from known_posteriors import diagnose, param, scalar_vae
from scipy import optimize, stats
from scipy.special import log_expit, log_softmax, logsumexp, softmax

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.diagnostics import reference_posterior

RNG = np.random.default_rng(0)
DECODER, CENTERS = RNG.normal(size=(3, 4)), RNG.normal(size=(3, 4))
TO_BITS, TO_CLASS = 0.3 * RNG.normal(size=(2, 4, 3))
Y = RNG.normal(size=(5, 4)).astype(np.float32)
STATES = np.array(list(itertools.product(range(3), *[range(2)] * 3)))
CLASS, BITS = STATES[:, 0], STATES[:, 1:]
MEANS = BITS @ DECODER + CENTERS[CLASS]
JOINT = stats.norm(MEANS[:, None], 1).logpdf(Y).sum(axis=-1) - np.log(24)
"""(states, examples)"""


@functools.cache
def bits_and_class(backend):
    ppl = get_backend(backend)
    dist, xp = ppl.dist, ppl.xp

    def model(y):
        decoder, centers = param(ppl, "decoder", DECODER), param(ppl, "centers", CENTERS)
        with ppl.plate("data", y.shape[0]):
            label = ppl.sample("class", dist.Categorical(logits=xp.zeros(3)))
            bits = ppl.sample("bits", dist.Bernoulli(logits=xp.zeros(3)).to_event(1))
            ppl.sample("y", dist.Normal(bits @ decoder + centers[label], 1.0).to_event(1), obs=y)

    def guide(y):
        to_bits, to_class = param(ppl, "to_bits", TO_BITS), param(ppl, "to_class", TO_CLASS)
        with ppl.plate("data", y.shape[0]):
            ppl.sample("bits", dist.Bernoulli(logits=y @ to_bits).to_event(1))
            ppl.sample("class", dist.Categorical(logits=y @ to_class))

    return pv.VAE(model, guide, backend)


def elbo(logits, example):
    log_q = log_softmax(logits[3:])[CLASS] + log_expit((2 * BITS - 1) * logits[:3]).sum(axis=1)
    return np.exp(log_q) @ (JOINT[:, example] - log_q)


def test_listing_matches_brute_force_in_the_gap_and_its_parts(backend):
    report = diagnose(bits_and_class(backend), Y, checks=["split", "reference"])
    starts = np.concatenate([Y @ TO_BITS, Y @ TO_CLASS], axis=1)
    elbos = np.array([elbo(logits, i) for i, logits in enumerate(starts)])
    best = [-optimize.minimize(lambda x, i=i: -elbo(x, i), x).fun for i, x in enumerate(starts)]
    assert report.method == "exact" and "all 24 states" in repr(report)
    np.testing.assert_allclose(report.gap, logsumexp(JOINT, axis=0) - elbos, atol=1e-4)
    np.testing.assert_array_equal(report.gap_error, 0)
    np.testing.assert_allclose(report.amortization_gap, best - elbos, atol=0.03)
    drawn = report.reference.latents["bits"].mean(axis=(0, 1))
    np.testing.assert_allclose(drawn, softmax(JOINT, axis=0).T @ BITS, atol=0.05)


def test_the_split_of_hundreds_of_bits_is_not_lost_in_the_gradients_noise():
    """The bits are independent, so the whole gap is amortization."""
    vae = scalar_vae(
        "pyro",
        lambda ppl: ppl.dist.Bernoulli(logits=ppl.xp.zeros(300)).to_event(1),
        lambda ppl, y: ppl.dist.Bernoulli(logits=0.6 * (y - 0.5)).to_event(1),
        lambda ppl, z: ppl.dist.Normal(z, 1.0).to_event(1),
    )
    y = np.random.default_rng(0).normal(0.5, 1, (2, 300)).astype(np.float32)
    report = diagnose(vae, y, method="importance", checks=["split"])
    evidence = np.log(stats.norm([[[0]], [[1]]]).pdf(y).mean(axis=0)).sum(axis=1)
    q, posterior = (stats.logistic.cdf(slope * (y - 0.5)) for slope in (0.6, 1))
    gap = stats.entropy([q, 1 - q], [posterior, 1 - posterior]).sum(axis=1)
    assert gap.min() > 4
    np.testing.assert_allclose(evidence - report.elbo, gap, atol=0.25)
    np.testing.assert_allclose(report.refined.elbo, evidence, atol=0.05)


def test_annealing_by_gibbs_moves_matches_brute_force(backend):
    vae = bits_and_class(backend)
    report = diagnose(vae, Y, method="annealed", checks=(), temperatures=100, chains=127)
    np.testing.assert_allclose(report.log_evidence, logsumexp(JOINT, axis=0), atol=0.05)


def test_chains_over_a_class_and_a_real_latent_match_brute_force(ppl, backend):
    dist, xp, centers = ppl.dist, ppl.xp, np.array([-1.0, 0.5, 2.0])

    def model(y):
        table = param(ppl, "centers", centers)
        with ppl.plate("data", y.shape[0]):
            label = ppl.sample("class", dist.Categorical(logits=xp.zeros(3)))
            ppl.sample(
                "y", dist.Normal(ppl.sample("z", dist.Normal(table[label], 1.0)), 1.0), obs=y
            )

    def guide(y):
        with ppl.plate("data", y.shape[0]):
            ppl.sample("z", dist.Normal(y, 1.0))
            ppl.sample("class", dist.Categorical(logits=xp.zeros(3)))

    y = np.array([-1.5, 0.3, 2.5], np.float32)
    found = reference_posterior(pv.VAE(model, guide, backend), y, chains=16, progress=False)
    shares = softmax(stats.norm(centers, 2**0.5).logpdf(y[:, None]), axis=1)
    assert found.converged.all() and found.method == "HMC and Gibbs moves"
    for index in range(len(y)):
        draws = found.usable(index)
        counted = np.bincount(draws["class"], minlength=3) / len(draws["class"])
        np.testing.assert_allclose(counted, shares[index], atol=0.04)
        assert draws["z"].mean() == pytest.approx(
            (y[index] + shares[index] @ centers) / 2, abs=0.07
        )
