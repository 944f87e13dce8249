"""The loop around the step."""

import numpy as np
import pytest
from support import LinearGaussian, assert_close, bits, f32, row_counter, weights_of

import ppl_vae as pv
from ppl_vae.models import GaussianVAE
from ppl_vae.training.plans import Planner, read_schedule


def sgd_optimizers(backend):
    if backend == "pyro":
        import pyro
        import torch

        by_name = pyro.optim.SGD(lambda name: {"lr": 1.0 * (name == "w")})
        return [by_name, lambda weights: torch.optim.SGD(weights, lr=1.0)]
    import numpyro
    import optax

    return [optax.sgd(1.0), numpyro.optim.SGD(1.0)]


def test_each_row_counts_once_an_epoch_under_native_optimizers(ppl, fit):
    for optimizer in sgd_optimizers(ppl.name):
        vae = row_counter(ppl)
        history = fit(vae, np.eye(10), epochs=3, batch_size=4, optimizer=optimizer)
        assert len(history.loss) == 9
        np.testing.assert_allclose(vae.params["w"], -3 / 4, rtol=1e-6)


def test_schedules_and_averages(ppl, fit):
    # Under a constant gradient, each Adam step has the length of the rate.
    vae, y = row_counter(ppl), np.ones((1, 1))
    fit(vae, y, steps=4, lr=lambda step: 0.1 * (step + 1))
    assert float(vae.params["w"][0]) == pytest.approx(-1.0, rel=1e-4)
    vae = row_counter(ppl)
    fit(vae, y, steps=3, lr=1.0, average=0.5)
    assert float(vae.params["w"][0]) == pytest.approx(-(1 + 2 * 2 + 3 * 4) / 7, rel=1e-4)
    cosine = read_schedule(2.0, "cosine", 1000)(np.array([0, 19, 500, 999]))
    np.testing.assert_allclose(cosine, [0.1, 2, 1, 0], atol=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_plans_visit_every_row_once_however_they_are_cut(seed):
    rng = np.random.default_rng(seed)
    examples = int(rng.integers(1, 50))
    planner = Planner(examples, int(rng.integers(1, examples + 1)), [np.sqrt], seed)
    steps = planner.steps_per_epoch
    plan = planner.plan(steps, 2 * steps)
    assert sorted(plan.rows[plan.row_mask > 0]) == list(range(examples))
    np.testing.assert_array_equal(planner.plan(0, 2 * steps).rows[steps:], plan.rows)


def test_each_side_has_its_own_rate(ppl, fit):
    problem = LinearGaussian(ppl)
    vae = problem.vae()
    fit(vae, problem.data(20), steps=5, lr={"generator": 0.0, "encoder": 0.1})
    np.testing.assert_array_equal(vae.params["W"], problem.W)
    assert np.abs(np.asarray(vae.params["A"]) - problem.A).min() > 1e-4


def test_the_history_is_unweighted(ppl, fit):
    problem = LinearGaussian(ppl, scale=0.5, size=10_000)
    y = problem.data(300)
    history = fit(problem.vae(), y, pv.ELBO(20, beta=0.1), epochs=4, lr=0.0, validation=y[:200])
    elbo = problem.log_evidence(y) - problem.gap(y)
    kl = ((np.exp(2 * problem.s) + (y @ problem.A) ** 2 - 1) / 2 - problem.s).sum(1)
    rows = np.tile([128, 128, 44], 4)
    assert np.average(history.elbo, weights=rows) == pytest.approx(elbo.mean(), abs=0.02)
    assert np.average(history.kl["z"], weights=rows) == pytest.approx(kl.mean(), abs=0.03)
    np.testing.assert_allclose(history.loss, 0.1 * history.kl["z"] - history.reconstruction, 1e-4)
    np.testing.assert_allclose(history.validation_elbo, [elbo[:200].mean()] * 4, atol=0.15)


def test_a_seed_fixes_the_run_and_validation_does_not_disturb_it(backend, fit, capsys):
    def trained(**options):
        vae = GaussianVAE((3, 3), 2, hidden=8, binarize="dynamic", backend=backend)
        fit(vae, 0.9 * bits(30), epochs=3, batch_size=8, **options)
        return weights_of(vae)

    first = trained()
    assert_close(trained(validation=bits(5), progress=True), first, 0)
    assert "fit on cpu" in capsys.readouterr().err
    with pytest.raises(AssertionError):
        assert_close(trained(seed=1), first, 1e-4)


def poisoned(ppl):
    """The gradient is NaN in a batch with a row of 0.5, which is no extreme of the data."""

    def model(y):
        w = ppl.param("w", f32(1))
        with ppl.plate("data", len(y)):
            ppl.factor("cost", -ppl.xp.sqrt(w * ppl.xp.abs(y - 0.5)))

    return pv.VAE(model, lambda y: None, ppl.name)


def test_steps_that_are_not_finite_change_nothing(ppl, fit):
    vae = poisoned(ppl)
    with pytest.warns(UserWarning, match="Skipping step"):
        history = fit(vae, f32([1.5, -0.5, 0.5, 1.5]), epochs=3, batch_size=1, lr=1e-3)
    assert history.skipped == 3
    assert float(vae.params["w"]) == pytest.approx(1 - 9e-3, abs=1e-4)
    with pytest.raises(FloatingPointError, match="'w'"), pytest.warns(UserWarning):
        fit(vae, f32([0.5, 1.5]), steps=50)
    assert float(vae.params["w"]) == pytest.approx(1 - 9e-3, abs=1e-4)


def test_an_interrupted_run_keeps_its_finished_steps(ppl, fit):
    def rate(step):
        if step == 300:
            raise KeyboardInterrupt
        return 0.01

    vae = row_counter(ppl)
    with pytest.raises(KeyboardInterrupt):
        fit(vae, np.ones((1, 1)), steps=1000, lr=rate)
    assert float(vae.params["w"][0]) == pytest.approx(-2.56, rel=1e-3)


@pytest.mark.parametrize("backend", ["numpyro"])
def test_eager_jax_steps_equal_compiled_ones(ppl, fit):
    problem = LinearGaussian(ppl)
    vaes = problem.vae(), problem.vae()
    for vae, fast in zip(vaes, (True, False), strict=True):
        fit(vae, problem.data(10), steps=3, lr=0.1, fast=fast)
    assert_close(*map(weights_of, vaes))


@pytest.mark.parametrize("family", ["GaussianVAE", "HierarchicalVAE", "HelmholtzMachine"])
def test_a_new_decoder_starts_at_the_log_odds_of_the_values_seen(backend, fit, family):
    y = f32([[1, 0, np.nan], [1, 0, 1], [1, 1, np.nan], [1, 0, np.nan]])
    vae = getattr(pv.models, family)(3, 2, missing=True, backend=backend)
    fit(vae, y, pv.ELBO(), steps=1, lr=0.0)
    (name,) = (n for n, x in vae.params.items() if n.endswith("bias") and x.any())
    assert name.startswith("decoder")
    np.testing.assert_allclose(vae.params[name], np.log([9, 3 / 7, 3]), rtol=1e-6)

    given = getattr(pv.models, family)(3, 2, missing=True, backend=backend)
    given.set_params({name: f32([0, 2, 0])})
    fit(given, y, pv.ELBO(), steps=1, lr=0.0)
    np.testing.assert_array_equal(given.params[name], [0, 2, 0])
