"""The reference chains against NumPyro's NUTS and conjugate posteriors."""

import jax
import numpy as np
import pytest
from known_posteriors import CORRELATED, scalar_vae
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.diagnostics import convergence, reference_posterior

Y = np.array([[0.5, 1.0], [-1.0, 2.5]], np.float32)


def awkward(backend):
    """A real, a positive and a simplex latent, and one whose support depends on another."""
    ppl = get_backend(backend)
    dist, xp = ppl.dist, ppl.xp

    def latents():
        z = ppl.sample("z", dist.Normal(xp.zeros(2), 1.0).to_event(1))
        size = ppl.sample("size", dist.LogNormal(0.0, 0.5))
        part = ppl.sample("part", dist.Uniform(0 * size, size))
        return z, part, ppl.sample("shares", dist.Dirichlet(2 * xp.ones(3)))

    def model(y):
        with ppl.plate("data", y.shape[0]):
            z, part, shares = latents()
            mean = xp.tanh(z) + 0.3 * z[:, :1] + part[:, None] + 2 * shares[:, :2]
            ppl.sample("y", dist.Normal(mean, 0.6).to_event(1), obs=y)

    def guide(y):
        with ppl.plate("data", y.shape[0]):
            latents()

    return pv.VAE(model, guide, backend), model


@pytest.fixture(scope="module")
def nuts():
    mcmc = MCMC(NUTS(awkward("numpyro")[1]), num_warmup=300, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), Y)
    return {name: np.asarray(z) for name, z in mcmc.get_samples().items()}


def test_constrained_latents_match_nuts(backend, nuts):
    found = reference_posterior(awkward(backend)[0], Y, chains=16, progress=False)
    assert found.converged.all() and not found.missed_mode.any()
    for index in range(len(Y)):
        for name, ours in found.usable(index).items():
            theirs = nuts[name][:, index]
            assert stats.ks_2samp(ours, theirs, axis=0).statistic.max() < 0.06, name


def test_a_correlated_posterior_has_its_closed_form_moments():
    y = CORRELATED.draw(4)
    found = reference_posterior(CORRELATED.vae("numpyro"), y, draws=500, progress=False)
    for index, mean in enumerate(CORRELATED.mean(y)):
        z = found.usable(index)["z"]
        np.testing.assert_allclose(z.mean(axis=0), mean, atol=0.06)
        np.testing.assert_allclose(np.cov(z.T), CORRELATED.covariance, atol=0.06)


def test_each_example_tunes_itself_to_its_own_scale():
    """The larger a count, the narrower its rate's posterior: here by a factor of 30."""
    vae = scalar_vae(
        "pyro",
        lambda ppl: ppl.dist.Gamma(2.0, 0.01),
        lambda ppl, y: ppl.dist.Gamma(1 + y / 2, 0.5),
        lambda ppl, z: ppl.dist.Poisson(z),
    )
    y = np.array([0, 30, 2000], np.float32)
    found = reference_posterior(vae, y, progress=False)
    np.testing.assert_allclose(found.stats["acceptance_rate"].mean(axis=(0, 1)), 0.8, atol=0.1)
    for index, count in enumerate(y):
        truth = stats.gamma(2 + count, scale=1 / 1.01)
        assert stats.kstest(found.usable(index)["z"], truth.cdf).statistic < 0.07


def test_failed_chains_are_flagged_and_disagreement_is_seen():
    position = np.random.default_rng(0).normal(size=(6, 200, 2))
    log_joint, acceptance = -(position**2).sum(axis=-1) / 2, np.full((6, 200), 0.8)
    diverging = np.zeros((6, 200), bool)
    position[0], acceptance[0] = 1.0, 0.0
    diverging[1, :40] = True
    log_joint[2] -= 20
    position[3], log_joint[3] = position[3] * 1e-2, log_joint[3] + 9.2  # higher, with equal mass
    status = convergence.chain_status(position, log_joint, acceptance, diverging)
    assert status.tolist() == ["stuck", "stuck", "stranded", "ok", "ok", "ok"]
    assert convergence.mixing(position[4:], log_joint[4:]).r_hat < convergence.WORST_R_HAT
    assert convergence.mixing(position[3:], log_joint[3:]).r_hat > 1.3
    frozen = np.repeat([[0.0], [1.0]], 200, axis=1)
    assert convergence.mixing(frozen[..., None], 0 * frozen).r_hat > 10
