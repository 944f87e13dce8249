"""Diffusion against the stock ELBO on its full chain, and against Gaussian closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit
from support import assert_close, bits, f32, in_role, perturb, stock, theirs, weights_of

import ppl_vae as pv
from ppl_vae.models import Diffusion
from ppl_vae.nets import Layer
from ppl_vae.nets.schedules import signal_and_noise


class Best(Layer):
    """E[eps | z] for data from N(mean, spread^2); class k moves the mean by k + 1."""

    def __init__(self, mean=0.0, spread=1.0):
        self.mean, self.spread = f32([mean]), spread

    def __call__(self, z, log_snr, labels=None):
        signal, noise = signal_and_noise(self.ppl, log_snr, z)
        mean = self.mean if labels is None else self.mean + labels[:, None] + 1
        return noise * (z - signal * mean) / ((signal * self.spread) ** 2 + noise**2)


def gaussian(backend, levels, denoiser=None, shape=1, **options):
    options = {"prediction": "noise", "denoiser": denoiser or Best(), **options}
    return Diffusion(shape, levels, "normal", backend=backend, **options)


def exact_gap(log_snr, y):
    """ln N(y; 0, 1) - ELBO for `Best()`, from each term's closed form."""
    kept, snr = expit(log_snr), np.exp(log_snr)
    errors = (1 - kept) ** 2 * y**2 + kept * (1 - kept)
    decoder = (np.log(2 * np.pi / snr[0]) + errors[0] * snr[0]) / 2
    prior = (kept[-1] * (y**2 - 1) - np.log1p(-kept[-1])) / 2
    return stats.norm.logpdf(y) + decoder + prior - np.diff(snr) @ errors[1:] / 2


def test_the_bound_approaches_the_log_density(backend):
    y, gaps = np.ones((64, 64)), {}
    for levels in (10**3, 10**4, 10**5, None):
        vae = gaussian(backend, levels, shape=64, log_snr=(12, -12))
        score = pv.evaluate(vae, y, draws=1024, progress=False)
        measured = stats.norm.logpdf(1) - score.elbo.mean() / 64
        gaps[levels] = exact_gap(vae.log_snr, 1.0) if levels else 0
        assert measured == pytest.approx(gaps[levels], abs=0.006)
        # The stated error is that of one example, and the rows' strata then cancel much of it.
        assert score.elbo.std() == pytest.approx(score.elbo_error.mean(), rel=0.3)
    np.testing.assert_allclose(list(gaps.values()), [0.07, 0.007, 0.0007, 0], rtol=0.06)


@pytest.mark.parametrize(
    "likelihood, prediction, y",
    [
        ("normal", "noise", [0.3, -1]),
        ("bernoulli", "v", [0, 1]),
        ("logistic_mixture", "v", [0, 99]),
    ],
)
def test_one_random_level_has_the_stock_loss_and_gradient(backend, likelihood, prediction, y):
    options = {"log_snr": (1.5, -1), "prediction": prediction, "hidden": 3, "backend": backend}
    vae, rows = perturb(Diffusion(2, 3, likelihood, **options), 0.1), 60_000
    y = np.tile(f32(y), (rows, 1))
    ours, full = in_role(vae, y, "training"), theirs(vae, y, stock(vae.ppl))
    assert ours[0] / rows == pytest.approx(full[0] / rows, rel=0.015)  # 3 standard errors
    ours, full = (np.concatenate([g[n].ravel() for n in full[1]]) for g in (ours[1], full[1]))
    assert np.linalg.norm(ours - full) < 0.05 * np.linalg.norm(full)


def test_the_simple_loss_is_the_squared_error_and_leaves_the_scores(fit):
    y, vae = np.ones((4000, 1)), gaussian("pyro", 50, loss="simple", log_snr=(4, -4))
    history = fit(vae, y, steps=20, batch_size=4000, lr=0.0)
    assert history.loss.mean() == pytest.approx(expit(vae.log_snr).mean() / 2, abs=0.01)
    bound = stats.norm.logpdf(1) - exact_gap(vae.log_snr, 1.0)
    assert history.elbo.mean() == pytest.approx(bound, abs=0.05)
    assert pv.evaluate(vae, y, draws=20).elbo.mean() == pytest.approx(bound, abs=0.05)
    fit(vae, y, steps=100, lr=0.1, schedule="cosine", batch_size=1000)
    assert vae.params["denoiser.mean"].item() == pytest.approx(1, abs=0.1)


def test_samplers_draw_the_data_and_guidance_strengthens_the_class(backend):
    vae = gaussian(backend, 1000, Best(-1.0, 0.5), classes=2)
    for options, mean in [({}, -1), ({"label": 1, "guidance": 1.5, "method": "ddim"}, 2)]:
        drawn = vae.generate(4000, seed=0, **options)
        assert stats.kstest(drawn[:, 0], stats.norm(mean, 0.5).cdf).statistic < 0.035
    # DDIM follows the flow that keeps each quantile, so it is a known map from z.
    z, level = np.linspace(-2, 2, 5)[:, None], 700
    kept = expit(vae.log_snr[level - 1])
    quantiles = (z - np.sqrt(kept)) / np.sqrt(0.25 * kept + 1 - kept)
    found = vae.denoise(z, level, label=1, method="ddim", mean=True)
    np.testing.assert_allclose(found, 1 + 0.5 * quantiles, atol=0.02)


