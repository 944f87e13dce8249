"""Each gradient estimator's mean against its own exact K-particle target."""

import itertools

import numpy as np
import pytest
from scipy.special import log_expit, log_softmax, logsumexp, softmax
from support import LinearGaussian, assert_close, assert_same, f32, ours, weights_of
from test_enumeration import numerical_gradient

import ppl_vae as pv

K, ROWS = 3, 60_000
START = {
    "prior": f32([0.3, 0, -0.6]),
    "emit": f32([-1.5, 0.3, 2]),
    "q": f32([[0.5, 0, 0], [0, -0.4, 0.3]]),
}


def three_states(ppl, infer=None):
    def param(name):
        return ppl.param(name, START[name])

    def model(y):
        with ppl.plate("data", len(y)):
            k = ppl.sample("k", ppl.dist.Categorical(logits=param("prior")))
            ppl.sample("y", ppl.dist.Bernoulli(logits=param("emit")[k]), obs=y)

    def guide(y):
        logits = y[:, None] * param("q")[1] + (1 - y[:, None]) * param("q")[0]
        with ppl.plate("data", len(y)):
            ppl.sample("k", ppl.dist.Categorical(logits=logits), infer=infer)

    return pv.VAE(model, guide, ppl.name)


def log_joint(w):
    """As (y, k)."""
    return log_softmax(w["prior"]) + log_expit(np.outer([-1, 1], w["emit"]))


def targets(w, particles):
    """At y = 1. What a gradient does not pass through is taken at the starting weights."""
    draws = np.array(list(itertools.product(range(3), repeat=particles)))
    log_p, log_q = log_joint(w)[1][draws], log_softmax(w["q"][1])[draws]
    fixed_q = log_softmax(START["q"][1])[draws]
    weights = np.exp(fixed_q.sum(1, keepdims=True)) * softmax(
        log_joint(START)[1][draws] - fixed_q, 1
    )
    return {
        "iwae": -np.exp(log_q.sum(1)) @ (logsumexp(log_p - log_q, 1) - np.log(particles)),
        "m": -(weights * log_p).sum(),
        "wake": -(weights * log_q).sum(),
        "sleep": -(np.exp(log_joint(START)) * log_softmax(w["q"], 1)).sum(),
    }


@pytest.mark.parametrize(
    ("objective", "mix"),
    [
        (pv.IWAE(K), {"iwae": 1}),
        (pv.EMVAE(), {"m": 1, "sleep": 1}),
        (pv.EMVAE(K, wake=0.3, dreams=2), {"m": 1, "wake": 0.3, "sleep": 0.7}),
        (pv.EMVAE(K, wake=1.0), {"m": 1, "wake": 1}),
        (pv.EMVAE(phases="M"), {"m": 1}),
        (pv.EMVAE(phases="E"), {"sleep": 1}),
    ],
)
def test_discrete_estimators(ppl, objective, mix):
    def target(w):
        return sum(share * targets(w, objective.particles)[part] for part, share in mix.items())

    value, gradient = ours(three_states(ppl), np.ones(ROWS), objective)
    assert value / ROWS == pytest.approx(target(START), abs=0.012)
    start = {name: np.float64(x) for name, x in START.items()}
    assert_close(
        {n: g / ROWS for n, g in gradient.items()}, numerical_gradient(target, start), 0.006
    )


@pytest.mark.parametrize("objective", [pv.IWAE(2), pv.EMVAE(2, wake=1.0)])
def test_marked_sites_get_exact_weights(ppl, objective):
    posterior = softmax(log_joint(START)[1])

    def target(w):
        return -logsumexp(log_joint(w)[1]) - posterior @ log_softmax(w["q"][1])

    gradient = ours(three_states(ppl, {"enumerate": "parallel"}), np.ones(1), objective)[1]
    start = {name: np.float64(x) for name, x in START.items()}
    assert_close(gradient, numerical_gradient(target, start))


CHAIN = {
    "shared": f32(0.8),
    "decoder": f32(1.2),
    "first": f32(0.3),
    "second": f32(0.2),
    "s": f32(-0.1),
}


