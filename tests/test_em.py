"""Where EM-VAE ends up, and what it refuses."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from support import LinearGaussian, assert_close, bits, f32, weights_of

import ppl_vae as pv
from ppl_vae import models

DECAY = {"lr": 0.03, "schedule": "cosine"}


def test_em_with_a_full_covariance_guide_reaches_maximum_likelihood(ppl, fit):
    problem = LinearGaussian(ppl)
    problem.W = 2 * problem.W
    y, problem.W = problem.data(500), LinearGaussian(ppl, seed=5).W

    def guide(y):
        xp = ppl.xp
        tril = xp.eye(2) * xp.exp(ppl.param("s", f32([0, 0]))) + xp.tril(
            xp.ones((2, 2)), k=-1
        ) * ppl.param("c", f32(0))
        with ppl.plate("data", len(y)):
            ppl.sample(
                "z", ppl.dist.MultivariateNormal(y @ ppl.param("A", 0 * problem.A), scale_tril=tril)
            )

    vae = pv.VAE(problem.model, guide, ppl.name)
    fit(vae, y, pv.EMVAE(), steps=2000, batch_size=500, **DECAY)
    # Tipping and Bishop's solution.
    values, vectors = np.linalg.eigh(y.T @ y / len(y))
    best = vectors[:, 1:] * np.maximum(values[1:] - 0.49, 0) @ vectors[:, 1:].T
    found = np.asarray(vae.params["W"])
    np.testing.assert_allclose(found.T @ found, best, atol=0.06)


def test_the_e_step_finds_marginal_variances_and_the_elbo_inverse_precisions(ppl, fit):
    problem = LinearGaussian(ppl)
    problem.W = f32([[1, 1, 0.3], [1, 0.8, -0.3]])
    precision = np.eye(2) + problem.W @ problem.W.T / 0.49
    by_dreams, by_elbo = problem.vae(example=np.zeros(3)), problem.vae()
    fit(by_dreams, None, pv.EMVAE(phases="E"), steps=1500, batch_size=256, **DECAY)
    rates = {"generator": 0.0, "encoder": 0.03}
    fit(by_elbo, problem.data(256), steps=1500, batch_size=256, lr=rates, schedule="cosine")
    variances = [np.exp(2 * weights_of(vae)["s"]) for vae in (by_dreams, by_elbo)]
    np.testing.assert_allclose(variances[0], np.diag(np.linalg.inv(precision)), rtol=0.04)
    np.testing.assert_allclose(variances[1], 1 / np.diag(precision), rtol=0.04)
    np.testing.assert_array_equal(by_dreams.params["W"], problem.W)


def test_with_an_exact_e_step_it_ends_where_classical_em_does(ppl, fit):
    rng = np.random.default_rng(0)
    y = f32(rng.normal(np.where(rng.random(300) < 0.3, -1.5, 1.5), 1))
    shares, means, scales = np.ones(2) / 2, np.array([-0.5, 0.5]), np.ones(2)

    def model(y):
        logits, loc, log_scale = (
            ppl.param(name, f32(x))
            for name, x in {"logits": [0, 0], "means": [-0.5, 0.5], "log_scale": [0, 0]}.items()
        )
        with ppl.plate("data", len(y)):
            k = ppl.sample(
                "k", ppl.dist.Categorical(logits=logits), infer={"enumerate": "parallel"}
            )
            ppl.sample("y", ppl.dist.Normal(loc[k], ppl.xp.exp(log_scale[k])), obs=y)

    vae = pv.VAE(model, lambda y: None, ppl.name)
    fit(vae, y, pv.EMVAE(phases="M"), steps=1000, batch_size=300, **DECAY)
    for _ in range(500):
        r = softmax(np.log(shares) + stats.norm(means, scales).logpdf(y[:, None]), 1)
        shares, means = r.mean(0), y @ r / r.sum(0)
        scales = np.sqrt((r * (y[:, None] - means) ** 2).sum(0) / r.sum(0))
    w = weights_of(vae)
    found = [softmax(w["logits"]), w["means"], np.exp(w["log_scale"])]
    np.testing.assert_allclose(found, [shares, means, scales], atol=2e-3)
    with pytest.raises(pv.ProgramError, match="E step has nothing to train"):
        fit(vae, y, pv.EMVAE(), steps=1)


def simulator(ppl, observe=lambda y: y.reshape(len(y), 2), reads=None, summary=False):
    """z ~ N(x, 1) and two y ~ N(z, 1), so that the posterior is N((x + sum y) / 3, 1 / 3)."""
    dist, xp = ppl.dist, ppl.xp

    def model(x, y, *_):
        with ppl.plate("data", len(y)):
            z = ppl.sample("z", dist.Normal(x, 1.0))
            loc = z[:, None] + (reads(y) if reads else xp.zeros(2))
            ppl.sample("y", dist.Normal(loc, 1.0).to_event(1), obs=observe(y))

    def guide(x, y, *rest):
        w = ppl.param("w", f32([0, 0, 0]))
        seen = rest[0] if summary else xp.sum(observe(y), axis=1)
        with ppl.plate("data", len(y)):
            ppl.sample("z", dist.Normal(w[0] * x + w[1] * seen, xp.exp(w[2])))

    return pv.VAE(model, guide, ppl.name)


# The real y is unrelated to z, so pairing it with dreamed z would teach the prior, w = (1, 0, 0).
DATA = np.random.default_rng(0).normal(size=256), np.random.default_rng(1).normal(size=(256, 1, 2))
POSTERIOR = [1 / 3, 1 / 3, np.log(1 / 3) / 2]


def test_dreams_reach_an_unchanged_guide_and_conditioning_stays_real(ppl, fit):
    vae = simulator(ppl)
    fit(vae, DATA, pv.EMVAE(phases="E"), steps=600, **DECAY)
    np.testing.assert_allclose(vae.params["w"], POSTERIOR, atol=0.02)
    with pytest.raises(pv.DataError, match="conditioning"):
        fit(vae, None, pv.EMVAE(phases="E"), steps=1)


def test_a_transformed_argument_needs_a_mapping_and_the_right_one(ppl, fit):
    vae = simulator(ppl, observe=lambda y: y[:, 0] / 10)

    def train(to_arguments, steps=1):
        fit(vae, DATA, pv.EMVAE(phases="E", to_arguments=to_arguments), steps=steps, **DECAY)

    with pytest.raises(pv.ProgramError, match=r"'y' does not observe.*to_arguments"):
        train(None)
    with pytest.raises(pv.ProgramError, match="do not hold the values of site 'y'"):
        train(lambda observed, x, y: (x, y))
    train(lambda observed, x, y: (x, 10 * observed["y"][:, None]), 600)
    np.testing.assert_allclose(vae.params["w"], POSTERIOR, atol=0.02)


def test_models_that_cannot_dream_truly_are_refused(ppl, fit):
    leaking = simulator(ppl, reads=lambda y: y[:, 0])
    with pytest.raises(pv.ProgramError, match=r"'y' reads argument 1.*wake=1.0"):
        fit(leaking, DATA, pv.EMVAE(), steps=1)
    fit(leaking, DATA, pv.EMVAE(5, wake=1.0), steps=3)
    assert np.asarray(leaking.params["w"]).all()
    with pytest.raises(pv.ProgramError, match="does not draw argument 2"):
        fit(simulator(ppl, summary=True), (*DATA, DATA[1].sum((1, 2))), pv.EMVAE(), steps=1)


def test_masked_entries_are_not_dreamed(ppl, fit):
    def model(y, seen):
        with ppl.plate("data", len(y)):
            z = ppl.sample("z", ppl.dist.Normal(0.0, 1.0))
            each = ppl.dist.Normal(z[:, None] + ppl.xp.zeros(2), 1.0)
            ppl.sample("y", each.mask(seen).to_event(1), obs=y)

    def guide(y, seen):
        with ppl.plate("data", len(y)):
            ppl.sample("z", ppl.dist.Normal(y @ ppl.param("w", f32([0, 0])), 0.7))

    vae, seen = pv.VAE(model, guide, ppl.name), np.tile([True, False], (128, 1))
    fit(vae, (1.0 * seen, seen), pv.EMVAE(phases="E"), steps=400, **DECAY)
    np.testing.assert_allclose(vae.params["w"], [0.5, 0], atol=0.02)


def test_alternating_phases_move_one_side_at_a_time(ppl, fit):
    def after(steps):
        vae = problem.vae()
        fit(vae, problem.data(20), pv.EMVAE(phases=(2, 3)), steps=steps, lr=0.1)
        return weights_of(vae)

    problem = LinearGaussian(ppl)
    after_m, after_e = after(2), after(5)
    np.testing.assert_array_equal(after_m["A"], problem.A)
    np.testing.assert_array_equal(after_e["W"], after_m["W"])
    assert (after_m["W"] != problem.W).all()
    assert (after_e["A"] != problem.A).all()


@pytest.mark.parametrize("objective", [pv.EMVAE(5, wake=0.5), pv.IWAE(5)])
def test_a_helmholtz_machine_learns_on_the_fast_step(backend, fit, objective):
    vae = models.HelmholtzMachine((3, 3), (3, 2), backend=backend)
    assert fit(vae, bits(200), objective, steps=400, lr=0.05).mode in ("traced", "compiled")
    assert pv.evaluate(vae, bits(200), draws=200).log_evidence.mean() > -2.9


def test_semi_supervised_vae_classifies_and_generates_a_class(backend, fit):
    y = bits(200)
    truth = ((y == y[0]).mean((1, 2)) > 0.5).astype(int)
    labels = np.where(np.arange(200) < 8, truth, np.nan)
    vae = models.SemiSupervisedVAE((3, 3), 2, latent=1, hidden=16, backend=backend)
    fit(vae, (y, labels), steps=300, lr=0.02)
    assert (vae.classify(y) == truth).mean() > 0.97
    assert (vae.classify(vae.generate(200, label=1)) == 1).mean() > 0.95
    # P(y) is the mean of P(y | k), and the classification loss is in neither.
    given = [pv.evaluate(vae, (y[:4], np.full(4, k)), draws=3000).log_evidence for k in (0, 1, -1)]
    assert_close({"p": np.logaddexp(*given[:2]) - np.log(2)}, {"p": given[2]}, 0.02)
    with pytest.raises(pv.DataError, match="hold 2"):
        fit(vae, (y, truth + 1), steps=1)


def test_whole_number_data_does_not_round_the_dreams(ppl, fit):
    vae = simulator(ppl)
    fit(vae, (DATA[0], (3 * DATA[1]).astype(int)), pv.EMVAE(phases="E"), steps=600, **DECAY)
    np.testing.assert_allclose(vae.params["w"], POSTERIOR, atol=0.02)


def test_leaks_through_a_sign_or_in_training_mode_alone_are_found(ppl, fit):
    with pytest.raises(pv.ProgramError, match="reads argument 1"):
        fit(simulator(ppl, reads=lambda y: 1.0 * (y[:, 0] > 0)), DATA, pv.EMVAE(), steps=1)
    model, guide = simulator(ppl, reads=lambda y: y[:, 0]).runtime.pair("full")
    honest = simulator(ppl).runtime.pair("full")[0]
    vae = pv.VAE(
        lambda x, y, train=True: (model if train else honest)(x, y),
        lambda x, y, train=True: guide(x, y),
        ppl.name,
        eval_kwargs={"train": False},
    )
    with pytest.raises(pv.ProgramError, match="reads argument 1"):
        fit(vae, DATA, pv.EMVAE(), steps=1)
