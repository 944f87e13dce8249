"""Calibration, the aggregate posterior and predictive draws."""

import numpy as np
import pytest
from known_posteriors import NOISE, ORTHOGONAL, diagnose
from scipy.special import logsumexp
from scipy.stats import norm

from ppl_vae.diagnostics import calibration
from ppl_vae.diagnostics.collapse import energy_test

QUICK = {"method": "importance", "simulations": 256}


def test_the_band_holds_at_all_points_at_once_as_often_as_it_says():
    rng = np.random.default_rng(0)
    truth, draws = (
        rng.integers(3, size=(300, 4000)),
        rng.integers(3, size=(9, 300, 4000), dtype="i1"),
    )
    curves = calibration.ecdf(calibration.fractional_ranks(draws, truth, rng))  # mostly ties
    low, high = calibration.band(300, 0.1)
    assert ((curves < low) | (curves > high)).any(axis=1).mean() == pytest.approx(0.1, abs=0.02)


def test_ranks_that_fill_only_part_of_their_range_fail():
    ranks = np.random.default_rng(0).random(200)
    assert calibration.Calibration({"z": ranks}, ranks).passes
    assert not calibration.Calibration({"z": ranks / 2}, ranks).passes


def test_an_encoder_that_returns_the_prior_passes_on_z_and_fails_on_the_likelihood(backend):
    blind = ORTHOGONAL.but(weight=np.zeros((4, 3)), scale=np.ones(3))
    report = diagnose(
        blind.vae(backend), blind.draw(32), checks=["calibration", "collapse"], **QUICK
    )
    assert report.calibration.likelihood_fails and not report.calibration.unit_fails.any()
    assert report.collapse.count("active") == 0 and report.collapse.count("collapsed") == 3
    assert report.collapse.mutual_information == pytest.approx(0, abs=1e-4)


def test_information_and_the_aggregate_posterior_match_a_direct_sum(backend):
    planted = ORTHOGONAL.but(bias=np.array([1.5, 0, 0]))
    y = planted.draw(32)
    found = diagnose(planted.vae(backend), y, checks=["collapse"], **QUICK).collapse
    loc = y @ planted.weight + planted.bias
    z = np.random.default_rng(0).normal(loc, planted.scale, (300, *loc.shape))
    mixed = logsumexp(norm(loc, planted.scale).logpdf(z[:, :, None]).sum(-1), axis=2) - np.log(32)
    own, prior = norm(loc, planted.scale).logpdf(z).sum(-1), norm.logpdf(z).sum(-1)
    assert found.mutual_information == pytest.approx((own - mixed).mean(), abs=0.15)
    assert found.aggregate_kl == pytest.approx((mixed - prior).mean(), abs=0.2)
    np.testing.assert_allclose(found.levels["z"].aggregate_mean, loc.mean(axis=0), atol=0.03)
    assert found.aggregate_p < 0.01


def test_the_energy_test_keeps_its_level():
    rng = np.random.default_rng(0)
    p = np.array([energy_test(*rng.normal(size=(2, 20, 3)), rng) for _ in range(300)])
    assert np.mean(p <= 0.2) == pytest.approx(0.2, abs=0.07)


def test_predictive_draws_carry_the_decoders_noise_and_the_encoders(backend):
    planted, y = ORTHOGONAL, ORTHOGONAL.draw(32)
    drawn = diagnose(planted.vae(backend), y, checks=["predictive"], **QUICK).predictive["y"]
    residuals = drawn - planted.mean(y) @ planted.decoder
    spread = np.sqrt(planted.scale**2 @ planted.decoder**2 + NOISE**2)
    np.testing.assert_allclose(residuals.std(axis=(0, 1)), spread, rtol=0.13)
    assert residuals.std(axis=0, ddof=1).mean() == pytest.approx(spread.mean(), rel=0.1)
