"""Bad input, and programs to which some check does not apply."""

import numpy as np
import pytest
from known_posteriors import ORTHOGONAL, diagnose, scalar_vae
from scipy import stats

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.diagnostics import reference_posterior

Y = np.array([-1, 0.5, 2], np.float32)
BRIEF = {"temperatures": 60, "chains": 31, "refine_steps": 150, "simulations": 64}


def normal(ppl):
    return ppl.dist.Normal(0.0, 1.0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "ais"}, "method must be one of"),
        ({"checks": ["splits"]}, "Each check must be one of"),
        ({"draws": 10}, "draws must be a whole number of at least 30"),
        ({"draws": 2**30}, "draws must be at most"),
        ({"chains": 1}, "chains must be a whole number of at least 2"),
        ({"temperatures": 2.5}, "temperatures must be a whole number"),
        ({"method": "exact"}, "some latents are continuous"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        diagnose(ORTHOGONAL.vae("pyro"), ORTHOGONAL.draw(4), **settings)


def test_sizes_past_the_limits_are_refused_before_any_work():
    vae = ORTHOGONAL.vae("pyro")
    with pytest.raises(ValueError, match=r"up to 2\^27 values"):
        diagnose(vae, np.broadcast_to(np.float32(0), (10**8, 4)))
    with pytest.raises(pv.ProgramError, match=r"exceed 2\^27 values"):
        reference_posterior(vae, ORTHOGONAL.draw(100), draws=10**6)
    many = scalar_vae(
        "pyro",
        lambda ppl: ppl.dist.Bernoulli(logits=ppl.xp.zeros(80)).to_event(1),
        lambda ppl, y: ppl.dist.Bernoulli(logits=y[:, None] * ppl.xp.ones(80)).to_event(1),
        lambda ppl, z: ppl.dist.Normal(z.sum(-1), 1.0),
    )
    with pytest.raises(pv.ProgramError, match="more than 1048576 joint states"):
        diagnose(many, Y, method="exact")


def test_counts_cannot_be_annealed_and_the_report_says_so():
    vae = scalar_vae(
        "pyro", lambda ppl: ppl.dist.Poisson(2.0), lambda ppl, y: ppl.dist.Poisson(2 + 0 * y)
    )
    report = diagnose(vae, Y, checks=["reference", "collapse"])
    counts = np.arange(30)[:, None]
    evidence = (stats.poisson(2).pmf(counts) * stats.norm(counts).pdf(Y)).sum(axis=0)
    np.testing.assert_allclose(report.log_evidence, np.log(evidence), atol=0.15)
    assert report.method == "importance" and set(report.skipped) == {"annealing", "reference"}
    assert "No annealing, because latent 'z' is neither" in repr(report)
    with pytest.raises(pv.ProgramError, match="Pass method='importance'"):
        diagnose(vae, Y, method="annealed")


def test_a_guide_with_too_small_a_support_is_not_called_clean():
    vae = scalar_vae("pyro", normal, lambda ppl, y: ppl.dist.HalfNormal(0.7 + 0 * y))
    report = diagnose(vae, 0 * Y, checks=["bounds", "reference"], **BRIEF)
    np.testing.assert_allclose(
        report.log_evidence, stats.norm(0, 2**0.5).logpdf(0) - np.log(2), atol=0.02
    )
    assert "past the guide's support" in report.findings["loose_bounds"]


def test_a_model_that_scores_by_a_factor_is_annealed_and_not_simulated():
    ppl = get_backend("pyro")

    def model(y):
        with ppl.plate("data", y.shape[0]):
            ppl.factor("fit", ppl.dist.Normal(ppl.sample("z", normal(ppl)), 1.0).log_prob(y))

    def guide(y):
        with ppl.plate("data", y.shape[0]):
            ppl.sample("z", ppl.dist.Normal(y / 2, 1.0))

    report = diagnose(
        pv.VAE(model, guide), Y, checks=["bounds", "calibration", "predictive"], **BRIEF
    )
    np.testing.assert_allclose(report.log_evidence, stats.norm(0, 2**0.5).logpdf(Y), atol=0.05)
    assert set(report.skipped) == {"bounds", "calibration", "predictive"}
    assert "observed_data" not in report.to_arviz().children


def test_masked_steps_of_an_inner_plate_with_a_conditioning_argument(ppl, backend):
    """The examples are the last axis of each site, and the second argument masks steps."""

    def steps(y, present, fn):
        data = ppl.plate("data", y.shape[0], dim=-1)
        with data, ppl.plate("time", 3, dim=-2), ppl.mask(present.T):
            fn()

    def model(y, present):
        steps(
            y,
            present,
            lambda: ppl.sample("y", ppl.dist.Normal(ppl.sample("z", normal(ppl)), 1.0), obs=y.T),
        )

    def guide(y, present):
        steps(y, present, lambda: ppl.sample("z", ppl.dist.Normal(y.T / 2 + 0.5, 0.5**0.5)))

    y, present = np.outer(Y, [1, -1, 0.5]).astype(np.float32), np.tri(3, dtype=bool)
    checks = ["split", "reference", "bounds"]
    report = diagnose(pv.VAE(model, guide, backend), (y, present), checks=checks, **BRIEF)
    evidence = (stats.norm(0, 2**0.5).logpdf(y) * present).sum(axis=1)
    np.testing.assert_allclose(report.log_evidence, evidence, atol=0.1)
    np.testing.assert_allclose(report.amortization_gap, 0.25 * present.sum(axis=1), atol=0.08)
    assert report.reference.converged.all() and abs(report.bounds.width.mean()) < 0.1


def test_a_fit_that_ends_below_its_start_is_not_reported_as_a_split():
    vae = scalar_vae(
        "pyro",
        normal,
        lambda ppl, y: ppl.dist.Normal(y + 1e-4, 1e-3),
        lambda ppl, z: ppl.dist.Normal(z, 1e-3),
    )
    report = diagnose(vae, Y, method="importance", checks=["split"], refine_steps=1)
    assert report.amortization_gap is None and "raise refine_steps=" in report.skipped["split"]


def test_an_encoder_that_draws_what_the_model_rules_out_has_an_infinite_gap():
    def logits(ppl, last):
        return ppl.xp.asarray([0.0, 0.0, last])

    vae = scalar_vae(
        "pyro",
        lambda ppl: ppl.dist.Categorical(logits=logits(ppl, -np.inf)),
        lambda ppl, y: ppl.dist.Categorical(logits=logits(ppl, -12.0)),
    )
    report = diagnose(vae, Y, simulations=64)
    evidence = np.log(stats.norm([[0], [1]]).pdf(Y).mean(axis=0))
    np.testing.assert_allclose(report.log_evidence, evidence, atol=1e-5)
    assert np.isposinf(report.gap).all() and next(iter(report.findings)) == "impossible"
    assert "gap is infinite" in report.to_html()


def test_a_transformed_guide_is_fitted_through_its_base(backend):
    def encoder(ppl, y):
        stretch = ppl.dist.transforms.AffineTransform(1.0, 2.0)
        return ppl.dist.TransformedDistribution(ppl.dist.Normal(y, 1.0), [stretch])

    report = diagnose(
        scalar_vae(backend, normal, encoder), Y, method="importance", checks=["split"]
    )
    np.testing.assert_allclose(report.refined.elbo, stats.norm(0, 2**0.5).logpdf(Y), atol=0.01)
