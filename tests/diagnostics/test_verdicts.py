"""Each planted fault gets its verdict, and an exact encoder a clean one."""

import numpy as np
import pytest
from known_posteriors import CORRELATED, ORTHOGONAL, Linear, diagnose, scalar_vae

import ppl_vae as pv

EXACT = ORTHOGONAL
SETTINGS = {"temperatures": 100, "refine_steps": 150, "reference_examples": 4, "simulations": 256}
CAUSES = {"untrained", "narrow", "wide", "shifted", "missed_mode", "collapsed", "approximation"}


def report_on(planted, backend, **settings):
    return diagnose(planted.vae(backend), planted.draw(32), **SETTINGS | settings)


def test_an_exact_encoder_is_clean_and_its_constant_weights_break_nothing(backend):
    report = report_on(EXACT, backend)
    assert list(report.findings) == ["clean"] and not report.skipped
    for part in (report.gap, report.amortization_gap, report.approximation_gap):
        np.testing.assert_allclose(part, 0, atol=0.01)
    assert (report.tail == "flat").all() and (report.pareto_k < report.good_k).all()
    assert report.reference.converged.all() and report.calibration.passes


@pytest.mark.parametrize(
    ("fault", "planted"),
    [
        (
            "untrained",
            EXACT.but(weight=0.1 * np.cos(np.arange(12)).reshape(4, 3), scale=np.ones(3)),
        ),
        ("narrow", EXACT.but(scale=EXACT.scale * 0.4)),
        ("wide", EXACT.but(scale=EXACT.scale * 1.8)),
        ("shifted", EXACT.but(bias=1.5 * EXACT.scale)),
    ],
)
def test_faults_of_amortization(backend, fault, planted):
    report = report_on(planted, backend, checks=["split", "reference", "calibration", "collapse"])
    assert list(report.findings)[:2] == ["amortization", fault]
    assert report.findings.keys() & CAUSES - {"collapsed"} == {fault}
    assert "miscalibrated" in report.findings
    numbers = report.amortization_gap.mean(), report.gap.mean()
    assert float(report.verdict.split()[0]) == pytest.approx(min(numbers), abs=0.051)
    assert numbers[1] == pytest.approx(planted.gap(planted.draw(32)).mean(), rel=0.1)


def test_the_best_diagonal_encoder_of_a_correlated_posterior_needs_a_richer_family(backend):
    report = report_on(CORRELATED, backend, checks=["split", "reference", "collapse"])
    assert list(report.findings) == ["approximation"]


def test_a_missed_mode_is_found_where_the_gap_hides_it(backend):
    """y shows the square of the first unit, and the encoder keeps to its positive root."""
    decoder = EXACT.decoder * [[0], [1], [1]]
    square = np.zeros((3, 4))
    square[0, :2] = 2
    planted = Linear.best(decoder).but(square=square, bias=np.array([1.5, 0, 0]))
    planted = planted.but(scale=planted.scale * [0.059, 1, 1])
    y = Linear.best(decoder).draw(32)
    y[:, :2] += 2 * 1.5**2 - y[:, :2].mean(axis=1, keepdims=True)
    settings = SETTINGS | {"reference_examples": 32}
    report = diagnose(planted.vae(backend), y, **settings, checks=["split", "reference"])
    assert report.gap.mean() < 0.1  # the truth is ln 2
    assert list(report.findings) == ["missed_mode"]
    assert report.reference.missed_mode.sum() >= 26  # all four prior chains miss it 1 time in 16
    missed = np.flatnonzero(report.reference.missed_mode)[0]
    assert (report.reference.latents["z"][~report.reference.from_prior, :, missed, 0] > 0).all()
    with pytest.raises(ValueError, match="did not converge"):
        report.reference.usable(missed)


def test_a_collapsed_unit_is_counted_and_the_others_have_their_closed_forms(backend):
    planted = Linear.best(EXACT.decoder * [[1], [0], [1]])
    report = report_on(planted, backend, checks=["collapse"])
    level, mean = report.collapse.levels["z"], planted.mean(planted.draw(32))
    assert list(report.findings) == ["collapsed"] and report.verdict.startswith("1 of 3 units")
    assert level.active.tolist() == (~level.collapsed).tolist() == [True, False, True]
    kl = (planted.scale**2 + mean**2 - 1) / 2 - np.log(planted.scale)
    np.testing.assert_allclose(level.unit_kl, kl.mean(axis=0), atol=0.04)
    assert level.kl == pytest.approx(kl.mean(axis=0).sum(), abs=0.06)


def test_data_that_the_prior_does_not_fit_leaves_an_exact_encoder_clean():
    report = diagnose(EXACT.vae("pyro"), EXACT.draw(32) + 3, method="importance")
    assert list(report.findings) == ["clean", "aggregate"]


def test_annealing_that_is_too_short_is_called_so(backend):
    planted = EXACT.but(bias=2.5 * EXACT.scale)
    assert "loose_bounds" in report_on(planted, backend, checks=["bounds"], temperatures=2).findings
    assert (
        "loose_bounds"
        not in report_on(planted, backend, checks=["bounds"], temperatures=300).findings
    )


def point_encoder(backend, prior):
    return scalar_vae(backend, prior, lambda ppl, y: ppl.dist.Delta(ppl.xp.where(y > 0, 1.0, 0.0)))


def test_a_deterministic_encoder_is_measured_exactly_or_refused(backend):
    y = np.array([-1, 0.25, 2], np.float32)
    vae = point_encoder(backend, lambda ppl: ppl.dist.Bernoulli(probs=0.5))
    report = diagnose(vae, y, checks=["split"])
    odds = np.where(y > 0, y - 0.5, 0.5 - y)
    np.testing.assert_allclose(report.gap, np.log1p(np.exp(-odds)), atol=1e-5)
    assert np.isnan(report.pareto_k).all() and "Pareto" not in repr(report)
    assert report.amortization_gap is None and "split" in report.skipped
    with pytest.raises(pv.ProgramError, match="gap of zero whatever the truth"):
        diagnose(vae, y, method="importance")


def test_a_zero_stands_only_where_the_family_declares_it():
    vae, y = point_encoder("pyro", lambda ppl: ppl.dist.Normal(0.0, 1.0)), np.ones(3, np.float32)
    with pytest.raises(pv.ProgramError, match="gap of zero whatever the truth"):
        diagnose(vae, y)
    vae.exact_encoder = True
    report = diagnose(vae, y)
    assert report.method == "declared" and not report.gap.any() and "declares" in report.verdict