def test_the_sampler_and_the_encoder_are_the_full_programs():
    vae, y = perturb(Diffusion(1, 4, "normal", log_snr=(2, -2), hidden=4), 0.2), np.ones((8000, 1))
    free, encoded, joint = vae.generator_joint(8000), vae.encode(y), vae.encoder_joint(y)
    pairs = [(vae.generate(8000), free["y"]), (vae.decode({"z2": free["z2"]}), free["y"])]
    pairs += [(vae.encode(y, level=3), joint["z3"])]
    pairs += [(encoded["z3"] - encoded["z2"], joint["z3"] - joint["z2"])]
    for ours, reference in pairs:
        assert stats.ks_2samp(ours[:, 0], reference[:, 0]).statistic < 0.03


def test_the_published_schedules():
    """The products of 1 - beta at steps 1, 500 and 1,000, as the papers' formulas give them."""
    published = {
        "linear": [0.9999, 0.0785872, 4.03583e-5],
        "cosine": [0.999959, 0.493844, 2.42877e-9],
    }
    for schedule, kept in published.items():
        log_snr = gaussian("pyro", 1000, schedule=schedule).log_snr
        np.testing.assert_allclose(expit(log_snr[[0, 499, 999]]), kept, rtol=1e-5)


def test_the_noise_profile_is_the_known_curve():
    profile = gaussian("pyro", None).noise_profile(np.ones((5000, 1)), points=7)
    np.testing.assert_allclose(
        profile.bits.mean(1), expit(profile.log_snr) / 2 / np.log(2), rtol=0.08
    )
    assert len(profile.plot().axes[0].lines[0].get_xdata()) == 7


def test_a_unet_learns_its_classes_at_an_odd_size(backend, fit):
    patterns = np.random.default_rng(0).random((2, 5, 3)) < 0.5
    labels = np.arange(64) % 2
    vae = Diffusion((5, 3), 100, classes=2, hidden=(8, 8), backend=backend)
    fit(vae, (patterns[labels], labels), steps=250, batch_size=16, lr=0.02, schedule="cosine")
    drawn = vae.generate(label=labels[:8], steps=20, guidance=2, seed=0)
    assert np.mean(drawn == patterns[labels[:8]]) > 0.95
    assert pv.evaluate(vae, (patterns, np.arange(2))).elbo.min() > -15 * np.log(2) / 2


def test_diagnose_measures_a_short_chain_and_labels_a_deep_one(tmp_path):
    deep, y = gaussian("pyro", 1000, log_snr=(3, -8)), f32([[1.0], [-0.5]])
    report = pv.diagnose(deep, y)
    assert report.method == "bound" and np.isnan(report.gap).all()
    assert "with_levels" in str(report) and "The bound" in report.to_html()
    np.testing.assert_array_equal(report.to_arviz()["diagnostics"]["elbo"], report.elbo)
    report = pv.diagnose(deep.with_levels(2), y, checks=[], temperatures=20)
    log_snr = deep.log_snr[[0, -1]]
    kept, rise = expit(log_snr), log_snr[0] - log_snr[1]
    variance = kept[0] * (1 - kept[0]) * -np.expm1(-rise) + np.exp(-log_snr[0])
    variance += kept[1]  # the estimate of x at the top, which z1 carries down
    elbo = [stats.norm.logpdf(x) - exact_gap(log_snr, x) for x in y[:, 0]]
    np.testing.assert_allclose(report.elbo, elbo, rtol=0.03)
    np.testing.assert_allclose(
        report.log_evidence, stats.norm(0, variance**0.5).logpdf(y[:, 0]), atol=0.6
    )


def test_another_chain_has_weights_of_its_own(fit):
    class Denoiser(torch.nn.Linear):
        def forward(self, z, log_snr):
            return super().forward(z)

    vae = gaussian("pyro", 1000, Denoiser(1, 1))
    before, short = weights_of(vae), vae.with_levels(2)
    assert_close(weights_of(short), before, 0)
    fit(short, np.ones((4, 1)), steps=2, lr=0.1)
    assert_close(weights_of(vae), before, 0)


def test_like_gives_the_labels():
    vae, labels = gaussian("pyro", 3, classes=2), np.array([0, 1, 1])
    np.testing.assert_array_equal(
        vae.generate(like=(np.zeros((3, 1)), labels), seed=0), vae.generate(label=labels, seed=0)
    )
    np.testing.assert_array_equal(
        vae.generate(2, like=(np.zeros((3, 1)), labels), seed=0), vae.generate(label=[0, 1], seed=0)
    )


@pytest.mark.filterwarnings("ignore:This runs")
def test_what_is_refused(fit):
    vae, y = Diffusion(3, hidden=4), bits(4, (3,))
    refusals = {
        "once for each of 1000 levels": lambda: fit(vae, y, pv.IWAE(3), steps=1),
        "takes only 0 and 1": lambda: pv.evaluate(vae, y / 2),
        "constructed with classes=": lambda: vae.generate(1, label=0),
        "guidance= needs label=": lambda: vae.generate(1, guidance=2),
        "level must be at most 1000": lambda: vae.encode(y, level=1001),
        "names from z1 to z1000": lambda: vae.decode(y),
        "has its own ends": lambda: Diffusion(3, schedule="cosine", log_snr=(3, -3)),
        "from 0 to 1, and -1": lambda: pv.evaluate(Diffusion(3, classes=2), (y, [0, 1, 2, 0])),
        "no site a level": lambda: Diffusion(3, None, hidden=4).guide(y),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
