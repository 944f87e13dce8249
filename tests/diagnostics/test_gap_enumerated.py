"""Sites that are marked for enumeration, and the discrete families."""

import numpy as np
import pytest
from known_posteriors import diagnose, param
from scipy import stats
from scipy.special import log_softmax, logsumexp

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.models import CategoricalVAE, HelmholtzMachine, SemiSupervisedVAE

MARK = {"enumerate": "parallel"}
CENTERS = np.array([-2.0, 0.0, 2.5])
Y = np.array([-1.5, 0.3, 2.5], np.float32)
BY_CLASS = stats.norm(CENTERS, 2**0.5).logpdf(Y[:, None]) - np.log(3)
BITS = np.random.default_rng(0).integers(2, size=(8, 5)).astype(np.float32)


def mixture(backend, class_logits=None, gap=1.0):
    """k -> z -> y. Without logits, k is marked in the model and the guide lacks it."""
    ppl = get_backend(backend)
    dist, xp = ppl.dist, ppl.xp

    def model(y):
        centers = param(ppl, "centers", gap * CENTERS)
        with ppl.plate("data", y.shape[0]):
            k = ppl.sample("k", dist.Categorical(logits=xp.zeros(3)), infer=dict(MARK))
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(centers[k], 1.0)), 1.0), obs=y)

    def guide(y):
        centers = param(ppl, "centers", gap * CENTERS)
        with ppl.plate("data", y.shape[0]):
            if class_logits is None:
                return ppl.sample("z", dist.Normal(0.8 * y, 1.0))
            logits = param(ppl, "logits", class_logits)
            k = ppl.sample("k", dist.Categorical(logits=logits), infer=dict(MARK))
            return ppl.sample("z", dist.Normal((y + centers[k]) / 2, 0.5**0.5))

    return pv.VAE(model, guide, backend)


def test_a_class_that_only_the_model_has_is_summed_out_everywhere(backend):
    z = np.linspace(-9, 9, 2001)[:, None]
    joint = logsumexp(stats.norm(CENTERS).logpdf(z), axis=1, keepdims=True) - np.log(3)
    joint = joint + stats.norm(z).logpdf(Y)
    encoder, evidence = stats.norm(0.8 * Y).logpdf(z), logsumexp(BY_CLASS, axis=1)
    gap = np.trapezoid(np.exp(encoder) * (encoder - joint + evidence), z, axis=0)
    checks = ["split", "reference", "collapse"] if backend == "pyro" else []
    report = diagnose(mixture(backend), Y, checks=checks, chains=31, temperatures=60)
    np.testing.assert_allclose(report.gap, gap, atol=0.04)
    if checks:
        mean = np.trapezoid(np.exp(joint - evidence) * z, z, axis=0)
        np.testing.assert_allclose(report.reference.latents["z"].mean(axis=(0, 1)), mean, atol=0.08)
        assert report.approximation_gap.mean() < gap.mean() and list(report.collapse.levels) == [
            "z"
        ]


def test_the_elbo_is_the_guides_and_the_evidence_sums_over_its_classes(backend):
    """z is exact given k, so the weights are flat, and all of the gap lies in k."""
    log_q = log_softmax([1.0, 0.0, -1.0])
    report = diagnose(mixture(backend, log_q), Y, method="importance", checks=())
    np.testing.assert_allclose(report.elbo, (BY_CLASS - log_q) @ np.exp(log_q), atol=1e-4)
    np.testing.assert_allclose(report.log_evidence, logsumexp(BY_CLASS, axis=1), atol=1e-4)
    assert (report.tail == "flat").all()


def test_a_class_that_the_chains_never_reach_is_not_lost():
    vae, y = mixture("pyro", [30.0, 0.0, 0.0], gap=10), np.array([-20, 25], np.float32)
    report = diagnose(vae, y, checks=(), temperatures=20)
    np.testing.assert_allclose(
        report.log_evidence, stats.norm(0, 2**0.5).logpdf(0) - np.log(3), atol=0.01
    )
    assert "importance sampling did better for 1" in report.measured.label


def test_enumeration_in_an_inner_plate_is_exact_past_the_limit_on_listing():
    ppl, y = get_backend("pyro"), np.random.default_rng(0).normal(size=(3, 30)).astype(np.float32)

    def bits(y, logits):
        return ppl.sample("z", ppl.dist.Bernoulli(logits=logits), infer=dict(MARK))

    def model(y):
        with ppl.plate("data", len(y), dim=-2), ppl.plate("place", 30, dim=-1):
            ppl.sample("y", ppl.dist.Normal(bits(y, 0 * y), 1.0), obs=y)

    def guide(y):
        with ppl.plate("data", len(y), dim=-2), ppl.plate("place", 30, dim=-1):
            bits(y, 0 * y)

    report = diagnose(pv.VAE(model, guide), y, checks=())
    both = stats.norm([[[0]], [[1]]]).logpdf(y)
    gap = (logsumexp(both, axis=0) - np.log(2) - both.mean(axis=0)).sum(axis=1)
    assert report.method == "exact" and "every latent is enumerated" in repr(report)
    np.testing.assert_allclose(report.gap, gap, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "data", "method"),
    [
        (lambda: HelmholtzMachine(5, (3, 2)), BITS, "exact"),
        (lambda: CategoricalVAE(5, 3, 2, hidden=4), BITS, "annealed"),
        (lambda: SemiSupervisedVAE(5, 3, 2, hidden=4), (BITS, np.arange(8) % 4 - 1), "annealed"),
    ],
)
def test_the_discrete_families_get_every_check_and_agree_with_many_draws(build, data, method):
    vae, brief = build(), {"temperatures": 40, "refine_steps": 60, "reference_draws": 60}
    report = diagnose(vae, data, **brief, chains=15, simulations=64, draws=400)
    many = pv.evaluate(vae, data, draws=20000, progress=False)
    assert report.method == method and not report.skipped
    np.testing.assert_allclose(report.log_evidence, many.log_evidence, atol=0.12)
    assert report.approximation_gap.min() > -0.12 and report.amortization_gap.mean() > 0.05
