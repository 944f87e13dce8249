"""Draws from both joint distributions, and GaussianVAE's own options."""

import numpy as np
import pytest
from support import LinearGaussian, bits, f32, ours, perturb

import ppl_vae as pv
from ppl_vae.models import CategoricalVAE, GaussianVAE, HelmholtzMachine


def test_both_joints_have_their_closed_form_moments(ppl):
    problem = LinearGaussian(ppl)
    vae, y = problem.vae(), problem.data(20_000)
    joint = vae.generator_joint(20_000, like=y[:3])
    covariance = np.block(
        [[np.eye(2), problem.W], [problem.W.T, problem.W.T @ problem.W + 0.49 * np.eye(3)]]
    )
    np.testing.assert_allclose(np.cov(np.hstack([joint["z"], joint["y"]]).T), covariance, atol=0.05)
    joint = vae.encoder_joint(y)
    np.testing.assert_array_equal(joint["y"], y)
    np.testing.assert_allclose((joint["z"] - y @ problem.A).std(0), np.exp(problem.s), rtol=0.03)


def test_encode_decode_and_reconstruct_really_draw(ppl):
    problem = LinearGaussian(ppl)
    vae, y = problem.vae(), problem.data(20_000)
    z, mean = y @ problem.A, y @ problem.A @ problem.W
    np.testing.assert_allclose(vae.encode(y, mean=True), z, atol=1e-5)
    np.testing.assert_allclose(vae.decode(z, mean=True), mean, atol=1e-5)
    np.testing.assert_allclose(vae.reconstruct(y, mean=True), mean, atol=1e-5)
    np.testing.assert_allclose((vae.decode(z) - mean).std(0), 0.7, rtol=0.03)
    spread = np.sqrt(0.49 + np.exp(2 * problem.s) @ problem.W**2)
    np.testing.assert_allclose((vae.reconstruct(y) - mean).std(0), spread, rtol=0.03)
    assert not np.array_equal(vae.generate(4), vae.generate(4))
    np.testing.assert_array_equal(vae.generate(4, seed=3), vae.generate(4, seed=3))
    with pytest.raises(pv.DataError, match=r"'z'.*\('examples', 2\)"):
        vae.decode(np.zeros((4, 3)))


def test_conditioning_stays_real_and_observations_return_in_the_datas_form(ppl):
    def model(x, y):
        with ppl.plate("data", len(y)):
            ppl.sample(
                "late",
                ppl.dist.Normal(x[:, None] + ppl.xp.arange(2), 1e-3).to_event(1),
                obs=y[:, :, 1],
            )
            ppl.sample(
                "early",
                ppl.dist.Normal(-x[:, None] * ppl.xp.ones(2), 1e-3).to_event(1),
                obs=y[:, :, 0],
            )

    vae = pv.VAE(model, lambda x, y: None, ppl.name)
    drawn = vae.generate(3, like=(f32([10, 20]), np.zeros((2, 2, 2))))
    expected = [[[-x, x], [-x, x + 1]] for x in (10, 20, 10)]
    np.testing.assert_allclose(drawn, expected, atol=0.01)
    with pytest.raises(pv.DataError, match="like="):
        vae.generate(3)


def test_a_model_that_reads_its_data_cannot_generate(ppl):
    def model(y):
        with ppl.plate("data", len(y)):
            ppl.sample("first", ppl.dist.Normal(0.0, 1.0), obs=y[:, 0])
            ppl.sample(
                "second", ppl.dist.Normal(ppl.param("w", f32(0)) * y[:, 0], 1.0), obs=y[:, 1]
            )

    with pytest.raises(pv.ProgramError, match="'second' depends on argument 0"):
        pv.VAE(model, lambda y: None, ppl.name).generate(like=np.ones((2, 2)))


def test_the_lectures_form_has_the_closed_l2_loss(backend):
    vae = perturb(GaussianVAE(5, 2, hidden=(), unit_variance=True, backend=backend))
    y = f32(np.random.default_rng(0).normal(size=(4, 5)))
    z, weight = vae.encode(y, mean=True), np.asarray(vae.params["decoder.layers.0.weight"])
    # With a linear decoder, E|y - dec(z + eps)|^2 = |y - dec(z)|^2 + |W|^2.
    squares = (z**2).sum(1) + ((y - vae.decode(z, mean=True)) ** 2).sum(1) + (weight**2).sum()
    loss = squares / 2 + 5 / 2 * np.log(2 * np.pi)
    assert ours(vae, y, pv.ELBO(50_000))[0] == pytest.approx(loss.sum(), rel=3e-3)
    np.testing.assert_allclose(pv.evaluate(vae, y, draws=50_000).elbo, -loss, rtol=1e-2)


def test_a_normal_likelihood_learns_each_features_scale(backend, fit):
    y = np.random.default_rng(0).normal(size=(2000, 2)) * [0.05, 1]
    vae = GaussianVAE(2, 1, "normal", hidden=8, backend=backend)
    fit(vae, y, steps=600, lr=0.01, schedule="cosine")
    np.testing.assert_allclose(vae.generate(4000).std(0), [0.05, 1], rtol=0.15)


@pytest.mark.parametrize("grey", [np.full((1, 4), 0.2), np.full((1, 4), 51, np.uint8)])
def test_dynamic_binarization_redraws_on_each_step(ppl, fit, grey):
    def model(y):
        w = ppl.param("w", f32(0))
        with ppl.plate("data", len(y)):
            ppl.factor("ones", ppl.xp.sum(y, axis=1) + 0 * w)

    vae = pv.VAE(model, lambda y: None, ppl.name, binarize="dynamic")
    ones = fit(vae, grey, steps=2000).reconstruction
    assert (ones.mean(), ones.var()) == pytest.approx((0.8, 0.64), abs=0.07)
    with pytest.raises(pv.DataError, match="divide"):
        fit(vae, np.full((1, 4), 51.0), steps=1)


@pytest.mark.parametrize("shape", [(7, 5), (6, 6, 3)])
def test_convolutional_networks_learn_at_any_size(backend, fit, shape):
    y = bits(64, shape)
    vae = GaussianVAE(shape, 2, network="conv", hidden=(4, 8), backend=backend)
    fit(vae, y, steps=150, batch_size=16, lr=0.02)
    assert ((vae.reconstruct(y, mean=True) > 0.5) == y).mean() > 0.9


def test_discrete_latents_are_decoded_as_given(backend):
    machine, y = perturb(HelmholtzMachine((3, 3), 4, backend=backend)), bits(5)
    decoded = machine.decode(machine.encode(y, mean=True), mean=True)
    np.testing.assert_allclose(decoded, machine.reconstruct(y, mean=True), atol=1e-6)
    with pytest.raises(pv.DataError, match="classes 0 to 2"):
        CategoricalVAE((3, 3), 3, latent=0, hidden=4, backend=backend).decode([1, 7])
