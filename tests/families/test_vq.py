"""VQVAE against Lloyd's K-means, brute force and the stock enumerators."""

import itertools

import numpy as np
import pytest
import torch
from scipy.cluster.vq import kmeans2, vq
from scipy.special import logsumexp
from support import (
    assert_close,
    assert_same,
    bits,
    f32,
    in_role,
    ours,
    perturb,
    stock,
    theirs,
    value_and_gradient,
    weights_of,
)

import ppl_vae as pv
from ppl_vae.models import VQVAE
from ppl_vae.nets import Layer


class Identity(Layer):
    def __call__(self, x):
        return x


def clusterer(backend, codes, **options):
    nets = {"encoder": Identity(), "decoder": Identity(), "positions": 1, "code_size": 2}
    return VQVAE(2, codes, "normal", backend=backend, **nets | options)


def blobs(rows=200, far=0):
    rng = np.random.default_rng(0)
    return f32(far + 3 * rng.normal(size=(5, 2))[np.arange(rows) % 5] + rng.normal(size=(rows, 2)))


def test_identity_networks_give_lloyds_steps(backend, fit):
    y, vae = blobs(), clusterer(backend, 4, decay=0, revive=False)
    vae.set_codebook(y[:4])
    history = fit(vae, y, steps=6, batch_size=200)
    centers, codes = kmeans2(y, y[:4], iter=6, minit="matrix")
    np.testing.assert_allclose(vae.codebook, centers, atol=1e-4)
    np.testing.assert_array_equal(vae.tokenize(y)[:, 0], vq(y, centers)[0])
    shares = np.bincount(codes) / 200
    assert history.records["perplexity"][-1] == pytest.approx(
        np.exp(-shares @ np.log(shares)), 1e-4
    )
    # The commitment term is in the loss, and in no bound.
    assert history.loss[0] + history.elbo[0] == pytest.approx(
        0.25 * np.mean(vq(y, y[:4])[1] ** 2), 1e-3
    )
    scale = 1e-3 + np.exp(10 * weights_of(vae)["likelihood.raw_scale"])
    errors = (y - centers[vq(y, centers)[0]]) / scale
    bound = -np.sum(errors**2 / 2 + np.log(scale * np.sqrt(2 * np.pi)), axis=1) - np.log(4)
    np.testing.assert_allclose(pv.evaluate(vae, y).elbo, bound, rtol=1e-3)


@pytest.mark.parametrize("revive", [True, False])
def test_dead_codes_move_to_the_data_or_stay(backend, revive, fit):
    y, vae = blobs(), clusterer(backend, 5, decay=0.5, revive=revive)
    start = f32([y[0], y[1], [50, 50], [60, 60], [70, 70]])
    vae.set_codebook(start)
    history = fit(vae, y, steps=60, batch_size=200)
    assert history.records["usage"][[0, -1]].tolist() == pytest.approx([0.4, 1 if revive else 0.4])
    if revive:
        means = [y[vae.tokenize(y)[:, 0] == k].mean(0) for k in range(5)]
        np.testing.assert_allclose(vae.codebook, means, atol=0.01)
    else:
        np.testing.assert_allclose(vae.codebook[2:], start[2:], rtol=1e-5)


def test_the_start_is_k_means_even_far_from_the_origin(fit):
    y, vae = blobs(far=5000), clusterer("pyro", 5, decay=0.999)
    fit(vae, y, steps=1)
    best = min(vq(y, kmeans2(np.float64(y), 5, minit="++", rng=n)[0])[1].mean() for n in range(5))
    found = np.linalg.norm(y - vae.detokenize(vae.tokenize(y)), axis=1)
    assert found.mean() < 1.1 * best


def test_the_encoders_gradient_is_straight_through(backend):
    class Scaled(Layer):
        def __init__(self):
            self.factor = f32([1.0])

        def __call__(self, x):
            return self.factor * x

    nets = {"encoder": Scaled(), "decoder": Identity(), "positions": 1, "code_size": 2}
    vae, y = VQVAE(2, 4, pv.likelihoods.Normal(2.0), backend=backend, **nets), blobs(20)
    vae.set_codebook(y[:4])
    misses = y - y[vq(y, y[:4])[0]]
    gradient = in_role(vae, y, "training")[1]["encoder.factor"]
    assert gradient == pytest.approx(np.sum((-misses / 4 + 2 * 0.25 * misses) * y), rel=1e-4)