def top_down(ppl):
    """z1 -> z2 -> y. The guide corrects the prior's mean of z2, and so shares its weight."""

    def param(name):
        return ppl.param(name, CHAIN[name])

    def model(y):
        with ppl.plate("data", len(y)):
            z1 = ppl.sample("z1", ppl.dist.Normal(0.0, 1.0))
            z2 = ppl.sample("z2", ppl.dist.Normal(param("shared") * z1, 1.0))
            ppl.sample("y", ppl.dist.Normal(param("decoder") * z2, 1.0), obs=y)

    def guide(y):
        scale = ppl.xp.exp(param("s"))
        with ppl.plate("data", len(y)):
            z1 = ppl.sample("z1", ppl.dist.Normal(param("first") * y, scale))
            ppl.sample(
                "z2", ppl.dist.Normal(param("shared") * z1 + param("second") * (y - z1), scale)
            )

    return pv.VAE(model, guide, ppl.name)


def test_doubly_reparameterized_gradients_are_right_for_a_hierarchy(ppl):
    nodes, masses = np.polynomial.hermite_e.hermegauss(24)
    e1, e2 = (x.ravel() for x in np.meshgrid(nodes, nodes))
    mass = np.outer(masses, masses).ravel() / (2 * np.pi)

    def two_particle_loss(w, y=1.5):
        z1 = w["first"] * y + np.exp(w["s"]) * e1
        z2 = w["shared"] * z1 + w["second"] * (y - z1) + np.exp(w["s"]) * e2
        squares = (
            z1**2 + (z2 - w["shared"] * z1) ** 2 + (y - w["decoder"] * z2) ** 2 - e1**2 - e2**2
        )
        log_w = 2 * w["s"] - (squares + np.log(2 * np.pi)) / 2
        return -mass @ (np.logaddexp.outer(log_w, log_w) - np.log(2)) @ mass

    vae, y = top_down(ppl), np.full(3 * ROWS, 1.5)
    assert pv.IWAE(2).prepared(vae.runtime.admit(y), 1, 1).doubly
    value, gradient = ours(vae, y, pv.IWAE(2))
    assert value / len(y) == pytest.approx(two_particle_loss(CHAIN), abs=0.01)
    exact = numerical_gradient(two_particle_loss, {n: np.float64(x) for n, x in CHAIN.items()})
    assert_close({name: g / len(y) for name, g in gradient.items()}, exact, 0.012)


def test_a_shared_weight_is_trained_by_its_owners_step_alone(ppl):
    y = f32([0.5, 1.5, -1])
    for owns, owner in (((), "M"), ("shared", "E")):
        for phase in "ME":
            gradient = ours(top_down(ppl), y, pv.EMVAE(phases=phase, encoder_owns=owns))[1]
            own = {"M": {"decoder"}, "E": {"first", "second", "s"}}[phase]
            assert {n for n in gradient if gradient[n]} == own | (
                {"shared"} if phase == owner else set()
            )


@pytest.mark.parametrize("objective", [pv.IWAE(200), pv.EMVAE(200, phases="M")])
def test_weights_are_normalized_for_each_example_at_any_batch_size_and_scale(ppl, objective):
    def exact(w):
        problem.W = w["W"]
        return -problem.log_evidence(y).sum()

    for rows, options, factor in (
        (128, {}, 1),
        (128, {"scale": 1 / 128}, 1 / 128),
        (128, {"size": 1280}, 10),
    ):
        problem = LinearGaussian(ppl, **options)
        y, vae = problem.data(rows), problem.vae()
        value, gradient = ours(vae, y, objective)
        start = {"W": np.float64(weights_of(vae)["W"])}
        if isinstance(objective, pv.IWAE):
            assert value / factor == pytest.approx(exact(start), rel=3e-3)
        np.testing.assert_allclose(
            gradient["W"] / factor, numerical_gradient(exact, start)["W"], atol=2.5
        )


def test_one_particle_iwae_is_the_path_derivative_elbo(ppl):
    problem = LinearGaussian(ppl)
    vae, y = problem.vae(), problem.data(5)
    assert_same(ours(vae, y, pv.IWAE(1)), ours(vae, y, pv.ELBO(path_derivative=True)))
