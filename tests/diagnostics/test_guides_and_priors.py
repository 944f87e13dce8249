"""GaussianVAE's richer guides and priors."""

import functools

import jax
import numpy as np
import numpyro
import pyro
import pytest
import torch
from known_posteriors import diagnose
from scipy.special import logsumexp

import ppl_vae as pv
from ppl_vae.likelihoods import Normal
from ppl_vae.models import GaussianVAE

REMEDIES = {"low_rank": "mixture", "flow": "vamp"}
Y = np.array([[1, 0, 1], [0, 0, 1]], np.float32)


@functools.cache
def perturbed(backend, guide):
    vae = GaussianVAE(
        3,
        2,
        hidden=8,
        guide=guide,
        prior=REMEDIES[guide],
        components=3,
        flow_layers=2,
        backend=backend,
    )
    rng, params = np.random.default_rng(0), vae.ppl.to_numpy(vae.params)
    size = {name: 0.02 if name.startswith("prior") else 0.2 for name in params}
    vae.set_params(
        {n: np.float32(x + size[n] * rng.normal(size=x.shape)) for n, x in sorted(params.items())}
    )
    return vae


@pytest.mark.parametrize("guide", REMEDIES)
def test_densities_integrate_to_one_match_their_draws_and_agree_between_back_ends(guide):
    side = np.linspace(-7, 7, 101)
    grid = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    y, cell = np.repeat(Y[:1], len(grid), axis=0), 2 * np.log(side[1] - side[0])
    tables = [
        pv.log_densities(perturbed(backend, guide), y, grid) for backend in ("pyro", "numpyro")
    ]
    for ours, theirs in zip(*tables, strict=True):
        assert logsumexp(ours["z"]) + cell == pytest.approx(0, abs=2e-3)
        np.testing.assert_allclose(ours["z"], theirs["z"], rtol=1e-3, atol=1e-4)
    covariance = np.cov(grid.T, aweights=np.exp(tables[0].guide["z"][0]))
    assert abs(covariance[0, 1]) > 0.02
    for backend in ("pyro", "numpyro"):
        drawn = perturbed(backend, guide).encode(y, seed=0)
        np.testing.assert_allclose(np.cov(drawn.T), covariance, atol=0.02, rtol=0.05)


@pytest.mark.parametrize("guide", REMEDIES)
def test_the_stock_elbos_agree_and_every_weight_has_a_gradient(guide):
    vae, y = perturbed("pyro", guide), np.tile(Y, (3000, 1))
    score = pv.evaluate(vae, Y, draws=6000, progress=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        loss = pyro.infer.Trace_ELBO().differentiable_loss(vae.model, vae.guide, torch.tensor(y))
    assert -loss.item() / len(y) == pytest.approx(score.elbo.mean(), abs=0.08)
    assert all(
        g.abs().max() > 0
        for g in torch.autograd.grad(loss, list(vae.runtime.store.weights.values()))
    )
    twin = perturbed("numpyro", guide)
    stock = jax.jit(
        lambda key: numpyro.infer.Trace_ELBO().loss(key, twin.params, twin.model, twin.guide, y)
    )
    assert -stock(jax.random.key(0)) / len(y) == pytest.approx(score.elbo.mean(), abs=0.08)


def test_the_encoder_of_a_vamp_prior_stays_the_encoders_and_survives_a_checkpoint(tmp_path):
    vae = perturbed("pyro", "flow")
    owners = vae.runtime.admit(Y, "training").ownership(vae.encoder_owns)
    assert {name.split(".")[0] for name in owners.generator} == {"decoder", "prior"}
    vae.save(tmp_path / "vae")
    scores = (
        pv.evaluate(one, Y, draws=5, progress=False) for one in (vae, pv.load(tmp_path / "vae"))
    )
    np.testing.assert_array_equal(*(score.elbo for score in scores))


@pytest.mark.parametrize(("guide", "left"), [("diagonal", 0.51), ("low_rank", 0.0), ("flow", 0.0)])
def test_richer_guides_close_the_approximation_gap(fit, guide, left):
    """y = z1 + z2 + noise. The posterior has correlation -0.8, worth -ln(1 - 0.64) / 2 nats."""
    decoder = torch.nn.Linear(2, 1, bias=False).requires_grad_(False)
    decoder.weight.fill_(1.0)
    vae = GaussianVAE(
        1, 2, Normal(scale=0.5), hidden=16, decoder=decoder, guide=guide, flow_layers=2
    )
    y = np.random.default_rng(0).normal(0, 1.5, (512, 1)).astype(np.float32)
    fit(vae, y, steps=400, lr=0.02, schedule="cosine")
    report = diagnose(
        vae, y[:16], method="importance", checks=["split"], refine_steps=100, draws=1000
    )
    evidence = -(y[:16, 0] ** 2) / 4.5 - np.log(2 * np.pi * 2.25) / 2
    assert np.mean(evidence - report.refined.elbo) == pytest.approx(left, abs=0.04)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"guide": "iaf"}, "guide must be one of"),
        ({"prior": "flow"}, "prior must be one of"),
        ({"guide": "flow", "latent": 1}, "latent >= 2"),
        ({"guide": "low_rank", "unit_variance": True}, "unit_variance fixes the guide"),
        ({"guide": "low_rank", "encoder": torch.nn.Linear(3, 64)}, "needs 128 further numbers"),
        ({"prior": "vamp", "components": 10**9}, "Use fewer components"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        GaussianVAE(3, hidden=4, **arguments)
