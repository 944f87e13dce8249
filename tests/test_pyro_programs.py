"""Users' own Pyro programs."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro_programs import STYLES, WithModules, WithParams, WithPyroModule
from support import assert_close, bits, weights_of
from torch import nn

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

Y = bits(100)


def wrap(programs, **options):
    return pv.VAE(programs.model, programs.guide, **options)


def elbo(vae):
    return pv.evaluate(vae, Y, draws=50).elbo.mean()


def run_svi(programs, steps=150, loss=pyro.infer.Trace_ELBO):
    svi = pyro.infer.SVI(programs.model, programs.guide, pyro.optim.Adam({"lr": 0.02}), loss())
    for _ in range(steps):
        svi.step(torch.tensor(Y))


def stock_elbo(programs):
    if isinstance(programs, nn.Module):
        programs.eval()
    loss = pyro.infer.Trace_ELBO(num_particles=30).loss
    return -loss(programs.model, programs.guide, torch.tensor(Y)) / len(Y)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("style", STYLES)
def test_two_vaes_with_the_same_names_both_learn(style, fit, tmp_path):
    first, second = (wrap(style(9, latent=2), seed=seed) for seed in (0, 1))
    assert fit(first, Y, steps=200, lr=0.02).mode == "traced"
    trained = weights_of(first)
    assert elbo(second) < -6
    fit(second, Y, steps=200, lr=0.02)
    assert min(elbo(first), elbo(second)) > -4
    assert_close(weights_of(first), trained, 0)
    assert not pyro.get_param_store()
    first.save(tmp_path)
    assert elbo(wrap(style(9, latent=2)).load_weights(tmp_path)) == elbo(first)


@pytest.mark.parametrize("style", STYLES)
def test_wrapping_picks_up_trained_values(style):
    programs = style(9, latent=2) if style is WithParams else style(9, 16, 2)
    run_svi(programs)
    assert elbo(wrap(programs)) == pytest.approx(stock_elbo(programs), abs=0.15)
    assert elbo(wrap(programs)) > -4


@pytest.mark.parametrize("make", [lambda: wrap(WithParams(9, 2)), lambda: GaussianVAE((3, 3), 2)])
def test_stock_svi_trains_the_vaes_own_weights(make):
    first, second = make(), make()
    run_svi(first, 100)
    assert elbo(second) < -6
    run_svi(second, 100)
    assert min(elbo(first), elbo(second)) > -4.2


@pytest.mark.filterwarnings("ignore")
def test_stock_jit_elbo_and_rendering_work_on_a_family():
    vae = GaussianVAE((3, 3), 2, hidden=16)
    run_svi(vae, 100, pyro.infer.JitTrace_ELBO)
    assert elbo(vae) > -4.2
    relations = pyro.infer.inspect.get_model_relations(vae.model, (torch.tensor(Y),))
    assert relations["plate_sample"] == {"data": ["z", "y"]}


def test_a_loaded_param_store_reaches_modules_that_ask_for_it():
    layer = nn.Linear(1, 1)
    pyro.param("layer$$$weight", torch.tensor([[7.0]]))

    def model(y):
        pyro.module("layer", layer, update_module_params=True)
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(layer(torch.ones_like(y)), 1).to_event(1), obs=y)

    assert pv.VAE(model, lambda y: None).initialize(np.ones((3, 1))).params["layer$$$weight"] == 7


def test_dropout_and_batch_norm_train_and_score_in_their_modes(fit):
    programs = WithModules(9, latent=2).eval()
    vae, norm = wrap(programs), programs.encoder[1]
    vae.initialize(Y)
    assert norm.num_batches_tracked == 0
    fit(vae, Y, steps=7)
    assert norm.num_batches_tracked == 7
    assert not programs.training
    programs.train()
    before, z = norm.running_mean.clone(), vae.encode(Y, mean=True)
    assert torch.equal(norm.running_mean, before)
    assert programs.training
    expected = programs.eval().encoder(torch.tensor(Y).flatten(1))[:, :2].detach()
    np.testing.assert_allclose(z, expected, atol=1e-5)


def test_a_frozen_network_stays_frozen_and_is_saved(fit, tmp_path):
    programs = WithModules(9, latent=2)
    programs.encoder.requires_grad_(False).eval()
    before, vae = copy.deepcopy(programs.encoder.state_dict()), wrap(programs)
    fit(vae, Y, steps=5)
    assert_close(programs.encoder.state_dict(), before, 0)
    vae.save(tmp_path)
    assert elbo(wrap(WithModules(9, latent=2)).load_weights(tmp_path)) == elbo(vae)


def test_an_unregistered_module_is_named(fit):
    programs, forgotten = WithParams(9, 2), nn.Linear(9, 2)

    def guide(y):
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(forgotten(y.flatten(1)), 1).to_event(1))

    with pytest.raises(pv.ProgramError, match=r"'z' depends on forgotten.*pyro.module"):
        fit(pv.VAE(programs.model, guide), Y, steps=1)


def test_two_networks_under_one_name_both_train(fit):
    encoder, decoder = nn.Linear(9, 2), nn.Linear(2, 9)

    def model(y):
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1).to_event(1))
            pyro.sample(
                "y", dist.Bernoulli(logits=pyro.module("net", decoder)(z)).to_event(1), obs=y
            )

    def guide(y):
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(pyro.module("net", encoder)(y), 0.3).to_event(1))

    before = [net.weight.detach().clone() for net in (encoder, decoder)]
    fit(pv.VAE(model, guide), Y.reshape(-1, 9), steps=3)
    assert not any(map(torch.equal, before, (encoder.weight, decoder.weight)))


def test_constrained_params_go_in_and_out():
    vae = wrap(WithPyroModule(9, latent=2)).initialize(Y)
    vae.set_params({"prior_scale": np.array([2.0, 3.0])})
    np.testing.assert_allclose(vae.params["prior_scale"], [2, 3], rtol=1e-6)
    np.testing.assert_allclose(vae.generator_joint(8000)["z"].std(0), [2, 3], rtol=0.04)
    with pytest.raises(ValueError, match="constraint"):
        vae.set_params({"prior_scale": np.array([-1.0, 3.0])})


def test_an_autoguide_trains_a_shared_latent(fit):
    def model(y):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    counts, guide = np.random.default_rng(0).poisson(3, 60), pyro.infer.autoguide.AutoNormal(model)
    fit(pv.VAE(model, guide), counts, steps=1000, batch_size=20, lr=0.03, schedule="cosine")
    assert guide.median()["rate"].item() == pytest.approx((2 + counts.sum()) / 61, rel=0.03)


@pytest.mark.parametrize("kind", ["conv", "lstm"])
def test_particles_pass_through_networks_with_one_batch_axis(kind, fit):
    class Recurrent(nn.LSTM):
        def forward(self, z):
            return super().forward(z[:, None].repeat(1, 3, 1))[0]

    conv = nn.Sequential(nn.Unflatten(1, (2, 1, 1)), nn.ConvTranspose2d(2, 1, 3))
    decoder = conv if kind == "conv" else Recurrent(2, 3, batch_first=True)
    vae = GaussianVAE((3, 3), 2, hidden=8, decoder=decoder)
    z = vae.encode(Y)
    logits = decoder(torch.tensor(z)).reshape(-1, 3, 3).detach()
    expected = dist.Bernoulli(logits=logits).log_prob(torch.tensor(Y)).sum((1, 2))
    table = pv.log_densities(vae, Y, z, particles=4)
    np.testing.assert_allclose(table.model["y"], [expected] * 4, rtol=1e-5)
    assert len(np.unique(pv.log_densities(vae, Y[:1], particles=4).model["y"])) == 4
    history = fit(vae, Y, pv.ELBO(particles=3), steps=60, lr=0.02)
    assert history.elbo[-5:].mean() > history.elbo[0] + 0.2


def test_the_callers_random_state_is_left_alone(fit):
    programs = WithModules(9, latent=2)
    state, vae = torch.get_rng_state(), wrap(programs)
    fit(vae, Y, steps=3), pv.evaluate(vae, Y, draws=3), vae.generate(3)
    assert torch.equal(state, torch.get_rng_state())
    assert dist.is_validation_enabled()


def test_a_copy_trains_apart_from_its_original(fit):
    vae = GaussianVAE((3, 3), 2, hidden=8)
    twin, before = copy.deepcopy(vae), elbo(vae)
    fit(twin, Y, steps=50, lr=0.02)
    assert elbo(vae) == before < elbo(twin) - 1


def test_values_are_taken_from_the_store_as_it_was_at_wrapping():
    vaes = []
    for offset in (5.0, -5.0):
        pyro.param("offsets", torch.full((9,), offset))
        vaes.append(wrap(WithParams(9, 2)))
        pyro.clear_param_store()
    assert [vae.initialize(Y).params["offsets"][0] for vae in vaes] == [5, -5]


def test_double_precision_modules_train_in_it(fit):
    programs = WithModules(9, 16, 2).double()
    vae = wrap(programs, binarize="threshold")
    fit(vae, Y, steps=200, lr=0.02, average=0.9)
    assert elbo(vae) > -4
    assert vae.encode(Y).dtype == np.float64


def test_a_flow_with_no_inverse_is_scored_and_refused_by_em(fit):
    flow, programs = dist.transforms.planar(2), WithParams(9, 2)

    def guide(y):
        pyro.module("flow", flow)
        with pyro.plate("data", len(y)):
            base = dist.Normal(torch.zeros(len(y), 2), 1.5).to_event(1)
            pyro.sample("z", dist.TransformedDistribution(base, [flow]))

    vae = pv.VAE(programs.model, guide)
    fit(vae, Y, pv.IWAE(2), steps=2, lr=1e-6)
    reference = wrap(
        programs,
        params={"filters": np.zeros((9, 2)), "scale": np.ones(2)}
        | {name: vae.params[name] for name in ("loadings", "offsets")},
    )
    evidence = [pv.evaluate(each, Y[:4], draws=20_000).log_evidence for each in (vae, reference)]
    np.testing.assert_allclose(*evidence, atol=0.03)
    with pytest.raises(pv.ProgramError, match="'z' can be scored only at its own draws"):
        fit(vae, Y, pv.EMVAE(), steps=1)


def test_a_table_with_a_class_column(fit):
    def model(y):
        with pyro.plate("data", len(y)):
            k = pyro.sample("k", dist.Categorical(torch.ones(3)), obs=y[:, 0].long())
            pyro.sample("x", dist.Normal(pyro.param("means", torch.arange(3.0))[k], 1), obs=y[:, 1])

    table, vae = np.array([[0, -7.5], [2, 9.5]]), pv.VAE(model, lambda y: None)
    expected = dist.Normal(0, 1).log_prob(torch.tensor(7.5)).item() - np.log(3)
    np.testing.assert_allclose(pv.evaluate(vae, table, draws=1).elbo, expected, rtol=1e-5)
    drawn = vae.generate(3000)
    assert (drawn[:, 1] - drawn[:, 0]).std() == pytest.approx(1, abs=0.05)
    with pytest.raises(pv.DataError, match="'k' observes -1 in row 1"):
        fit(vae, np.array([[0, 0.5], [-1, 0.5]]), steps=1)
