"""The GPU path, by `make test-gpu`. These tests skip where there is no GPU."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import LinearGaussian, assert_close, bits, row_counter, sgd, weights_of
from test_contract import CASES, build, examples

import ppl_vae as pv
from ppl_vae import models
from ppl_vae.models import GaussianVAE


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


def noise_of_the_cpu(backend):
    """jax draws the same bits on any device. torch is made to draw on the CPU."""
    if backend == "numpyro":
        return __import__("jax").default_matmul_precision("highest")
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_map_only

    class OnTheCPU(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            kwargs, random = kwargs or {}, torch.Tag.nondeterministic_seeded in func.tags
            if not random or "attention" in str(func):
                return func(*args, **kwargs)
            device = kwargs.get("device") or getattr(args[0], "device", "cpu")
            host = tree_map_only(torch.Tensor, lambda x: x.cpu(), args)
            drawn = func(*host, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
            return args[0].copy_(drawn) if func._schema.is_mutable else drawn.to(device)

    stack = contextlib.ExitStack()
    stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
    stack.enter_context(OnTheCPU())
    return stack


@pytest.mark.parametrize(
    "objective", [pv.ELBO(), pv.IWAE(4), pv.EMVAE(4, wake=0.5)], ids=["elbo", "iwae", "em"]
)
@pytest.mark.parametrize("name", CASES)
def test_every_family_and_objective_steps_as_on_the_cpu(ppl, name, objective):
    def run(device, **options):
        vae = build(CASES[name], ppl.name)
        history = pv.fit(
            vae, examples(vae, 16), objective, device=device, progress=False, **options
        )
        return weights_of(vae) | {"loss": history.loss}, history

    if name in ("diffusion", "autoregressive", "vq") and isinstance(objective, pv.EMVAE):
        objective = pv.EMVAE(4, phases="M")  # these encoders have nothing to learn from dreams
    with noise_of_the_cpu(ppl.name):
        eager = {"steps": 2, "optimizer": sgd(ppl, 0.01), "fast": ppl.name != "pyro"}
        assert_close(run("cuda", **eager)[0], run("cpu", **eager)[0], 1e-3)
    # The same rows at the same weights: only fresh noise can move the loss.
    (replayed, history), (plain, _) = (run("cuda", steps=6, lr=0.0, fast=f) for f in (True, False))
    assert history.mode in ("CUDA graph", "compiled")
    assert_close(replayed, plain, 1e-3)
    assert name in ("mixture", "autoregressive", "vq", "vq-soft") or np.ptp(history.loss) > 1e-3


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"fuse": True}])
def test_faster_steps_train_as_plain_ones_do(backend, options):
    y, losses = bits(200, (8, 8)), []
    for own in (options, {}):
        vae = GaussianVAE((8, 8), 2, network="conv", backend=backend)
        history = pv.fit(vae, y, steps=200, progress=False, **own)
        assert history.mode.startswith(("CUDA graph", "compiled"))
        losses.append(history.loss[-50:].mean())
    assert losses[0] == pytest.approx(losses[1], abs=0.2)


@pytest.mark.parametrize("backend", ["pyro"])
def test_the_drop_in_equals_stock_svi(backend):
    import test_drop_in as loops

    def make():
        return GaussianVAE(9, 2, hidden=8).to("cuda")

    assert loops.both(lambda svi, _, i: svi.step(loops.Y[i].cuda()), make=make) == 22


SHARING = """
import numpy as np, ppl_vae as pv
y = np.random.default_rng(0).random((256, 9)) < 0.1
for backend in ("numpyro", "pyro", "numpyro"):
    history = pv.fit(pv.models.GaussianVAE(9, backend=backend), y, steps=300)
    assert history.device != "cpu" and history.elbo[-20:].mean() > -4
import torch
free, total = torch.cuda.mem_get_info()
assert free > total / 2
"""


@pytest.mark.parametrize("backend", ["numpyro"])
def test_both_back_ends_share_one_card_unasked(backend):
    plain = {key: x for key, x in os.environ.items() if not key.startswith("XLA_")}
    subprocess.run([sys.executable, "-c", SHARING], env=plain, check=True)


def test_a_table_scores_as_on_the_cpu(backend):
    frame = pd.DataFrame({"x": np.arange(99) % 7 / 2, "kind": list("abc") * 33})
    vae = models.TabularVAE.from_frame(frame, backend=backend)
    assert pv.fit(vae, frame, steps=100, progress=False).mode in ("CUDA graph", "compiled")
    z = vae.encode(frame)
    assert_close(*(pv.log_densities(vae.to(device), frame, z).model for device in ("cuda", "cpu")))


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

    assert_close(drawn("cpu"), drawn("cuda"), 2e-2)
    assert len(np.unique(text.generate(1, seed=0)[0, 10:])) == 5
