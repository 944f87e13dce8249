"""pv.ELBO against the stock classes and closed forms."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import norm
from support import (
    LinearGaussian,
    assert_close,
    assert_same,
    common_noise,
    f32,
    ours,
    scaled,
    stock,
    theirs,
)

import ppl_vae as pv


@pytest.mark.parametrize("weights", [{}, {"scale": 0.25}, {"size": 900}])
def test_value_and_gradient_equal_trace_elbos(ppl, weights):
    problem = LinearGaussian(ppl, **weights)
    vae, y = problem.vae(), problem.data(9)
    with common_noise(ppl):
        assert_same(ours(vae, y, pv.ELBO()), theirs(vae, y, stock(ppl)))


def test_closed_form_kl_equals_mean_field_elbo(ppl):
    problem = LinearGaussian(ppl)
    vae, y = problem.vae(), problem.data(9)
    with common_noise(ppl):
        closed = ours(vae, y, pv.ELBO(closed_form_kl=True))
        assert_same(closed, theirs(vae, y, stock(ppl, "TraceMeanField_ELBO")))
        assert closed[0] != pytest.approx(ours(vae, y, pv.ELBO())[0], rel=1e-3)


def chain(ppl, bottom_up, prior_scale=None):
    """z2 -> z1 -> y, with a guide that draws either end first."""
    dist = ppl.dist

    def model(y):
        with ppl.plate("data", len(y)):
            with scaled(ppl, prior_scale):
                z1 = ppl.sample("z1", dist.Normal(ppl.sample("z2", dist.Normal(0.0, 1.0)), 1.0))
            ppl.sample("y", dist.Normal(z1, 1.0), obs=y)

    def guide(y):
        first, second = ("z1", "z2") if bottom_up else ("z2", "z1")
        a, s = ppl.param("a", f32(0.9)), ppl.xp.exp(ppl.param("s", f32(-0.2)))
        with ppl.plate("data", len(y)):
            ppl.sample(second, dist.Normal(a * ppl.sample(first, dist.Normal(0.5 * y, s)), s))

    return pv.VAE(model, guide, ppl.name)


@pytest.mark.parametrize("option", ["closed_form_kl", "path_derivative"])
@pytest.mark.parametrize(("bottom_up", "prior_scale"), [(True, None), (False, 2.0)])
def test_options_keep_the_mean_where_the_stock_closed_form_does_not(
    ppl, option, bottom_up, prior_scale
):
    vae, y = chain(ppl, bottom_up, prior_scale), f32([1.0])
    plain = ours(vae, y, pv.ELBO(particles=200_000))
    assert_same(ours(vae, y, pv.ELBO(particles=200_000, **{option: True}), seed=1), plain, 0.05)


def test_path_derivative_has_no_noise_at_the_exact_posterior(ppl):
    problem = LinearGaussian(ppl)
    problem.W = f32([[1, 0, 0], [0, 2, 0]])
    variance = 1 / (1 + np.array([1, 4]) / 0.49)
    problem.A, problem.s = f32(problem.W.T * variance / 0.49), f32(np.log(variance) / 2)
    vae, y = problem.vae(), problem.data(9)
    gradient = ours(vae, y, pv.ELBO(path_derivative=True))[1]
    assert max(np.abs(gradient[name]).max() for name in "As") < 1e-4
    assert np.abs(ours(vae, y, pv.ELBO())[1]["A"]).max() > 0.1


def test_beta_warmup_and_free_bits_follow_their_formulas(ppl):
    problem = LinearGaussian(ppl)
    vae, y = problem.vae(), problem.data(9)
    kl = (np.exp(2 * problem.s) + (y @ problem.A) ** 2 - 1) / 2 - problem.s

    def loss(counter=0, **options):
        return ours(vae, y, pv.ELBO(closed_form_kl=True, **options), counter=counter)

    base = loss(beta=0)
    assert loss(beta=3)[0] - base[0] == pytest.approx(3 * kl.sum(), rel=1e-4)
    assert_same(loss(warmup=100), base)
    assert_same(loss(25, beta=2, warmup=100), loss(beta=0.5))
    assert_same(loss(500, warmup=100), loss())
    floor, low = float(kl.mean()), kl.mean(0).argmin()  # between the two units' means
    floored = loss(free_bits=floor)
    assert floored[0] - base[0] == pytest.approx(9 * np.maximum(kl.mean(0), floor).sum(), rel=1e-4)
    assert floored[1]["s"][low] == pytest.approx(base[1]["s"][low], abs=1e-4)
    assert floored[1]["s"][1 - low] == pytest.approx(loss()[1]["s"][1 - low], abs=1e-4)


LOGITS, MEANS = f32([0.3, -0.5, 0.1]), f32([-1, 0, 2])


def mixture(ppl):
    """Two positions for each example, each with its own class."""

    def model(y):
        with ppl.plate("data", len(y), dim=-2), ppl.plate("positions", 2, dim=-1):
            k = ppl.sample("k", ppl.dist.Categorical(logits=ppl.xp.zeros(3)))
            ppl.sample("y", ppl.dist.Normal(ppl.param("means", MEANS)[k], 1.0), obs=y)

    def guide(y):
        with ppl.plate("data", len(y), dim=-2), ppl.plate("positions", 2, dim=-1):
            ppl.sample("k", ppl.dist.Categorical(logits=ppl.param("logits", LOGITS)))

    return pv.VAE(model, guide, ppl.name)


def test_a_discrete_latent_gets_an_unbiased_gradient(ppl):
    y, q = f32([[1.5, -0.5]]), softmax(LOGITS)
    cost = log_softmax(LOGITS) + np.log(3) - norm(MEANS).logpdf(y.T)
    exact = {
        "logits": (q * (cost - (cost @ q)[:, None])).sum(0),
        "means": (q * (MEANS - y.T)).sum(0),
    }
    value, gradient = ours(mixture(ppl), y, pv.ELBO(particles=200_000))
    assert value == pytest.approx((cost @ q).sum(), abs=0.02)
    assert_close(gradient, exact, 0.02)


@pytest.mark.parametrize("backend", ["pyro"])
def test_the_score_function_estimator_is_pyros_own(ppl):
    vae, y = mixture(ppl), f32(np.random.default_rng(0).normal(size=(6, 2)))
    assert_same(ours(vae, y, pv.ELBO()), theirs(vae, y, stock(ppl)))


@pytest.mark.filterwarnings("ignore::ppl_vae.errors.EagerWarning")
@pytest.mark.parametrize(
    "name", ["Trace_ELBO", "TraceMeanField_ELBO", "TraceGraph_ELBO", "RenyiELBO"]
)
def test_fit_takes_stock_elbos(ppl, fit, name):
    problem = LinearGaussian(ppl)
    y, best = problem.data(100), problem.log_evidence(problem.data(100)).mean()
    problem.A = 0 * problem.A
    vae = problem.vae()
    fit(vae, y, stock(ppl, name), steps=120, batch_size=64, lr=0.03, schedule="cosine")
    assert pv.evaluate(vae, y, draws=100).elbo.mean() > best - 0.3


def test_fit_refuses_stock_elbos_that_would_be_wrong(ppl, fit):
    mean_field, y = stock(ppl, "TraceMeanField_ELBO"), np.ones((4, 2))
    cases = [
        (chain(ppl, bottom_up=True), y[:, 0], mean_field, "draws 'z1' before"),
        (chain(ppl, False, prior_scale=2.0), y[:, 0], mean_field, "own scale"),
        (mixture(ppl), y, mean_field if ppl.name == "pyro" else stock(ppl), "no gradient.*'k'"),
        (LinearGaussian(ppl, size=50).vae(), np.ones((4, 3)), stock(ppl, "RenyiELBO"), "scaled"),
    ]
    for vae, data, elbo, message in cases:
        with pytest.raises(pv.ProgramError, match=message):
            fit(vae, data, elbo, steps=1)
