"""Resuming, stopping early, accumulating and watching a run."""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import LinearGaussian, assert_close, bits, f32, row_counter, sgd, weights_of

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.models import GaussianVAE
from ppl_vae.training import TensorBoard

PYRO = get_backend("pyro")


class Eventful(GaussianVAE):
    """It has all that a resumed run could get wrong: state, a start and defaults of its own."""

    def __init__(self, backend="pyro"):
        super().__init__((3, 3), 2, hidden=4, binarize="dynamic", backend=backend)

    def guide(self, y):
        running = self.ppl.state("running", {"mean": np.zeros((3, 3), np.float32)})
        centered = y - running["mean"]
        running["mean"] = 0.9 * running["mean"] + 0.1 * self.ppl.xp.mean(y, axis=0)
        return super().guide(centered)

    def start(self, batch):
        self.set_params({"decoder.layers.1.bias": batch[0].mean(0).ravel()})

    def fit_defaults(self, steps, trained):
        return {"objective": pv.ELBO(warmup=trained + steps // 2), "average": 0.9, "clip": 1.0}


def eventful_fit(vae, folder=None, **options):
    return pv.fit(
        vae, 0.9 * bits(30), epochs=8, batch_size=8, validation=bits(5), patience=50,
        checkpoint=folder, progress=False, device="cpu", **options,
    )  # fmt: skip


def stop_at(step):
    return lambda progress: progress.step >= step and progress.stop()


KILLED_WHILE_SAVING = """
import os, signal, sys
from test_long_runs import Eventful, eventful_fit
replace, manifests = os.replace, []

def dying(source, target):
    manifests.extend([target] if str(target).endswith(".json") else [])
    if len(manifests) == 4:  # the new weights and state are there, and the manifest is not
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)

os.replace = dying
eventful_fit(Eventful(sys.argv[1]), sys.argv[2], checkpoint_every=9)
"""


def test_a_run_killed_in_mid_write_resumes_to_the_same_bits(backend, tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, backend, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parent, timeout=120).returncode == -9
    assert pv.load(tmp_path).runtime.steps_trained == 18
    unbroken, resumed = Eventful(backend), Eventful(backend)
    expected, history = eventful_fit(unbroken), eventful_fit(resumed, tmp_path)
    assert history.resumed_at == 18
    assert history.best_step == expected.best_step
    assert_close(history.curves(), expected.curves(), 0)
    np.testing.assert_array_equal(history.validation_elbo, expected.validation_elbo)
    for vae in (resumed, pv.load(tmp_path)):
        assert_close(everything(vae), everything(unbroken), 0)
    assert len(list(tmp_path.iterdir())) == 3


def everything(vae):
    return vae.ppl.to_numpy(vae.runtime.store.weights | vae.runtime.store.buffers)


def native_optimizers():
    import numpyro
    import pyro
    import torch

    alternating = pv.EMVAE(phases=(5, 2))
    return [
        ("pyro", lambda: pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.9}), alternating),
        ("pyro", lambda: functools.partial(torch.optim.AdamW, lr=0.1), None),
        ("numpyro", lambda: numpyro.optim.Adam(0.1), None),
    ]


@pytest.mark.parametrize("case", range(3))
def test_native_optimizers_and_loaders_resume(fit, tmp_path, case):
    from torch.utils.data import DataLoader

    backend, make, objective = native_optimizers()[case]
    problem = LinearGaussian(get_backend(backend))

    def run(**options):
        vae, loader = problem.vae(), DataLoader(problem.data(20), 4, shuffle=True)
        history = fit(vae, loader, objective, epochs=3, optimizer=make(), **options)
        return weights_of(vae), history

    assert run(checkpoint=tmp_path, checkpoint_every=3, callbacks=stop_at(3))[1].stopped_early
    weights, history = run(checkpoint=tmp_path)
    assert history.resumed_at == 3
    assert_close(weights, run()[0], 0)


