"""Each likelihood against exact arithmetic and SciPy, in float32, far out and near in."""

import itertools

import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, special, stats
from support import f32

from ppl_vae import likelihoods as lk
from ppl_vae.likelihoods.counts import NegativeBinomialCounts

DRAWS = 20_000


def on(ppl, fn, *arrays):
    device = ppl.store((), "family").device
    placed = [ppl.asarray(f32(x), device) for x in arrays]
    return ppl.to_numpy(ppl.compile(fn, device)(0, *placed))


def bound(ppl, likelihood, output):
    """The distribution of single values, with the likelihood's weights as they start."""
    sized = likelihood.sized((1,))
    for name, value in vars(sized).items():
        if isinstance(value, np.ndarray):
            setattr(sized, name, ppl.xp.asarray(value))
    sized.ppl = ppl
    return sized.elementwise(output)


def exact_nb(k, log_mean, log_r):
    mean, r = mp.exp(log_mean), mp.exp(log_r)
    ways = mp.loggamma(k + r) - mp.loggamma(r) - mp.loggamma(k + 1)
    return ways + r * mp.log(r / (r + mean)) + k * mp.log(mean / (r + mean))


def exact_zinb(k, log_mean, logit):
    zero = 1 / (1 + mp.exp(-logit))
    return mp.log(zero * (k == 0) + mp.exp(exact_nb(k, log_mean, 0)) / (1 + mp.exp(logit)))


def exact_t(df):
    constant = (
        mp.loggamma(mp.mpf(df + 1) / 2) - mp.loggamma(mp.mpf(df) / 2) - mp.log(df * mp.pi) / 2
    )
    return lambda y, loc: constant - (df + 1) / 2 * mp.log1p((y - loc) ** 2 / df)


