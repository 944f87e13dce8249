"""Our objectives inside the stock SVIs and users' own loops."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro_programs
import optax
import pyro
import pyro.distributions as dist
import pyro_programs
import pytest
import torch
from support import LinearGaussian, bits, common_noise

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.models import CategoricalVAE

Y = bits(100)
OBJECTIVES = [pv.ELBO(), pv.IWAE(3), pv.EMVAE(), pv.EMVAE(3, wake=0.5)]


def evidence(vae):
    return pv.evaluate(vae, Y, draws=300).log_evidence.mean()


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("style", [pyro_programs.WithModules, pyro_programs.WithParams])
def test_pyros_svi(objective, style):
    torch.manual_seed(0)
    programs = style(9, 16, 2) if style is pyro_programs.WithModules else style(9, 2)
    svi = pyro.infer.SVI(programs.model, programs.guide, pyro.optim.Adam({"lr": 0.04}), objective)
    before = svi.evaluate_loss(torch.tensor(Y))
    for _ in range(120):
        svi.step(torch.tensor(Y))
    assert svi.evaluate_loss(torch.tensor(Y)) < before
    assert evidence(pv.VAE(programs.model, programs.guide)) > -3.6
    if style is pyro_programs.WithModules:
        assert programs.encoder[1].num_batches_tracked == 122


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_numpyros_svi(objective):
    programs = numpyro_programs.WithLinen(9, 16, 2)
    svi = numpyro.infer.SVI(programs.model, programs.guide, optax.adam(0.02), objective)
    result = svi.run(jax.random.key(0), 400, jnp.asarray(Y), progress_bar=False)
    state, loss = jax.jit(svi.update)(result.state, Y[:30])
    assert loss / 30 < result.losses[0] / 100
    params = svi.get_params(state) | state.mutable_state
    vae = pv.VAE(
        programs.model, programs.guide, "numpyro", params=params, eval_kwargs={"train": False}
    )
    assert evidence(vae) > -3.6


def test_the_elbo_plug_in_equals_trace_elbo_on_programs_that_subsample_for_themselves():
    data = torch.tensor(np.random.default_rng(0).normal(size=50), dtype=torch.float32)

    def model(weight):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 50, subsample=torch.arange(10, 20)) as rows:
            with pyro.poutine.scale(scale=weight):
                z = pyro.sample("z", dist.Normal(mu, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=data[rows])

    def guide(weight):
        pyro.sample("mu", dist.Delta(pyro.param("mu_map", torch.tensor(0.3))))
        with (
            pyro.plate("data", 50, subsample=torch.arange(10, 20)),
            pyro.poutine.scale(scale=weight),
        ):
            loc = pyro.param("loc", data.clone(), event_dim=0)
            pyro.sample("z", dist.Delta(loc))

    for weight in (0.5, 2.0, 2.0):
        ours = pv.ELBO().differentiable_loss(model, guide, weight)
        theirs = pyro.infer.Trace_ELBO().differentiable_loss(model, guide, weight)
        leaves = [pyro.param(name).unconstrained() for name in ("mu_map", "loc")]
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(
            torch.autograd.grad(ours, leaves), torch.autograd.grad(theirs, leaves)
        )
        pyro.clear_param_store()


def test_an_optax_loop_and_evaluate():
    problem = LinearGaussian(get_backend("numpyro"))
    y, params = jnp.asarray(problem.data(20)), {"W": 2 * problem.W, "A": problem.A, "s": problem.s}
    arguments = (problem.model, problem.guide, y)
    with common_noise(problem.ppl):
        ours, theirs = (
            jax.jit(jax.grad(lambda p, loss=loss: loss.loss(jax.random.key(0), p, *arguments)))(
                params
            )
            for loss in (pv.ELBO(), numpyro.infer.Trace_ELBO())
        )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, theirs)
    svi = numpyro.infer.SVI(problem.model, problem.guide, optax.adam(0.1), pv.IWAE(5000))
    loss = svi.evaluate(svi.init(jax.random.key(0), y), y)
    assert float(loss) == pytest.approx(-problem.log_evidence(y).sum(), abs=0.15)


def test_a_torch_loop_over_modules_that_are_never_registered():
    torch.manual_seed(0)
    encoder, decoder = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).requires_grad_(False)
    decoder.weight.fill_(1), decoder.bias.fill_(0)

    def model(y):
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Normal(torch.zeros(1), 1).to_event(1))
            pyro.sample("y", dist.Normal(decoder(z), 1).to_event(1), obs=y)

    def guide(y):
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(encoder(y), 0.5**0.5).to_event(1))

    optimizer = torch.optim.SGD(encoder.parameters(), lr=1e-5)
    for _ in range(100):
        optimizer.zero_grad()
        pv.EMVAE().differentiable_loss(model, guide, torch.zeros(4000, 1)).backward()
        optimizer.step()
    assert encoder.weight.item() == pytest.approx(0.5, abs=0.02)
    with pytest.raises(ValueError, match="two SVIs"):
        pv.EMVAE(phases=(1, 1)).differentiable_loss(model, guide, torch.zeros(4, 1))


def test_a_family_under_stock_svi_with_our_objective(backend):
    vae = CategoricalVAE((3, 3), 2, latent=0, hidden=8, backend=backend)
    if backend == "pyro":
        svi = pyro.infer.SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 0.05}), pv.EMVAE())
        for _ in range(100):
            svi.step(torch.tensor(Y))
    else:
        svi = numpyro.infer.SVI(vae.model, vae.guide, optax.adam(0.05), pv.EMVAE())
        vae.set_params(svi.run(jax.random.key(0), 100, Y, progress_bar=False).params)
    assert evidence(vae) > -2.7


def test_a_script_may_switch_modes_thaw_weights_and_rebuild_its_networks():
    def gradients(model, guide):
        torch.manual_seed(0)
        programs.zero_grad()
        pv.IWAE(3).differentiable_loss(model, guide, torch.tensor(Y)).backward()
        return [x.grad.clone() for x in programs.parameters() if x.requires_grad]

    def model(y):
        programs.model(y)

    def guide(y):
        programs.guide(y)

    def same_as_new():
        fresh = gradients(lambda y: model(y), lambda y: guide(y))
        torch.testing.assert_close(gradients(model, guide), fresh)

    programs = pyro_programs.WithModules(9, 8, 2).eval()
    programs.decoder.requires_grad_(False)
    same_as_new()
    programs.requires_grad_(True)
    same_as_new()
    programs = pyro_programs.WithModules(9, 8, 2).eval()
    same_as_new()
    programs.train()
    same_as_new()
    with pytest.raises(pv.ProgramError, match="scale handler"), pyro.poutine.scale(scale=0.1):
        gradients(model, guide)
