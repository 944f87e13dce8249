"""The gap and its parts against closed forms."""

import numpy as np
import pytest
from known_posteriors import CORRELATED, diagnose, gaussian_kl, scalar_vae
from scipy import stats

import ppl_vae as pv
from ppl_vae.diagnostics.annealing import Annealing, two_sided
from ppl_vae.diagnostics.simulation import simulate
from ppl_vae.diagnostics.subject import Subject

OFF = CORRELATED.but(bias=np.array([0.2, -0.1, 0.15]), scale=CORRELATED.scale * [0.7, 1.2, 0.8])


def test_gap_and_both_parts_match_their_closed_forms(backend):
    flawed = OFF.but(weight=OFF.weight * 0.9)
    y = flawed.draw(6)
    report = diagnose(flawed.vae(backend), y, checks=["split"], draws=40000, chains=255)
    gap, approximation = flawed.gap(y), CORRELATED.gap(y)
    assert report.method == "annealed" and "lower estimate" in repr(report)
    assert approximation.min() > 0.4 and (gap - approximation).min() > 0.2
    np.testing.assert_allclose(report.gap, gap, atol=0.05)
    np.testing.assert_allclose(report.approximation_gap, approximation, atol=0.05)
    np.testing.assert_allclose(report.amortization_gap, gap - approximation, atol=0.05)


@pytest.mark.parametrize("method", ["annealed", "importance"])
def test_monte_carlo_errors_are_the_size_of_the_real_ones(backend, method):
    wide = CORRELATED.but(scale=CORRELATED.scale * 2.5)
    y = wide.draw(32)
    report = diagnose(wide.vae(backend), y, method=method, checks=())
    error = np.sqrt(np.mean((report.gap - wide.gap(y)) ** 2))
    assert error / np.sqrt(np.mean(report.gap_error**2)) == pytest.approx(1, abs=0.4)


def test_annealed_weights_are_unbiased_though_the_moves_are_tuned():
    y = OFF.draw(4)
    subject = Subject.of(OFF.vae("pyro").runtime.admit(np.tile(y, (1000, 1))), 0, progress=False)
    log_weights = Annealing(30, 2, 3).log_weights(subject)[0]
    ratios = np.exp(log_weights.reshape(-1, 4) - OFF.log_evidence(y)).ravel()
    assert stats.sem(ratios) < 0.02 and ratios.mean() == pytest.approx(1, abs=3 * stats.sem(ratios))


def test_annealing_finds_the_gap_that_importance_sampling_misses(backend):
    narrow = CORRELATED.but(scale=CORRELATED.scale * 0.2)
    y = narrow.draw(32)
    quick = diagnose(narrow.vae(backend), y, method="importance", checks=())
    annealed = diagnose(narrow.vae(backend), y, checks=(), temperatures=1000)
    assert quick.gap.mean() < narrow.gap(y).mean() - 1 and "heavy_tails" in quick.findings
    assert annealed.gap.mean() == pytest.approx(narrow.gap(y).mean(), abs=0.1)


def test_two_sided_bounds_bracket_the_truth_and_close_in(backend):
    subject = Subject.of(OFF.vae(backend).runtime.admit(OFF.draw(32)), 0, progress=False)
    simulated = simulate(subject, 32)
    truth = OFF.log_evidence(simulated.observed["y"])
    short, long = (
        two_sided(Annealing(temperatures, 4, 4), simulated.subject, simulated.latents)
        for temperatures in (1, 400)
    )
    for slack in (truth - short.lower, short.upper - truth, truth - long.lower, long.upper - truth):
        assert slack.mean() > -3 * stats.sem(slack)
    assert abs(long.width.mean()) < 0.1 and short.width.mean() > 0.5


def test_the_split_keeps_a_hierarchical_guides_structure(ppl, backend):
    """top -> low -> y. The guide's slope on `top` is wrong, and no offset can mend that."""
    normal, slope = ppl.dist.Normal, 0.9

    def model(y):
        with ppl.plate("data", y.shape[0]):
            low = ppl.sample("low", normal(ppl.sample("top", normal(0.0, 1.0)), 1.0))
            ppl.sample("y", normal(low, 1.0), obs=y)

    def guide(y):
        with ppl.plate("data", y.shape[0]):
            top = ppl.sample("top", normal(0.2 * y + 0.3, 0.5))
            ppl.sample("low", normal(slope * top + 0.3 * y, 0.9))

    def covariance(first, second):
        root = np.array([[first, 0], [slope * first, second]])
        return root @ root.T

    y = np.linspace(-2, 2, 5, dtype=np.float32)
    precision, mean = np.array([[2.0, -1], [-1, 2]]), np.outer(y, [1 / 3, 2 / 3])
    truth = mean, np.linalg.inv(precision)
    encoded = np.stack([0.2 * y + 0.3, slope * (0.2 * y + 0.3) + 0.3 * y], axis=1)
    along = np.array([1, slope])
    best = covariance((along @ precision @ along) ** -0.5, precision[1, 1] ** -0.5)
    report = diagnose(pv.VAE(model, guide, backend), y, checks=["split"], draws=8000, chains=31)
    np.testing.assert_allclose(
        report.gap, gaussian_kl(encoded, covariance(0.5, 0.9), *truth), atol=0.05
    )
    np.testing.assert_allclose(report.approximation_gap, gaussian_kl(mean, best, *truth), atol=0.04)


def test_a_positive_latent_and_a_guide_that_is_no_normal(backend):
    """Gamma and Poisson are conjugate, so all of a Gamma guide's gap is amortization."""
    vae = scalar_vae(
        backend,
        lambda ppl: ppl.dist.Gamma(3.0, 1.0),
        lambda ppl, y: ppl.dist.LogNormal(ppl.xp.log(1 + y) / 2, 0.3),
        lambda ppl, z: ppl.dist.Poisson(z),
    )
    y = np.array([0, 2, 5, 9], np.float32)
    report = diagnose(vae, y, checks=["split"], chains=255)
    np.testing.assert_allclose(report.log_evidence, stats.nbinom(3, 0.5).logpmf(y), atol=0.05)
    # The best LogNormal is Stirling's remainder, about 1 / (12 shape), from a Gamma.
    np.testing.assert_allclose(report.approximation_gap, 1 / (12 * (3 + y)), atol=0.05)


@pytest.mark.parametrize("unit", [0.01, 300.0])
def test_the_split_does_not_depend_on_the_latents_scale(unit):
    vae = scalar_vae(
        "pyro",
        lambda ppl: ppl.dist.Normal(0.0, unit),
        lambda ppl, y: ppl.dist.Normal(0 * y, unit),
        lambda ppl, z: ppl.dist.Normal(z, unit),
    )
    y = unit * np.array([-3, 1, 4], np.float32)
    report = diagnose(vae, y, method="importance", checks=["split"])
    np.testing.assert_allclose(
        report.refined.elbo, stats.norm(0, unit * 2**0.5).logpdf(y), atol=0.05
    )


def test_a_seed_repeats_the_report(backend):
    vae, y = OFF.vae(backend), OFF.draw(32)
    first, again, other = (diagnose(vae, y, checks=(), temperatures=5, seed=s) for s in (1, 1, 2))
    np.testing.assert_array_equal(first.gap, again.gap)
    assert (first.gap != other.gap).all()
