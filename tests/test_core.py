"""The table of log-densities, against SciPy and closed forms."""

import tracemalloc

import numpy as np
import pytest
from scipy import stats
from support import LinearGaussian, f32, ours, scaled, subsampled

import ppl_vae as pv
from ppl_vae.vae import Bound


@pytest.mark.parametrize("seed", [0, 1])
def test_scores_match_the_linear_gaussian_closed_forms(ppl, seed):
    problem = LinearGaussian(ppl, seed)
    y = problem.data(11)
    score = pv.evaluate(problem.vae(), y, draws=40_000)
    exact = problem.log_evidence(y)
    np.testing.assert_allclose(score.log_evidence, exact, atol=0.02)
    assert (np.abs(score.elbo - (exact - problem.gap(y))) < 4.5 * score.elbo_error).all()
    np.testing.assert_allclose(score.log_evidence - score.elbo, problem.gap(y), atol=0.02)
    np.testing.assert_allclose(score.bits_per_dim, -exact / 3 / np.log(2), atol=0.01)


@pytest.mark.parametrize("weights", [{"scale": 0.01}, {"size": 5000}])
def test_training_weights_never_reach_a_score(ppl, weights):
    problem = LinearGaussian(ppl, **weights)
    y = problem.data(6)
    score = pv.evaluate(problem.vae(), y, draws=5000)
    np.testing.assert_allclose(score.log_evidence, problem.log_evidence(y), atol=0.06)


def test_masks_nested_plates_factors_and_arguments(ppl):
    dist, xp = ppl.dist, ppl.xp

    def model(y, seen, x):
        rate = ppl.param(
            "rate",
            f32(1.5),
        )
        with ppl.plate("rows", len(y), dim=-2):
            z = ppl.sample("z", dist.Normal(x[:, None], 1.0))
            ppl.factor("tilt", -rate * z**2)
            ppl.factor("aid", 100 + z)
            with ppl.plate("columns", 4, dim=-1), ppl.mask(seen), scaled(ppl, 3.0):
                ppl.sample("y", dist.Normal(ppl.deterministic("twice", 2 * z), 0.5), obs=y)
        ppl.deterministic("outside", xp.sum(z))

    def guide(y, seen, x):
        with ppl.plate("batch", len(y), dim=-2):
            ppl.sample("z", dist.Normal(xp.sum(xp.where(seen, y, 0.0), axis=1)[:, None], 2.0))

    rng = np.random.default_rng(0)
    y, seen, x = rng.normal(size=(9, 4)), rng.random((9, 4)) < 0.6, rng.normal(size=9)
    z, data = rng.normal(size=(9, 1)), (np.where(seen, y, np.nan), seen, x)
    vae = pv.VAE(model, guide, ppl.name, training_only=["aid"])
    table = pv.log_densities(vae, data, z, particles=3)
    expected = {
        "z": stats.norm(x).logpdf(z[:, 0]),
        "tilt": -1.5 * z[:, 0] ** 2,
        "y": (stats.norm(2 * z, 0.5).logpdf(y) * seen).sum(1),
    }
    assert list(table.model) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(table.model[name], [values] * 3, rtol=1e-4, atol=1e-5)
    guide_density = stats.norm((y * seen).sum(1), 2).logpdf(z[:, 0])
    np.testing.assert_allclose(table.guide["z"][0], guide_density, rtol=1e-4)
    filled = (np.where(seen, y, 1e6), seen, x)
    assert ours(vae, data, pv.ELBO()) == ours(vae, filled, pv.ELBO())


def test_particles_differ_and_have_the_guides_distribution(ppl):
    problem = LinearGaussian(ppl)
    log_q = pv.log_densities(problem.vae(), problem.data(3), particles=20_000).guide["z"]
    entropy = (problem.s + 0.5 * np.log(2 * np.pi * np.e)).sum()
    np.testing.assert_allclose(log_q.mean(0), -entropy, atol=0.03)
    np.testing.assert_allclose(log_q.var(0), 1, atol=0.07)


def shared_mean(ppl, own_scaling=None):
    """mu ~ N(0, 0.1^2), z ~ N(mu, 1), y ~ N(z, 1), with a guide that can be exact."""
    dist = ppl.dist

    def rows(y):
        declared = own_scaling == "plate"
        return subsampled(ppl, "data", 200, len(y)) if declared else ppl.plate("data", len(y))

    def weight(y):
        return scaled(ppl, 200 / len(y) if own_scaling == "handler" else None)

    def model(y):
        mu = ppl.sample("mu", dist.Normal(0.0, 0.1))
        with rows(y), weight(y):
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y)

    def guide(y):
        scale = 0.1 * ppl.xp.exp(ppl.param("log_scale", f32(0)))
        mu = ppl.sample("mu", dist.Normal(ppl.param("loc", f32(0)), scale))
        with rows(y), weight(y):
            ppl.sample("z", dist.Normal((y + mu) / 2, 0.5**0.5))

    return pv.VAE(model, guide, ppl.name)


