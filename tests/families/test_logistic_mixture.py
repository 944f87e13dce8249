"""The discretized logistic mixture against SciPy, and against its own draws."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from support import computed, f32

import ppl_vae as pv
from ppl_vae import models
from ppl_vae.likelihoods import LogisticMixture, get_likelihood
from ppl_vae.likelihoods.logistic import DiscretizedLogistic

LEVELS = np.arange(256)


def pmf(loc, scale):
    """(..., 256)"""
    edges = np.r_[-np.inf, LEVELS[:-1] + 0.5, np.inf]
    return np.diff(stats.logistic.cdf(edges, loc[..., None], scale[..., None]))


def test_grey_values_follow_scipy_even_at_extremes(ppl):
    rng = np.random.default_rng(0)
    logits, loc = f32(rng.normal(size=(6, 3))), f32(rng.uniform(-40, 300, (6, 3)))
    log_scale = f32(np.linspace(-2.1, 8.8, 18).reshape(6, 3))

    def facts(*parameters):
        mixture = ppl.distribution(DiscretizedLogistic(ppl, *parameters))
        with ppl.plate("draws", 20_000, dim=-2):
            draws = ppl.sample("y", mixture)
        return mixture.log_prob(ppl.xp.arange(256)[:, None]), draws, mixture.mean

    log_prob, draws, mean = computed(ppl, facts, logits, loc, log_scale)
    exact = np.einsum("nk,nkv->vn", softmax(logits, 1), pmf(loc, np.exp(np.float64(log_scale))))
    np.testing.assert_allclose(np.exp(log_prob), exact, rtol=2e-4, atol=1e-12)
    assert np.isfinite(log_prob).all() and log_prob.min() < -100
    assert np.abs((draws[:, None] <= LEVELS[:, None]).mean(0) - exact.cumsum(0)).max() < 0.015
    np.testing.assert_allclose(mean, LEVELS @ exact, atol=0.5)


def test_a_pixel_couples_its_channels(ppl):
    rng = np.random.default_rng(1)
    logits, loc = f32(rng.normal(size=2)), f32(rng.uniform(0, 255, (3, 2)))
    scale, links = f32(rng.uniform(3, 20, (3, 2))), f32(rng.uniform(-1, 1, (3, 2)))

    def facts(*parameters):
        mixture = ppl.distribution(DiscretizedLogistic(ppl, *parameters))
        with ppl.plate("draws", 20_000):
            draws = ppl.sample("y", mixture)
        return draws, mixture.log_prob(draws[:50])

    draws, log_prob = computed(ppl, facts, logits, loc, np.log(scale), links)
    moved = (LEVELS - 127.5)[:, None]
    red = softmax(logits)[:, None] * pmf(loc[0], scale[0])
    green = pmf(loc[1] + links[0] * moved, scale[1])
    for (r, g, b), ours in zip(draws.astype(int), log_prob, strict=False):
        blue = pmf(loc[2] + links[1] * moved[r] + links[2] * moved[g], scale[2])
        assert ours == pytest.approx(np.log(red[:, r] * green[r, :, g] @ blue[:, b]), abs=1e-3)
    joint = np.einsum("kr,rkg->rg", red, green)
    assert np.mean(draws[:, 0] * draws[:, 1]) == pytest.approx(LEVELS @ joint @ LEVELS, rel=0.02)


@pytest.mark.parametrize(
    "family, options",
    [
        (models.GaussianVAE, {"latent": 1, "hidden": 4, "network": "conv"}),
        (models.CategoricalVAE, {"classes": 2, "latent": 1, "hidden": 4}),
        (models.HelmholtzMachine, {"layers": 2}),
        (models.HierarchicalVAE, {"latents": (1, 1), "hidden": 4}),
        (models.NVAE, {"groups": 1, "channels": 4}),
        (models.VQVAE, {"codes": 2, "hidden": 4}),
    ],
)
def test_every_family_learns_a_color_with_it(family, options, fit):
    y = np.broadcast_to(np.uint8([200, 0, 90]), (8, 3, 2, 3))
    vae = family((3, 2, 3), likelihood="logistic_mixture", **options)
    fit(vae, y, steps=100, lr=0.03, schedule="cosine")
    assert np.median(np.abs(vae.reconstruct(y) - y)) <= 8
    with pytest.raises(pv.DataError, match=r"observes 0\.78.*outside the support"):
        pv.evaluate(vae, y / 255)


@pytest.mark.parametrize("shape", [(5,), (2, 3), (2, 3, 2)])
def test_each_value_has_a_distribution_of_its_own(shape):
    ppl = pv.backends.get_backend("pyro")
    likelihood = ppl.module("y", get_likelihood(LogisticMixture(2), shape))
    output = ppl.asarray(np.random.default_rng(0).normal(size=likelihood.output_shape), None)
    levels = ppl.xp.arange(256).reshape(-1, *[1] * len(shape))
    totals = likelihood.elementwise(output).log_prob(levels).exp().sum(0)
    np.testing.assert_allclose(totals, np.ones(shape), rtol=1e-5)