def test_finite_scalar_codes_are_the_nearest_of_a_grid():
    vae, y = clusterer("pyro", 40, quantizer="fsq"), blobs() / 3
    grid = [(a, b) for b in np.linspace(-0.8, 0.8, 5) for a in np.linspace(-0.875, 0.875, 8)]
    np.testing.assert_allclose(vae.codebook, grid, atol=1e-6)
    np.testing.assert_array_equal(vae.tokenize(y)[:, 0], vq(np.tanh(y), f32(grid))[0])


SOFT = {"quantizer": "soft", "patch": 2, "code_size": 2, "hidden": 3, "temperature": 2.0}


@pytest.mark.parametrize("local, likelihood", [(True, "normal"), (False, "bernoulli")])
def test_enumeration_equals_brute_force_and_the_stock_enumerators(ppl, local, likelihood):
    options = {"local": local, "backend": ppl.name, **SOFT}
    vae, y = perturb(VQVAE((2, 4), 3, likelihood, **options), 0.05), bits(5, (2, 4))
    plain = VQVAE((2, 4), 3, likelihood, enumerate=False, **options)
    plain.set_params(vae.params)
    grids = np.array(list(itertools.product(range(3), repeat=2)))
    rows, codes = np.repeat(y, 9, axis=0), np.tile(grids, (5, 1))

    def brute_force(_, programs, batch):
        run = programs.run(batch, {"codes": programs.store.place(codes)})
        log_q = run.guide.sites["codes"].log_density
        log_p = sum(site.log_density for site in run.model.scored.values())
        return ppl.xp.sum(ppl.xp.exp(log_q) * (log_q - log_p))

    exact = value_and_gradient(plain, rows, brute_force)
    assert_same(ours(vae, y, pv.ELBO()), exact)
    assert_same(in_role(vae, y, "training"), exact)
    assert_same(theirs(vae, y, stock(ppl, "TraceEnum_ELBO", max_plate_nesting=2)), exact)
    joint = sum(pv.log_densities(plain, rows, codes).model.values()).reshape(5, 9)
    report = pv.diagnose(vae, y, checks=[])
    assert report.method == "exact" and -report.elbo.sum() == pytest.approx(exact[0], rel=1e-5)
    np.testing.assert_allclose(report.log_evidence, logsumexp(joint, axis=1), rtol=1e-5)


def test_the_mean_over_states_is_accurate_far_from_zero():
    options = {"positions": 1, "quantizer": "soft", "hidden": ()}
    vae, y = VQVAE(2, 4, pv.likelihoods.Normal(0.1), **options), 1000 + blobs(8) / 30
    vae.set_params({"decoder.layers.0.bias": f32([1000, 1000])})
    assert in_role(vae, y, "training")[0] == pytest.approx(ours(vae, y, pv.ELBO())[0], rel=1e-3)


def test_a_frozen_encoder_of_ones_own_keeps_its_weights_and_statistics(fit, tmp_path):
    def build():
        encoder = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        return clusterer("pyro", 4, encoder=encoder, prior_size=(4, 1, 1))

    vae, y = build(), blobs()
    fit(vae, y, steps=3)
    vae.fit_prior(y, steps=1, progress=False)
    before = {name: x for name, x in vae.params.items() if name.startswith(vae.frozen)}
    fit(vae, 2 * y, steps=3, optimizer=lambda weights: torch.optim.AdamW(weights, weight_decay=9))
    assert len(before) == 10
    assert_close({name: vae.params[name] for name in before}, before, 0)
    vae.save(tmp_path)
    np.testing.assert_array_equal(
        pv.evaluate(build().load_weights(tmp_path), y).elbo, pv.evaluate(vae, y).elbo
    )


def test_enumeration_is_refused_where_it_would_be_wrong(fit):
    with pytest.raises(pv.ProgramError, match=r"mixes 16 positions.*straight-through.*EMVAE"):
        VQVAE((8, 8), 3, enumerate=True, **SOFT)
    with pytest.raises(pv.ProgramError, match=r"transformer prior.*samples the codes"):
        VQVAE((8, 8), 3, local=True, prior="transformer", enumerate=True, **SOFT)
    y = bits(64, (8, 8))
    mixing, staged = VQVAE((8, 8), 3, **SOFT), VQVAE((8, 8), 3, local=True, **SOFT)
    assert staged.runtime.admit(y).layout.marked
    staged.fit_prior(y, steps=1, progress=False)
    assert not any(vae.runtime.admit(y).layout.marked for vae in (mixing, staged))
    y = np.ones((16, 8, 8)) * (np.arange(16) % 2)[:, None, None]
    fit(mixing, y, steps=100, lr=0.02)  # by EM-VAE
    assert pv.evaluate(mixing, y, draws=50).log_evidence.mean() > -64 * np.log(2) / 2


