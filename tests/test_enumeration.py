"""Marked sites are summed out exactly, or refused."""

import itertools

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp
from scipy.stats import norm
from support import assert_close, assert_same, f32, ours, stock, theirs, weights_of

import ppl_vae as pv

MARK = {"enumerate": "parallel"}
Y = f32(np.random.default_rng(0).normal(size=(4, 3)))
START = {
    "prior": f32([0.2, -0.4]),
    "table": f32([[0.5, 0, -1], [-0.3, 0.8, 0]]),
    "means": f32([-1, 0.2, 1.5]),
    "q_class": f32([0.3, -0.2]),
    "q_code": f32([0.7, 0, -0.5]),
}


def two_levels(ppl, in_guide, mixing=None):
    """A class for each example, and a code for each of its three positions."""
    dist, xp = ppl.dist, ppl.xp

    def param(name):
        return ppl.param(name, START[name])

    def model(y):
        prior, table, means = map(param, ("prior", "table", "means"))
        with ppl.plate("data", len(y), dim=-2):
            k = ppl.sample(
                "k", dist.Categorical(logits=prior), infer={} if "k" in in_guide else dict(MARK)
            )
            with ppl.plate("positions", 3, dim=-1):
                c = ppl.sample(
                    "c",
                    dist.Categorical(logits=table[k]),
                    infer={} if "c" in in_guide else dict(MARK),
                )
                loc = means[c] + 0.5 * k
                if mixing:
                    loc = loc + ppl.param("blur", f32(0)) * xp.roll(loc, 1, axis=mixing)
                ppl.sample("y", dist.Normal(loc, 1.0), obs=y)

    def guide(y):
        with ppl.plate("data", len(y), dim=-2):
            if "k" in in_guide:
                logits = param("q_class") * y[:, :1, None]
                k = ppl.sample("k", dist.Categorical(logits=logits), infer=dict(MARK))
            if "c" in in_guide:
                with ppl.plate("positions", 3, dim=-1):
                    logits = param("q_code") * (y + k)[..., None]
                    ppl.sample("c", dist.Categorical(logits=logits), infer=dict(MARK))

    return pv.VAE(model, guide, ppl.name)


def brute_force(w, in_guide):
    """log p(y, k, c) and the ELBO, from all 2 x 27 states of each example."""
    w = {name: np.float64(x) for name, x in (START | w).items()}
    codes = np.array(list(itertools.product(range(3), repeat=3)))
    joint, log_q = np.zeros((2, 4, 2, 27))
    for (row, y), k, (state, c) in itertools.product(enumerate(Y), range(2), enumerate(codes)):
        likelihood = -((y - w["means"][c] - 0.5 * k) ** 2) / 2 + norm.logpdf(0)
        joint[row, k, state] = (
            log_softmax(w["prior"])[k] + (log_softmax(w["table"][k])[c] + likelihood).sum()
        )
        log_q[row, k, state] = log_softmax(w["q_code"] * (y + k)[:, None], 1)[range(3), c].sum()
    if "c" not in in_guide:
        log_q = log_softmax(joint, 2)
    by_guide = log_softmax(w["q_class"] * Y[:, :1], 1)
    log_q += (by_guide if in_guide else log_softmax(logsumexp(joint, 2), 1))[..., None]
    return joint, (np.exp(log_q) * (joint - log_q)).sum((1, 2))


def numerical_gradient(fn, weights):
    gradient = {name: np.zeros(x.shape) for name, x in weights.items()}
    for name, x in weights.items():
        for index in np.ndindex(x.shape):
            step = np.zeros(x.shape)
            step[index] = 1e-4
            gradient[name][index] = (
                fn(weights | {name: x + step}) - fn(weights | {name: x - step})
            ) / 2e-4
    return gradient


@pytest.mark.parametrize("in_guide", ["", "k", "kc"])
def test_values_and_gradients_equal_brute_force_and_the_stock_elbo(ppl, in_guide):
    vae = two_levels(ppl, in_guide)
    result, (joint, elbo) = ours(vae, Y, pv.ELBO()), brute_force({}, in_guide)
    gradient = numerical_gradient(lambda w: -brute_force(w, in_guide)[1].sum(), weights_of(vae))
    assert_same(result, (-elbo.sum(), gradient))
    assert_same(result, theirs(vae, Y, stock(ppl, "TraceEnum_ELBO", max_plate_nesting=2)))
    score = pv.evaluate(vae, Y, draws=2)
    np.testing.assert_allclose(score.elbo, elbo, rtol=1e-5)
    np.testing.assert_allclose(score.log_evidence, logsumexp(joint, (1, 2)), rtol=1e-5)


