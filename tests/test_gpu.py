"""The GPU path. These tests skip where there is no GPU."""

import numpy as np
import pytest
from support import LinearGaussian, assert_close, bits, row_counter, weights_of

import ppl_vae as pv
from ppl_vae import models
from ppl_vae.models import CategoricalVAE, GaussianVAE, HelmholtzMachine


@pytest.fixture(autouse=True)
def needs_gpu(backend):
    if backend == "pyro":
        present = pytest.importorskip("torch").cuda.is_available()
    else:
        present = pytest.importorskip("jax").default_backend() == "gpu"
    if not present:
        pytest.skip("no GPU")


@pytest.mark.parametrize("network", ["mlp", "conv"])
def test_fit_picks_the_gpu_and_scores_as_the_cpu_does(backend, network):
    y, vae = bits(200, (6, 6)), GaussianVAE((6, 6), 2, network=network, backend=backend)
    history = pv.fit(vae, y, steps=500, progress=False)
    assert history.device != "cpu"
    assert history.mode == {"pyro": "CUDA graph", "numpyro": "compiled"}[backend]
    assert history.elbo[-20:].mean() > -10
    z = vae.encode(y)
    on_gpu = pv.log_densities(vae, y, z).model
    assert_close(pv.log_densities(vae.to("cpu"), y, z).model, on_gpu, 1e-5)


def test_each_replay_draws_fresh_noise_and_equals_the_eager_step(ppl):
    problem = LinearGaussian(ppl)
    y = problem.data(8)
    assert len(np.unique(pv.fit(problem.vae(), y[:1], steps=50, lr=0.0, progress=False).loss)) == 50
    vaes = problem.vae(), problem.vae()
    for vae, fast in zip(vaes, (True, False), strict=True):
        pv.fit(vae, y, steps=10, lr=0.01, fast=fast, progress=False)
    assert_close(*map(weights_of, vaes), 1e-3)


@pytest.mark.parametrize("objective", [pv.ELBO(), pv.IWAE(4), pv.EMVAE(4, wake=0.5, phases=(1, 1))])
@pytest.mark.parametrize("family", [GaussianVAE, CategoricalVAE, HelmholtzMachine])
def test_every_objective_takes_the_fastest_path(backend, family, objective):
    history = pv.fit(
        family((3, 3), backend=backend), bits(200), objective, steps=300, progress=False
    )
    assert history.mode in ("CUDA graph", "compiled")
    assert history.elbo[-20:].mean() > history.elbo[:20].mean()


def test_streamed_blocks_reach_the_captured_step(ppl):
    from scipy import sparse

    vae, eye = row_counter(ppl), sparse.eye_array(3000, format="csr")
    history = pv.fit(vae, eye, epochs=1, batch_size=1, lr=1.0, progress=False)
    assert history.mode in ("CUDA graph", "compiled")
    assert (ppl.to_numpy(vae.params["w"]) < 0).all()


def test_a_run_resumes_on_the_gpu(ppl, tmp_path):
    problem = LinearGaussian(ppl)
    vaes, options = (
        (problem.vae(), problem.vae()),
        {"epochs": 20, "accumulate": 2, "progress": False},
    )
    y = problem.data(300)
    pv.fit(problem.vae(), y, checkpoint=tmp_path, callbacks=lambda p: p.stop(), **options)
    for vae, folder in zip(vaes, (tmp_path, None), strict=True):
        pv.fit(vae, y, checkpoint=folder, **options)
    assert_close(*map(weights_of, vaes), 1e-3)


@pytest.mark.parametrize(
    "family, options",
    [
        (models.HierarchicalVAE, {}),
        (models.NVAE, {}),
        (models.Diffusion, {"levels": 20}),
        (models.VQVAE, {"codes": 8}),
        (models.VQVAE, {"codes": 8, "quantizer": "soft", "local": True}),
    ],
)
def test_the_deep_families_take_the_fastest_path_and_score_as_the_cpu(backend, family, options):
    y, vae = bits(200, (8, 8)), family((8, 8), backend=backend, **options)
    history = pv.fit(vae, y, steps=300, progress=False)
    assert history.mode in ("CUDA graph", "compiled")
    on_gpu = pv.evaluate(vae, y, draws=200).elbo.mean()
    assert on_gpu > -64 * np.log(2)
    assert pv.evaluate(vae.to("cpu"), y, draws=200).elbo.mean() == pytest.approx(on_gpu, abs=0.5)


def test_a_replayed_sampler_equals_the_cpus_and_draws_fresh_noise(backend):
    diffusion = models.Diffusion((8, 8), 50, "normal", backend=backend)
    text = models.Autoregressive(5, 40, backend=backend)
    z = np.random.default_rng(0).normal(size=(3, 8, 8))

    def drawn(device):
        greedy = text.to(device).generate(prompt=[1], temperature=0)
        return {"z": diffusion.to(device).denoise(z, 50, method="ddim", mean=True), "y": greedy}

    assert_close(drawn("cpu"), drawn("cuda"), 1e-3)
    assert len(np.unique(text.generate(1, seed=0)[0, 10:])) == 5