def test_ctrl_c_saves_the_run_and_a_finished_run_is_not_repeated(fit, tmp_path):
    def rate(step, fail=False):
        if fail and step == 300:
            raise KeyboardInterrupt
        return 0.01

    vae, run = row_counter(PYRO), functools.partial(fit, data=np.ones((1, 1)), checkpoint=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(vae, steps=400, lr=functools.partial(rate, fail=True))
    assert run(vae, steps=400, lr=rate).resumed_at == 256
    vae.save(tmp_path)
    vae = row_counter(PYRO)
    with pytest.warns(UserWarning, match="is finished"):
        assert len(run(vae, steps=400, lr=rate).loss) == 400
    assert float(vae.params["w"][0]) == pytest.approx(-4, rel=1e-3)
    assert run(vae, steps=410, lr=rate).resumed_at == 400  # the rate does not depend on the length


def test_another_run_or_a_damaged_one_is_refused_and_kept(fit, tmp_path):
    def run(data=None, latent=2, folder="run", **options):
        vae = GaussianVAE((3, 3), latent, hidden=4)
        options = {"steps": 3, "fast": False} | options
        return fit(vae, bits() if data is None else data, checkpoint=tmp_path / folder, **options)

    run()
    files = {path: path.read_bytes() for path in tmp_path.glob("run/*")}
    GaussianVAE((3, 3), 2, hidden=4).save(tmp_path / "saved")
    (tmp_path / "notes.txt").write_text("mine")
    for change, message in [
        ({"latent": 3}, "latent is 2 there, and 3 here"),
        ({"data": bits(seed=1)}, "checksum"),
        ({"steps": 4}, "cosine from 0.004 over 3 steps"),
        ({"objective": pv.IWAE(2)}, "objective"),
        ({"batch_size": 4}, "rows of a step"),
        ({"folder": "saved"}, "holds a saved VAE"),
        ({"folder": "."}, "is no checkpoint"),
    ]:
        with pytest.raises(pv.CheckpointError, match=message):
            run(**change)
    assert {path: path.read_bytes() for path in tmp_path.glob("run/*")} == files
    state = next(tmp_path.glob("run/run-*"))
    state.write_bytes(files[state][:-1])
    with pytest.raises(pv.CheckpointError, match="damaged"):
        run()


def test_both_stages_of_a_vq_vae_resume(fit, tmp_path):
    def trained(stop=(), folder=None):
        vae = pv.models.VQVAE((3, 3), 4, positions=2, hidden=4, prior_size=(4, 1, 1))
        options = {"epochs": 2, "batch_size": 32, "progress": False, "device": "cpu", "fast": False}
        pv.fit(vae, bits(), checkpoint=folder and folder / "codes", **options)
        vae.fit_prior(bits(), checkpoint=folder and folder / "prior", callbacks=stop, **options)
        return everything(vae)

    trained(stop_at(2), tmp_path)
    with pytest.warns(UserWarning, match="codes is finished"):
        assert_close(trained(folder=tmp_path), trained(), 0)


def version_2_run(folder, **options):
    vae = GaussianVAE(3, 1, "normal", hidden=2)
    y = np.arange(18).reshape(6, 3) / 10
    options |= {"epochs": 4, "batch_size": 4, "average": 0.5, "validation": y, "patience": 9}
    return pv.fit(vae, y, checkpoint=folder, progress=False, device="cpu", **options)


def test_a_version_2_checkpoint_still_resumes(tmp_path):
    folder = Path(__file__).parent / "checkpoints"
    history = version_2_run(shutil.copytree(folder / "version_2", tmp_path / "run"))
    assert history.resumed_at == 4
    assert history.loss == pytest.approx(json.loads((folder / "version_2.json").read_text()), 1e-4)


def test_accumulated_batches_equal_one_large_batch(ppl, fit):
    def trained(**options):
        def model(y):
            w = ppl.param("w", np.ones(2, np.float32))
            ppl.factor("prior", -ppl.xp.sum(w**2))
            with ppl.plate("data", len(y)):
                ppl.factor("fit", -((y @ w - 1) ** 2))

        vae = pv.VAE(model, lambda y: None, ppl.name)
        y = np.random.default_rng(0).normal(size=(14, 2))
        history = fit(vae, y, epochs=3, optimizer=sgd(ppl, 0.1), clip=2.0, **options)
        return weights_of(vae) | history.curves()

    assert_close(trained(batch_size=4, accumulate=3), trained(batch_size=12), 1e-5)


def test_clipping_bounds_the_step(fit):
    vae = row_counter(PYRO)
    fit(vae, f32([[30, 40]]), steps=2, optimizer=sgd(PYRO), clip=1.0)
    np.testing.assert_allclose(vae.params["w"], [-1.2, -1.6], rtol=1e-6)


def drifting(ppl):
    """Under Adam at rate 1 on rows of 1000, loc is the number of steps taken."""

    def model(y):
        loc = ppl.param("loc", f32(0))
        with ppl.plate("data", len(y)):
            ppl.sample("y", ppl.dist.Laplace(loc, 1.0), obs=y)

    return pv.VAE(model, lambda y: None, ppl.name)


@pytest.mark.parametrize(("warmup", "best"), [(0, 5), (8, 8)])
def test_early_stopping_waits_for_the_warm_up_and_restores_the_best(fit, warmup, best):
    vae, objective = drifting(PYRO), pv.ELBO(warmup=warmup)
    history = fit(vae, [1000.0], objective, epochs=99, lr=1.0, validation=[5.0], patience=3)
    assert (history.best_step, len(history.loss), history.stopped_early) == (best, best + 3, True)
    assert float(vae.params["loc"]) == pytest.approx(best, rel=1e-4)


def test_no_infinity_reaches_the_running_state_or_the_optimizer(ppl, fit):
    def model(y):
        w = ppl.param("w", f32(0))
        running = ppl.state("running", {"sum": f32(0), "mask": f32(-np.inf)})
        running["sum"] = running["sum"] + ppl.xp.sum(ppl.xp.exp(y[:, 0]))
        with ppl.plate("data", len(y)):
            ppl.factor("cost", -w * y[:, 1])

    vae, rows = pv.VAE(model, lambda y: None, ppl.name), f32([[0, 1], [100, 1], [0, 1e30]])
    with pytest.warns(UserWarning, match="Skipping step"):
        assert fit(vae, rows, epochs=2, batch_size=1, lr=1.0).skipped == 4
    assert float(vae.runtime.store.buffers["running/sum"]) == 2
    assert float(vae.params["w"]) == pytest.approx(-2, rel=1e-4)


def test_a_run_of_bad_steps_names_the_site_and_keeps_the_last_good_state(fit, tmp_path):
    def model(y):
        scale = PYRO.param("scale", f32(2.5))
        with PYRO.plate("data", len(y)):
            PYRO.sample("height", PYRO.dist.Normal(0.0, scale), obs=y)

    vae = pv.VAE(model, lambda y: None)
    with pytest.raises(FloatingPointError, match=r"step 12.*site 'height'"), pytest.warns():
        fit(vae, [0.0], steps=50, lr=1.0, checkpoint=tmp_path)
    saved = pv.VAE(model, lambda y: None).load_weights(tmp_path)
    assert np.isfinite(float(vae.params["scale"]))
    assert_close(weights_of(saved), weights_of(vae), 0)


def test_callbacks_tensorboard_and_the_plot_show_the_history(fit, tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    problem, seen = LinearGaussian(PYRO), []
    callbacks = [TensorBoard(tmp_path), lambda p: seen.append((p.epoch, weights_of(p.vae)))]
    vae, y = problem.vae(), problem.data(20)
    history = fit(vae, y, epochs=3, batch_size=5, validation=y, callbacks=callbacks)
    assert [epoch for epoch, _ in seen] == [1, 2, 3]
    assert_close(seen[-1][1], weights_of(vae), 0)
    logged = {}
    for event in EventFileLoader(os.fspath(next(tmp_path.iterdir()))).Load():
        for value in event.summary.value:
            logged.setdefault(value.tag, []).append((event.step, value.tensor.float_val[0]))
    means = history.kl["z"].reshape(3, 4).mean(1)
    np.testing.assert_allclose(logged["kl/z"], np.c_[[4, 8, 12], means], rtol=1e-6)
    training, held_out = history.plot().axes[0].lines
    np.testing.assert_allclose(training.get_ydata(), history.elbo)
    np.testing.assert_allclose(held_out.get_xydata(), logged["held_out_elbo"], rtol=1e-6)


def test_other_rows_validation_or_settings_beside_code_are_another_run(fit, tmp_path):
    def run(folder, y, held_out=None, settings=None, **options):
        vae = LinearGaussian(PYRO).vae(eval_kwargs=settings)
        options = {"steps": 2, "lr": 0.1, "fast": False} | options
        return fit(vae, y, validation=held_out, checkpoint=tmp_path / folder, **options)

    y = LinearGaussian(PYRO).data(1000)
    changed = y + (np.arange(1000) == 1)[:, None]
    run("arrays", y, y[:5])
    run("stream", lambda: [y[:100]])
    for fault, call in {
        "the data's checksum in fit is": lambda: run("arrays", changed, y[:5]),
        "checksum of validation": lambda: run("arrays", y, y[1:6]),
        "eval_kwargs is None": lambda: run("arrays", y, y[:5], settings={}),
        "checksum in fit": lambda: run("stream", lambda: [2 * y[:100]]),
    }.items():
        with pytest.raises(pv.CheckpointError, match=fault):
            call()

    def endless():
        return itertools.repeat(y[:100])

    run("endless", endless)
    assert run("endless", endless, steps=4).resumed_at == 2
    with pytest.raises(ValueError, match="patience= counts epochs"):
        run("never", endless, y[:5], patience=1)


def test_saving_does_not_replace_an_unfinished_run(tmp_path):
    eventful_fit(Eventful(), tmp_path, callbacks=stop_at(4))
    with pytest.raises(pv.CheckpointError, match="unfinished run"):
        Eventful().save(tmp_path)
    assert eventful_fit(Eventful(), tmp_path).resumed_at == 4


def test_a_run_keeps_the_defaults_that_it_started_under(fit, tmp_path):
    def run(vae, **options):
        fit(vae, bits(16), epochs=4, **options)
        return weights_of(vae)

    new = functools.partial(pv.models.HelmholtzMachine, (3, 3), 2)
    general = {"objective": pv.ELBO(), "lr": 2e-3, "schedule": "cosine"}
    run(new(), checkpoint=tmp_path, callbacks=lambda progress: progress.stop(), **general)
    assert_close(run(new(), checkpoint=tmp_path), run(new(), **general), 0)
    assert_close(
        run(new()), run(new(), objective=pv.EMVAE(5, wake=0.5), lr=5e-3, schedule="cosine"), 0
    )
