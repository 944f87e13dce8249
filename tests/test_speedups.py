"""What makes a call fast leaves its result as it was, or changes only its rounding."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.special import expit
from support import assert_close, bits, computed, f32, ours, perturb, sgd, weights_of
from torch.fx.experimental.proxy_tensor import make_fx

import ppl_vae as pv
from ppl_vae import models
from ppl_vae.backends.numpyro.rewrites import rewritten
from ppl_vae.backends.pyro import fusion, graph, onednn, traced
from ppl_vae.backends.pyro.precision import InBF16


@pytest.mark.parametrize("shape", [(1,), (13,), (4, 6), (1000,)])
def test_a_summed_bernoulli_equals_its_terms(ppl, shape):
    rng = np.random.default_rng(0)
    logits = f32(rng.normal(size=(3, *shape)) * rng.choice([0.01, 3, 1e4], shape))
    y = f32(rng.random(logits.shape) < expit(logits / 2))

    def model(y):
        chances = ppl.dist.Bernoulli(logits=ppl.param("logits", logits)[: len(y)] + 0 * y)
        with ppl.plate("data", len(y)):
            ppl.sample("y", chances.to_event(len(shape)), obs=y)

    logits = np.resize(logits, (64, *logits.shape[1:]))  # for a batch of any size
    value, gradient = ours(pv.VAE(model, lambda y: None, ppl.name), y, pv.ELBO(2))
    exact = np.logaddexp(0, (1 - 2 * y) * logits[:3].astype(float)).sum()
    assert value == pytest.approx(exact, rel=1e-5, abs=1e-5)
    np.testing.assert_allclose(gradient["logits"][:3], expit(logits[:3]) - y, atol=1e-6)


@pytest.mark.parametrize("codes", [100, 257, 300, 1024])
def test_the_nearest_code_is_the_first_nearest(ppl, codes):
    from ppl_vae.nets.quantizers import Soft

    rng, quantizer = np.random.default_rng(codes), Soft(np.random.default_rng(0), codes, 3)
    quantizer.vectors[-40:] = quantizer.vectors[:40]  # ties
    h = f32(rng.normal(size=(5, 40, 3)) / 2)

    def nearest(vectors, h):
        quantizer.ppl, quantizer.vectors = ppl, vectors
        return quantizer.nearest(h)

    exact = ((h[..., None, :] - quantizer.vectors) ** 2).sum(-1).argmin(-1)
    np.testing.assert_array_equal(computed(ppl, nearest, quantizer.vectors, h), exact)


def simplified(fn, *inputs):
    return graph.fold_constants(graph.merge_repeats(make_fx(fn)(*inputs)))


def test_idle_nodes_and_constants_leave_the_graph():
    def fn(x):
        scale = torch.ones_like(x[0]).exp() * 2
        return (x.T.T.view(3, 3) * 1 / 1).expand(3, 3) ** 1 * scale

    module = simplified(fn, torch.randn(3, 3))
    assert module.code.count("torch.ops") == 1
    assert torch.equal(module(x := torch.randn(3, 3)), fn(x))


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_survive_the_rewrites(seed):
    moves = [
        lambda a, b: a.T, lambda a, b: a * 1, lambda a, b: a[:, :], lambda a, b: a.detach(),
        lambda a, b: a + b, lambda a, b: a[0].expand(3, 3), lambda a, b: a.reshape(9).view(3, 3),
        lambda a, b: torch.ones_like(a), lambda a, b: torch.zeros(3, 3), lambda a, b: a.clone(),
        lambda a, b: a.add_(1) if 0 not in a.stride() else a, lambda a, b: a * torch.rand(3),
        lambda a, b: torch.tensor([[1.0, 2.0, 3.0]] * 3).double().float(),
    ]  # fmt: skip
    choices = np.random.default_rng(seed).integers(10**6, size=(14, 3))

    def fn(x):
        values = [x.sin()]
        for move, *pair in choices:
            values.append(moves[move % len(moves)](*(values[i % len(values)] for i in pair)))
        return values[-4:]

    module = simplified(fn, torch.randn(3, 3))
    for x in torch.randn(2, 3, 3):
        results = []
        for version in (fn, module):
            torch.manual_seed(0)
            outputs = version(x)
            results.append(torch.stack(list(outputs)))
            for output in outputs:  # the caller may write to what it gets
                output[0, 0] += 1
        assert torch.equal(*results)


def test_onednn_keeps_a_tanh_in_float32_after_a_bfloat16_layer():
    def fn(x, w, b):
        with InBF16():
            mapped = torch.func.vmap(lambda rows: torch.nn.functional.linear(rows, w, b).tanh())
            return mapped(x.view(4, 75, -1)), torch.nn.functional.linear(x, w.T, b)

    inputs = [torch.randn(300, 150) / 8, torch.randn(150, 150) / 8, torch.full((150,), 4.0)]
    tuned = onednn.with_onednn(simplified(fn, *inputs))
    torch.testing.assert_close(1 - tuned(*inputs)[0], 1 - fn(*inputs)[0], rtol=0.1, atol=1e-6)
    torch.testing.assert_close(list(tuned(*inputs)), list(fn(*inputs)), rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("family", "options", "objective"),
    [
        (models.GaussianVAE, {"network": "conv", "hidden": (3,), "latent": 2}, pv.IWAE(3)),
        (models.Autoregressive, {"length": 40, "width": 8, "depth": 1, "heads": 1}, pv.ELBO()),
    ],
)
def test_bf16_changes_only_the_rounding_of_a_step(ppl, fit, family, options, objective):
    y, runs = bits(16, (40,) if "length" in options else (4, 4)), []
    for precision in ("float32", "bf16"):
        vae = perturb(
            family(2 if "length" in options else (4, 4), backend=ppl.name, **options), 0.1
        )
        start = weights_of(vae)
        loss = fit(
            vae,
            y,
            objective,
            steps=1,
            optimizer=sgd(ppl),
            precision=precision,
            accumulate=1 + ("length" in options),
        ).loss
        runs.append({"loss": loss} | {n: x - start[n] for n, x in weights_of(vae).items()})
    assert_close(*runs, 0.04)
    assert 0 < abs(runs[1]["loss"] / runs[0]["loss"] - 1) < 0.003
    assert {x.dtype for x in runs[1].values()} == {np.dtype("float32")}
    with pytest.raises(ValueError, match="precision must be one of"):
        fit(vae, y, steps=1, precision="half")


def test_bf16_leaves_densities_and_held_out_scores_in_float32(ppl, fit):
    def model(y):
        mix = ppl.xp.asarray(f32([[1.003, 0], [0.501, 1.007]]))
        with ppl.plate("data", len(y)):
            loc = ppl.param("loc", f32([100.1, 100.2]))
            ppl.sample("y", ppl.dist.MultivariateNormal(loc, scale_tril=mix), obs=y)

    y, vae = f32(100 + np.eye(2)), pv.VAE(model, lambda y: None, ppl.name)
    history = fit(vae, y, steps=1, lr=0.0, precision="bf16", validation=y)
    exact = pv.evaluate(vae, y).elbo.mean()
    np.testing.assert_allclose([history.elbo[0], history.validation_elbo[-1]], exact, rtol=1e-6)


def small_run(fit, **options):
    vae = models.GaussianVAE(9, 2, hidden=4)
    return fit(vae, bits(32, (9,)), steps=5, lr=0.01, **options).mode, weights_of(vae)


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_a_fused_step_equals_the_traced_one(fit):
    (mode, fused), (plain_mode, plain) = small_run(fit, fuse=True), small_run(fit)
    assert (mode, plain_mode) == ("traced, fused", "traced")
    assert_close(fused, plain, 1e-5)


@pytest.mark.parametrize(
    ("broken", "why"),
    [
        (lambda module: mock.Mock(side_effect=RuntimeError("No working C++ compiler")), "C\\+\\+"),
        (lambda module: lambda *inputs: [2 * x for x in module(*inputs)], "disagree"),
    ],
)
def test_a_run_goes_on_without_fused_kernels(fit, monkeypatch, broken, why):
    monkeypatch.setattr(fusion, "fused", broken)
    with pytest.warns(pv.EagerWarning, match=why):
        mode, weights = small_run(fit, fuse=True)
    assert mode == "traced"
    assert_close(weights, small_run(fit)[1], 0)


def test_only_a_long_run_on_a_gpu_is_fused_unasked():
    module = simplified(lambda x: (x.sin() + x).sum(), torch.ones(1000, 1000))
    cases = [("cuda", 10**7), ("cuda", 200), ("cpu", 10**9)]
    assert [fusion.repays(module, torch.device(d), n) for d, n in cases] == [True, False, False]


@pytest.mark.parametrize("stride, dilation, groups", [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)])
def test_reordered_convolutions_have_the_same_gradients(stride, dilation, groups):
    def loss(x, w):
        out = jax.lax.conv_general_dilated(
            x, w, (stride, 1), "SAME", None, (dilation, 1), feature_group_count=groups
        )
        return jnp.sin(out).sum()

    rng, gradient = np.random.default_rng(0), jax.grad(loss, (0, 1))
    inputs = [f32(rng.normal(size=shape)) for shape in ((3, 4, 7, 5), (6, 4 // groups, 3, 2))]
    call, _, loops = rewritten(gradient, "cpu", *inputs)
    assert loops == (groups == 1)
    assert_close(*(dict(enumerate(jax.jit(fn)(*inputs))) for fn in (call, gradient)), 1e-5)


def test_convolutions_also_run_eagerly_on_numpyro(fit):
    vaes = [
        models.GaussianVAE((2, 2), 1, network="conv", hidden=1, backend="numpyro") for _ in "ab"
    ]
    for vae, fast in zip(vaes, (True, False), strict=True):
        fit(vae, bits(4, (2, 2)), steps=1, optimizer=sgd(vae.ppl), fast=fast)
    assert_close(*map(weights_of, vaes))


def test_a_second_call_compiles_nothing(backend, monkeypatch):
    monkeypatch.setitem(pv.core.sampling.VALUES_A_CHUNK, "cpu", 2**7)
    vae, y, compiled = models.GaussianVAE(9, 2, hidden=4, backend=backend), bits(100, (9,)), []
    for thing, name in ((traced.Traced, "trace"), (jax._src.compiler, "compile_or_get_cached")):
        real = getattr(thing, name)
        monkeypatch.setattr(thing, name, lambda *a, f=real, **k: compiled.append(1) or f(*a, **k))
    counts = []
    for rows in (100, 91):
        pv.evaluate(vae, y[:rows], draws=20), vae.generate(rows), vae.encode(y[:rows])
        counts.append(len(compiled))
    assert counts[1] == counts[0] > 0


@dataclasses.dataclass(slots=True)
class Shift:
    by: float = 0.0

    def set(self, by):
        self.by = float(by)


def test_short_epochs_share_a_check_until_python_changes(fit):
    from test_fast_step import Y, bent_by

    def run(shift_at, **options):
        shift = Shift()
        vae = bent_by(lambda mean, y: mean + shift.by)
        fit(
            vae,
            Y,
            steps=30,
            lr=0.01,
            callbacks=lambda now: shift.set(now.step >= shift_at),
            **options,
        )
        return weights_of(vae)

    real = traced.Traced.confirm
    with mock.patch.object(traced.Traced, "confirm", autospec=True, side_effect=real) as confirm:
        run(99)
    assert confirm.call_count == 3
    with pytest.warns(pv.EagerWarning, match="disagree"):
        assert_close(run(10), run(10, fast=False), 1e-6)


def test_a_family_takes_numpy_data_under_stock_svi(ppl):
    vae, y = models.GaussianVAE(9, 2, hidden=4, backend=ppl.name), bits(4, (9,))
    elbo, keys = __import__(ppl.name).infer.Trace_ELBO(), (jax.random.key(0), {})
    losses = []
    for data in (y, ppl.xp.asarray(y)):
        torch.manual_seed(0)
        losses.append(elbo.loss(*keys[: 2 * (ppl.name != "pyro")], vae.model, vae.guide, data))
    assert losses[0] == losses[1]


def test_the_benchmark_runs_and_its_contenders_agree():
    command = [sys.executable, "benchmarks/speed", "short", "--quick", "--only", "37-5: ..fit"]
    root = Path(__file__).parent.parent
    output = subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout
    assert output.count("| **") == 2 and "DIFFERS" not in output