LOGITS = [-1e4, -50, -16, -0.26, -0.24, -1e-6, 0, 1e-3, 0.3, 20, 1e4]
COUNTS = [0, 1, 2, 3, 5, 30, 1000, 1e6, 1.001e6]
LOG_MEANS = [-80, -10, 0, 1.1, 6.9, np.log(1e6), 30]
REALS = [-1e6, -3, 0, 1e-4, 2, 1e12]
# Each case: a distribution, its exact log-density, and values of y and of each parameter.
CASES = {
    "continuous bernoulli": (
        lambda ppl, x: bound(ppl, lk.ContinuousBernoulli(), x),
        lambda y, x: x * y + mp.log(x / mp.expm1(x)) if x else 0,
        [[0, 1e-3, 0.5, 1], LOGITS],
    ),
    "poisson": (
        lambda ppl, x: bound(ppl, lk.Poisson(), x),
        lambda k, x: k * x - mp.exp(x) - mp.loggamma(k + 1),
        [COUNTS, LOG_MEANS],
    ),
    "negative binomial": (
        NegativeBinomialCounts,
        exact_nb,
        [COUNTS, LOG_MEANS, [-20, -5, 0, 1.4, 9, 14, 20]],
    ),
    "zero-inflated": (
        lambda ppl, *x: bound(ppl, lk.ZeroInflatedNegativeBinomial(), ppl.xp.stack(x, axis=-1)),
        exact_zinb,
        [COUNTS, LOG_MEANS, [-60, 0.3, 60]],
    ),
    "student": (lambda ppl, x: bound(ppl, lk.StudentT(1.0, df=1), x), exact_t(1), [REALS, REALS]),
    "nearly normal student": (
        lambda ppl, x: bound(ppl, lk.StudentT(1.0, df=1e7), x),
        exact_t(10**7),
        [REALS, REALS],
    ),
    "categorical": (
        lambda ppl, *x: bound(ppl, lk.Categorical(2), ppl.xp.stack(x, axis=-1)),
        lambda k, *x: x[int(k)] - mp.log(mp.exp(x[0]) + mp.exp(x[1])),
        [[0, 1], LOGITS, [-1e4, 0, 7]],
    ),
    "bernoulli": (
        lambda ppl, x: bound(ppl, lk.Bernoulli(), x),
        lambda y, x: y * x - mp.log1p(mp.exp(x)),
        [[0, 1], LOGITS],
    ),
    "normal": (
        lambda ppl, x: bound(ppl, lk.Normal(floor=0.5, unit=1e-6), x),
        lambda y, x: -((y * 1e6 - x) ** 2) / 4.5 - mp.log(1.5e-6 * mp.sqrt(2 * mp.pi)),
        [[-1, 0, 3e-6], REALS[1:]],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_densities_are_accurate_and_have_finite_gradients_at_extremes(ppl, case):
    make, exact, axes = CASES[case]
    points = f32(list(itertools.product(*axes)))

    def with_gradient(y, *parameters):
        def summed(at):
            log_prob = make(ppl, *at).log_prob(y)
            return ppl.xp.sum(log_prob), log_prob

        return ppl.calculus.gradient(summed, list(parameters))

    gradients, found = on(ppl, with_gradient, *points.T)
    with mp.workdps(60):
        expected = [float(exact(*map(mp.mpf, point.tolist()))) for point in points]
    # Near a mean of 10^6, the rounding of its log alone moves the density by 0.001 nats.
    room = np.where((points[:, 0] >= 1e6) & (np.abs(expected) < 100), 2e-3, 2e-5)
    assert (np.abs(found - expected) <= room + 1e-5 * np.abs(expected)).all()
    assert np.isfinite(gradients).all()


def zinb_pmf(k):
    return special.expit(0.4) * (k == 0) + special.expit(-0.4) * stats.nbinom(1, 1 / 4).pmf(k)


ORDINARY = {
    "poisson": ([np.log(3)], stats.poisson(3).pmf),
    "negative binomial": ([np.log(3), np.log(2)], stats.nbinom(2, 2 / 5).pmf),
    "zero-inflated": ([np.log(3), 0.4], zinb_pmf),
    "categorical": ([0.0, 1.0], stats.bernoulli(special.expit(1)).pmf),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_counts_sum_to_one_and_are_drawn_by_their_probabilities(ppl, case):
    (parameters, pmf), values = ORDINARY[case], np.arange(DRAWS) % 100

    def facts(y, *x):
        made = CASES[case][0](ppl, *x)
        made = made if hasattr(made, "sample") else ppl.distribution(made)
        return made.log_prob(y)[:100], ppl.calculus.draw(made), made.mean[0]

    log_prob, draws, mean = on(ppl, facts, values, *(np.full(DRAWS, x) for x in parameters))
    expected = pmf(np.arange(100))
    np.testing.assert_allclose(np.exp(log_prob), expected, atol=2e-6)
    assert np.exp(log_prob).sum() == pytest.approx(1, abs=1e-5)
    shares = np.bincount(draws.astype(int), minlength=100) / DRAWS
    np.testing.assert_allclose(shares, expected, atol=0.012)
    assert mean == pytest.approx(1 if case == "categorical" else expected @ np.arange(100), 1e-5)


def test_continuous_values_integrate_to_one_and_are_drawn_by_their_densities(ppl):
    grid, logits = np.linspace(0, 1, 2001), np.array([-30, -0.2, 0, 0.3, 4])

    def facts(y, x):
        unit, student = bound(ppl, lk.ContinuousBernoulli(), x), bound(ppl, lk.StudentT(2.0), x)
        draw = ppl.calculus.draw
        return unit.log_prob(y), draw(unit), unit.mean[0], student.log_prob(y), draw(student)

    log_prob, draws, mean, log_t, t = on(ppl, facts, *np.broadcast_arrays(grid[:, None], logits))
    density = np.exp(log_prob)
    np.testing.assert_allclose(integrate.simpson(density, x=grid, axis=0), 1, atol=1e-5)
    np.testing.assert_allclose(integrate.simpson(density.T * grid, x=grid), mean, atol=1e-5)
    for own, sample in zip(density.T, draws.T, strict=True):
        cdf = integrate.cumulative_trapezoid(own, grid, initial=0)
        assert stats.kstest(np.interp(sample, grid, cdf), "uniform").pvalue > 1e-3
    np.testing.assert_allclose(log_t, stats.t(4, logits, 2).logpdf(grid[:, None]), rtol=1e-5)
    assert stats.kstest((t - logits).ravel(), stats.t(4, 0, 2).cdf).pvalue > 1e-3