@pytest.mark.parametrize("own_scaling", [None, "plate", "handler"])
def test_a_shared_latent_gets_its_true_posterior(ppl, fit, own_scaling):
    y = f32(np.random.default_rng(0).normal(2, 2**0.5, 200))
    vae = shared_mean(ppl, own_scaling)
    history = fit(vae, y, steps=2500, batch_size=32, lr=0.02, schedule="cosine")
    precision = 100 + 200 / 2
    assert float(vae.params["loc"]) == pytest.approx(y.sum() / 2 / precision, abs=0.02)
    assert 0.1 * np.exp(float(vae.params["log_scale"])) == pytest.approx(precision**-0.5, rel=0.1)
    evidence = stats.multivariate_normal(cov=2 * np.eye(200) + 0.01).logpdf(y)
    assert history.elbo[-700:].mean() == pytest.approx(evidence / 200, abs=0.03)
    # The prior would put new data near 0.
    assert np.mean([vae.generate(500).mean() for _ in range(5)]) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("routine", [pv.evaluate, pv.diagnose, pv.log_densities])
def test_per_example_routines_refuse_a_shared_latent(ppl, routine):
    with pytest.raises(pv.ProgramError, match="'mu' lies outside the data plate"):
        routine(shared_mean(ppl), np.zeros(4))


def test_memory_does_not_grow_with_the_draws(ppl):
    problem = LinearGaussian(ppl)
    vae, y, peaks = problem.vae(), problem.data(16), []
    for draws in (2**14, 2**14, 2**17):
        tracemalloc.start()
        pv.evaluate(vae, y, draws=draws)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_a_changed_python_setting_is_not_served_from_compiled_code(ppl):
    problem = LinearGaussian(ppl)
    problem.noise = 0.7

    def model(y):
        with ppl.plate("data", len(y)):
            ppl.sample("z", ppl.dist.Normal(ppl.xp.zeros(2), 1.0).to_event(1))
            ppl.sample("y", ppl.dist.Normal(ppl.xp.zeros(3), problem.noise).to_event(1), obs=y)

    vae, y = pv.VAE(model, problem.guide, ppl.name), problem.data(4)
    for problem.noise in (0.7, 2.0):
        expected = stats.norm(0, problem.noise).logpdf(y).sum(1)
        np.testing.assert_allclose(pv.log_densities(vae, y).model["y"][0], expected, rtol=1e-5)


def test_a_point_guide_for_a_continuous_latent_is_not_scored(ppl):
    problem = LinearGaussian(ppl)

    def guide(y):
        with ppl.plate("data", len(y)):
            ppl.sample("z", ppl.dist.Delta(y[:, :2], event_dim=1))

    with pytest.raises(pv.ProgramError, match=r"'z'.*single point"):
        pv.evaluate(pv.VAE(problem.model, guide, ppl.name), problem.data(4))


class Hooked(pv.VAE):
    """y ~ N(mean, 2) by way of a latent, with every hook that a family can supply."""

    exact_encoder = True

    def __init__(self, backend):
        super().__init__(self.model, self.guide, backend, example=np.zeros(1))

    def model(self, y):
        ppl = self.ppl
        with ppl.plate("data", len(y)):
            z = ppl.sample("z", ppl.dist.Normal(ppl.param("mean", f32([0])), 1.0).to_event(1))
            ppl.sample("y", ppl.dist.Normal(z, 1.0).to_event(1), obs=y)

    def guide(self, y):
        ppl = self.ppl
        loc = (y + ppl.param("mean", f32([0]))) / 2
        with ppl.plate("data", len(y)):
            ppl.sample("z", ppl.dist.Normal(loc, 0.5**0.5).to_event(1))

    def marginal(self, y):
        ppl = self.ppl
        with ppl.plate("data", len(y)):
            ppl.sample("y", ppl.dist.Normal(ppl.param("mean", f32([0])), 2**0.5).to_event(1), obs=y)

    def training_programs(self):
        return self.marginal, lambda y: None

    def bound(self):
        return Bound("the marginal", self.marginal, lambda y: None)

    def sampler(self):
        return self.at_the_mean

    def at_the_mean(self, y):
        return 0 * y + self.ppl.param("mean", f32([0]))


def test_family_hooks(backend, fit):
    y, vae = f32([[1], [2], [6]]), Hooked(backend)
    history = fit(vae, y, steps=300, lr=0.2, schedule="cosine")
    assert history.kl == {}
    np.testing.assert_allclose(vae.generate(2), 3, atol=0.01)
    score = pv.evaluate(vae, y, draws=2)
    assert "the marginal" in score.method
    np.testing.assert_allclose(score.elbo, stats.norm(3, 2**0.5).logpdf(y[:, 0]), atol=0.01)
    np.testing.assert_allclose(pv.log_densities(vae, y).log_weights[0], score.elbo, atol=1e-4)
    np.testing.assert_array_equal(pv.diagnose(vae, y).gap, 0)