def test_the_two_stages(backend, fit, tmp_path):
    y = bits(128, (2, 4))
    vae = VQVAE((2, 4), 3, patch=2, code_size=2, hidden=4, prior_size=(8, 1, 1), backend=backend)
    fit(vae, y, steps=150, lr=0.03, schedule="cosine")
    with pytest.warns(UserWarning, match="prior is still uniform"):
        vae.generate(2)
    tokens, before, codebook = vae.tokenize(y), pv.evaluate(vae, y), vae.stored_codebook()
    assert tokens.shape == (128, 1, 2) and np.mean(vae.detokenize(tokens).round() == y) > 0.9
    np.testing.assert_allclose(before.kl["codes"], 2 * np.log(3), rtol=1e-6)

    history = vae.fit_prior(y, validation=y, steps=100, batch_size=128, progress=False)
    after, shares = pv.evaluate(vae, y), np.unique(tokens, axis=0, return_counts=True)[1] / 128
    assert after.kl["codes"].mean() == pytest.approx(-history.validation_elbo[-1], abs=1e-4)
    assert after.kl["codes"].mean() == pytest.approx(-shares @ np.log(shares), abs=0.1)
    np.testing.assert_allclose(
        after.elbo + after.kl["codes"], before.elbo + 2 * np.log(3), atol=1e-4
    )
    drawn = vae.generate(2000, mean=True, seed=0).mean(0)
    np.testing.assert_allclose(drawn, vae.detokenize(tokens).mean(0), atol=0.05)

    vae.save(tmp_path)
    loaded = pv.load(tmp_path, "pyro")
    np.testing.assert_allclose(pv.evaluate(loaded, y).elbo, after.elbo, rtol=1e-4)
    fit(loaded, 1 - y, steps=5, lr=0.1)
    np.testing.assert_array_equal(loaded.tokenize(y), tokens)
    assert_close(loaded.stored_codebook(), codebook, 0)


@pytest.mark.parametrize(
    "shape, options, tokens",
    [
        ((7, 5, 2), {}, (2, 2)),
        ((9,), {"network": "conv1d"}, (3,)),
        ((8, 3), {"network": "conv1d", "local": True, "quantizer": "fsq"}, (2,)),
        ((4, 6, 2), {"local": True, "patch": 2}, (2, 3)),
        ((6,), {}, (4,)),
        ((4, 4), {"positions": 1}, (1,)),
    ],
)
def test_every_layout_learns_to_tell_two_examples_apart(shape, options, tokens, fit):
    y, vae = bits(1, shape), VQVAE(shape, 64, hidden=16, **options)
    y = np.concatenate([y, 1 - y])
    fit(vae, y, steps=120, lr=0.02, schedule="cosine")
    assert vae.tokenize(y).shape == (2, *tokens)
    assert np.mean(vae.detokenize(vae.tokenize(y)).round() == y) > 0.95
    np.testing.assert_allclose(
        vae.reconstruct(y, mean=True), vae.decode(vae.encode(y), mean=True), atol=1e-5
    )


def test_a_stock_svi_trains_the_codebook(ppl):
    vae, y = clusterer(ppl.name, 5, decay=0.5), ppl.asarray(blobs(), None)
    infer, optim = __import__(ppl.name).infer, __import__(ppl.name).optim
    if ppl.name == "pyro":
        svi = infer.SVI(vae.model, vae.guide, optim.Adam({}), infer.Trace_ELBO())
        for _ in range(80):
            svi.step(y)
    else:
        import jax

        svi = infer.SVI(vae.model, vae.guide, optim.Adam(1e-3), infer.Trace_ELBO())
        state = svi.run(jax.random.key(0), 80, y, progress_bar=False).state
        vae.set_params(svi.get_params(state) | state.mutable_state)
    means = [blobs()[vae.tokenize(y)[:, 0] == k].mean(0) for k in range(5)]
    np.testing.assert_allclose(vae.codebook, means, atol=0.01)


def test_bad_tokens_and_an_unknown_gap():
    vae = VQVAE((8, 8), 9, patch=2, hidden=2)
    for message, tokens in {"hold 9": np.full((1, 4, 4), 9), "of shape": np.zeros((4, 4))}.items():
        with pytest.raises(pv.DataError, match=message):
            vae.detokenize(tokens)
    report = pv.diagnose(vae, bits(3, (8, 8)))
    assert np.isnan(report.gap).all() and "encoder is deterministic" in str(report)
