"""The traced torch step never changes a result."""

import re
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro_programs import WithModules
from support import assert_close, bits
from torch.fx.experimental.proxy_tensor import make_fx

import ppl_vae as pv
from ppl_vae.backends.pyro import bernoulli, engine, graph, onednn

Y = np.random.default_rng(0).normal(2, 1, 40).astype(np.float32)


def bent_by(bend):
    """A small VAE whose decoder passes through `bend(mean, y)`."""

    def model(y):
        weight = pyro.param("weight", torch.tensor(0.5))
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(bend(weight * z, y), 1.0), obs=y)

    def guide(y):
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(pyro.param("slope", torch.tensor(0.1)) * y, 1.0))

    return pv.VAE(model, guide)


def both_ways(fit, make, data, **options):
    """Train fast and eagerly, require the same weights, and return the fast run's account."""
    runs = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for fast in (True, False):
            torch.manual_seed(0)
            vae = make()
            mode = fit(vae, data, fast=fast, batch_size=16, **options).mode
            runs.append((mode, vae.ppl.to_numpy(vae.params)))
    assert_close(runs[0][1], runs[1][1], 1e-5)
    return runs[0][0], [w for w in caught if w.category is pv.EagerWarning]


def test_dropout_and_batch_norm_are_traced(fit):
    def make():
        programs = WithModules(9, 8, 2)
        return pv.VAE(programs.model, programs.guide)

    def sgd(weights):
        return torch.optim.SGD(weights, lr=0.05)

    assert both_ways(fit, make, bits(40), steps=20, optimizer=sgd) == ("traced", [])


def test_a_no_grad_block_is_kept(fit):
    def bend(mean, y):
        with torch.no_grad():
            fixed = 3 * mean
        return mean * fixed

    assert both_ways(fit, lambda: bent_by(bend), Y, steps=20, lr=0.05) == ("traced", [])


@pytest.mark.parametrize(
    ("bend", "why"),
    [
        (lambda mean, y: mean if y.sum() > 32 else -mean, "reads a tensor's value"),
        (lambda mean, y: mean + torch.tensor(np.sin(y.numpy())), "disagree|cannot be traced"),
    ],
)
def test_an_untraceable_program_runs_eagerly_and_says_why_once(fit, bend, why):
    mode, warned = both_ways(fit, lambda: bent_by(bend), Y, steps=300, lr=0.05)
    assert mode.startswith("eager")
    assert len(warned) == 1
    assert re.search(why, str(warned[0].message))


def test_python_side_effects_are_not_frozen(fit):
    class Annealed:
        calls = 0

        def bend(self, mean, y):
            self.calls += 1
            return mean + (self.calls > 50)

    annealed = Annealed()
    with pytest.warns(pv.EagerWarning, match="self.calls"):
        fit(bent_by(annealed.bend), Y, steps=60)
    assert annealed.calls > 60
    with pytest.warns(pv.EagerWarning, match="NumPy's random state"):
        fit(bent_by(lambda mean, y: mean + (np.random.rand() < 1e-9)), Y, steps=2)


def test_a_change_in_mid_run_is_noticed_and_its_steps_are_taken_again(fit, monkeypatch):
    shift, run = [0.0], engine.PyroEngine.run

    def run_with_change(self, plan, tick):
        shift[0] = 1.0 if self.state.counter >= 256 else 0.0
        return run(self, plan, tick)

    monkeypatch.setattr(engine.PyroEngine, "run", run_with_change)
    mode, warned = both_ways(fit, lambda: bent_by(lambda m, y: m + shift[0]), Y, steps=300, lr=0.01)
    assert "disagree" in mode
    assert len(warned) == 1


def test_repeats_are_merged_but_not_noise_or_written_memory():
    def fn(x):
        first, second = x.sin(), x.sin()
        second.view(-1).add_(1)
        return first * second, x.cos() + x.detach().cos(), torch.rand(3) - torch.rand(3)

    x = torch.arange(3.0)
    merged = graph.merge_repeats(make_fx(fn)(x))
    assert merged.code.count("aten.cos") == 1
    results = []
    for version in (fn, merged):
        torch.manual_seed(0)
        results.append(torch.stack(version(x)))
    assert torch.equal(*results)


def test_a_recurrent_layer_that_writes_through_undeclared_views_is_kept():
    net, x = torch.nn.GRU(3, 4), torch.randn(5, 2, 3)

    def fn(x):
        return net(x)[0] + net(x)[0]

    assert torch.equal(graph.merge_repeats(make_fx(fn)(x))(x), fn(x))


def test_onednn_products_equal_the_plain_ones():
    def fn(x, w, b):
        wide = b.expand(200, -1)
        mapped = torch.func.vmap(lambda rows: torch.nn.functional.linear(rows, w, b))(
            x.view(4, 50, -1)
        )
        return (
            mapped.tanh(),
            (x @ w.T / 9).tanh(),
            (shared := x @ x.T).tanh() + shared,
            x @ w,
            torch.addmm(b, x, w.T),
            x.T @ x,
            x.repeat(4, 1).T @ x.repeat(4, 1)[:, :20],
            wide @ w,
            x[::2] @ w[:, ::2].repeat(1, 3),
        )

    inputs = [torch.randn(shape) for shape in ((200, 150), (150, 150), (150,))]
    tuned = onednn.with_onednn(make_fx(fn)(*inputs))
    for ours, plain in zip(tuned(*inputs), fn(*inputs), strict=True):
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-3)
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        assert tuned.code.count("then = 'tanh'") == 1  # the mapped layer, with its bias
        assert "turned_product" in tuned.code


def test_literals_are_converted_once_outside_the_graph():
    def fn(x):
        return x + torch.as_tensor(np.arange(3)).to(torch.float64).to(torch.float32)

    folded = graph.fold_constants(make_fx(fn)(torch.ones(3)))
    assert "aten._to_copy" not in folded.code
    assert folded(torch.ones(3)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (1, 0)])
def test_the_fused_bernoulli_equals_torchs(axes):
    def plain(logits, x):
        return dist.Bernoulli(logits=logits, validate_args=False).log_prob(x)

    logits, x = 30 * torch.randn(4, 4, requires_grad=True), torch.rand(4, 4, requires_grad=True)
    results = []
    for fn in (bernoulli.log_prob, plain):
        value = torch.func.vmap(fn, axes)(logits, x)
        results.append((value, *torch.autograd.grad(value.sin().sum(), (logits, x))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_scoring_many_blocks_is_traced_only_if_that_gives_the_same(monkeypatch):
    monkeypatch.setitem(pv.core.sampling.VALUES_A_CHUNK, "cpu", 4)  # 50 blocks
    y = np.arange(400, dtype=np.float32) / 100

    def scored(read):
        def model(y):
            with pyro.plate("data", len(y)):
                pyro.sample("y", dist.Normal(read(y) / 2, 1.0), obs=y)

        return pv.evaluate(pv.VAE(model, lambda y: None), y).elbo

    exact = -(y**2) / 8 - np.log(2 * np.pi) / 2
    np.testing.assert_allclose(scored(lambda y: y), exact, rtol=1e-5)
    with pytest.warns(pv.EagerWarning):
        outside_torch = scored(lambda y: torch.tensor(y.numpy()))
    np.testing.assert_allclose(outside_torch, exact, rtol=1e-5)