def test_encode_draws_a_model_only_site_from_its_posterior(ppl):
    posterior = np.exp(log_softmax(brute_force({}, "")[0][0].ravel()))
    vae = two_levels(ppl, "")
    drawn = vae.encode(np.repeat(Y[:1], 30_000, 0))
    states = drawn["k"][:, 0] * 27 + drawn["c"] @ [9, 3, 1]
    np.testing.assert_allclose(np.bincount(states, minlength=54) / 30_000, posterior, atol=0.008)


@pytest.mark.parametrize("in_guide", ["", "kc"])
def test_mixing_is_refused_even_at_a_zero_start(ppl, fit, in_guide):
    vae = two_levels(ppl, in_guide, mixing=-1)
    for call in (
        lambda: fit(vae, Y, steps=1),
        lambda: fit(vae, Y, stock(ppl, "TraceEnum_ELBO"), steps=1),
        lambda: pv.evaluate(vae, Y),
    ):
        with pytest.raises(pv.ProgramError, match=r"'c' cannot be enumerated.*'y' mixes.*EMVAE"):
            call()


def grid_of_bits(ppl, count):
    def model(y, known):
        with ppl.plate("data", len(y)):
            prior = ppl.dist.Bernoulli(logits=0.4 * ppl.xp.ones(count)).mask(~known)
            b = ppl.sample("b", prior.to_event(1), infer=dict(MARK))
            mixed = ppl.xp.sum(ppl.xp.where(known, 1.0, b), axis=-1)
            ppl.sample("y", ppl.dist.Normal(mixed, 1.0), obs=y)

    return pv.VAE(model, lambda y, known: None, ppl.name)


def test_a_joint_event_may_mix_and_masked_units_count_once(ppl):
    known = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 1]], bool)
    expected = []
    for fixed in known.sum(1):
        states = np.array(list(itertools.product([0, 1], repeat=3 - fixed)))
        prior = (0.4 * states - np.logaddexp(0, 0.4)).sum(1)
        expected.append(logsumexp(prior + norm(fixed + states.sum(1)).logpdf(1.0)))
    score = pv.evaluate(grid_of_bits(ppl, 3), (np.ones(3), known), draws=1)
    assert_close({"a": score.elbo, "b": score.log_evidence}, {"a": expected, "b": expected}, 1e-5)


def test_too_many_states_are_refused_with_their_count(ppl):
    with pytest.raises(pv.ProgramError, match="1,073,741,824 joint states"):
        pv.evaluate(grid_of_bits(ppl, 30), (np.ones(3), np.zeros((3, 30), bool)))


def test_a_plate_beside_the_data_plate_is_no_part_of_it(ppl):
    def model(y):
        with ppl.plate("components", 3):
            means = ppl.sample("means", ppl.dist.Normal(0.0, 2.0))
        with ppl.plate("data", len(y)):
            k = ppl.sample("k", ppl.dist.Categorical(logits=ppl.xp.zeros(3)), infer=dict(MARK))
            ppl.sample("y", ppl.dist.Normal(means[k], 1.0), obs=y)

    def guide(y):
        with ppl.plate("components", 3):
            ppl.sample("means", ppl.dist.Delta(ppl.param("means_map", START["means"])))

    vae, y = pv.VAE(model, guide, ppl.name), Y[:, 0]
    assert_same(
        ours(vae, y, pv.ELBO()), theirs(vae, y, stock(ppl, "TraceEnum_ELBO", max_plate_nesting=1))
    )


def test_codes_that_a_decoder_spreads_over_other_pixels_are_refused(ppl):
    def model(y):
        with ppl.plate("data", len(y), dim=-2):
            with ppl.plate("codes", 2, dim=-1):
                c = ppl.sample("c", ppl.dist.Bernoulli(logits=ppl.xp.zeros(1)), infer=dict(MARK))
            with ppl.plate("pixels", 3, dim=-1):
                ppl.sample("y", ppl.dist.Normal(c @ ppl.param("table", START["table"]), 1.0), obs=y)

    with pytest.raises(pv.ProgramError, match="'y' mixes"):
        pv.evaluate(pv.VAE(model, lambda y: None, ppl.name), Y)
