"""Holes count for nothing, and are filled from the posterior."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp, softmax
from support import (
    LinearGaussian,
    assert_same,
    bits,
    common_noise,
    f32,
    ours,
    perturb,
    stock,
    theirs,
)

import ppl_vae as pv
from ppl_vae import models
from ppl_vae.likelihoods import Categorical

GRID = np.linspace(-7, 7, 57)


def holed(y, share=0.3):
    return np.where(np.random.default_rng(1).random(y.shape) < share, np.nan, y).astype(np.float32)


def classes_vae(backend):
    vae = models.GaussianVAE(3, 1, Categorical(3), hidden=6, missing=True, backend=backend)
    return perturb(vae, 0.5)


def evidence_by_quadrature(vae, y):
    table = pv.log_densities(vae, np.repeat(y, len(GRID), 0), np.tile(GRID, len(y))[:, None])
    joint = sum(table.model.values()).reshape(len(y), -1)
    return logsumexp(joint, axis=1) + np.log(GRID[1] - GRID[0])


def test_a_row_with_holes_has_its_marginal_and_is_filled_from_its_conditional(backend):
    vae, rows = classes_vae(backend), f32(list(itertools.product(range(3), repeat=3)))
    partial = f32([[0, np.nan, 2], [np.nan, np.nan, 1], [np.nan] * 3])
    evidence = evidence_by_quadrature(vae, np.concatenate([rows, partial]))
    joint = evidence[:27].reshape(3, 3, 3)
    marginals = [logsumexp(joint[0, :, 2]), logsumexp(joint[..., 1]), 0]
    np.testing.assert_allclose(evidence[27:], marginals, atol=1e-4)

    drawn = vae.impute(np.tile(partial[1], (2000, 1)), draws=60, mean=False, seed=0).astype(int)
    assert (drawn[:, 2] == 1).all()
    shares = np.bincount(3 * drawn[:, 0] + drawn[:, 1], minlength=9) / 2000
    np.testing.assert_allclose(shares, softmax(joint[..., 1]).ravel(), atol=0.03)
    assert vae.impute(partial[:1])[0].tolist() == [0, joint[0, :, 2].argmax(), 2]


def test_imputed_means_equal_the_gaussian_conditional_whatever_the_holes_hold(ppl, monkeypatch):
    monkeypatch.setattr("ppl_vae.core.sampling.chunk_room", lambda _: 2**17)  # several blocks
    problem = LinearGaussian(ppl)

    def model(y, seen):
        with ppl.plate("data", len(y)):
            z = ppl.sample("z", ppl.dist.Normal(ppl.xp.zeros(2), 1.0).to_event(1))
            loc = z @ ppl.param("W", problem.W)
            ppl.sample("y", ppl.dist.Normal(loc, 0.7).mask(seen).to_event(1), obs=y)

    vae = pv.VAE(model, lambda y, seen: problem.guide(ppl.xp.where(seen, y, 0.0)), ppl.name)
    y, seen = problem.data(4).astype(float) + 1e-12, np.tile([True, False, True], (4, 1))
    covariance = problem.W.T @ problem.W + 0.49 * np.eye(3)
    exact = y[:, ::2] @ np.linalg.solve(covariance[::2, ::2], covariance[::2, 1])
    results = [
        vae.impute((np.where(seen, y, junk), seen), draws=20_000, seed=0) for junk in (np.nan, 1e30)
    ]
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(results[0][seen], y[seen])
    np.testing.assert_allclose(results[0][:, 1], exact, atol=0.02)


def test_holes_reach_no_gradient_under_our_elbo_or_the_stock_one(ppl):
    vae = perturb(
        models.GaussianVAE(3, 2, "normal", hidden=4, missing=True, backend=ppl.name), 0.05
    )
    y = holed(np.random.default_rng(0).normal(size=(6, 3)))
    y[:, 1] = np.nan
    with common_noise(ppl):
        result = ours(vae, y, pv.ELBO())
        assert_same(result, theirs(vae, y, stock(ppl)))
        if ppl.name == "pyro":  # the reading is shared
            junk = np.ma.masked_array(np.nan_to_num(y, nan=np.inf), np.isnan(y))
            assert_same(ours(vae, junk, pv.ELBO()), result, 0)
    gradient = result[1]["decoder.layers.1.weight"]
    assert np.isfinite(gradient).all() and gradient[:, 0].all() and not gradient[:, 1].any()


def test_the_encoder_tells_a_hole_from_a_zero_also_in_dreams():
    vae = perturb(models.GaussianVAE(2, 1, hidden=4, missing=True, binarize="dynamic"))
    zero, hole = vae.encode(f32([[1, 0], [1, np.nan]]), mean=True)
    assert abs(zero - hole) > 1e-3
    y = f32([[1, np.nan]] * 8)
    gradient = ours(vae, y, pv.EMVAE(phases="E"))[1]["encoder.layers.0.weight"]
    assert gradient[1].any() and not gradient[2:].any()  # value and mask of each feature in turn


def test_training_on_holes_learns_to_fill_them(fit):
    y = bits(400).reshape(400, 9)
    frame = pd.DataFrame(holed(y), index=np.arange(400)[::-1], columns=list("abcdefghi"))
    vae = models.GaussianVAE(9, 2, hidden=16, missing=True)
    fit(vae, frame, steps=300, lr=0.01)
    filled = vae.impute(frame.iloc[:, ::-1], draws=100)
    assert filled.index.equals(frame.index) and list(filled) == list("ihgfedcba")
    holes = frame.isna().to_numpy()
    assert (filled[list(frame)].round().to_numpy() == y)[holes].mean() > 0.9


def test_a_report_shows_holes_as_holes():
    y = holed(bits(4))
    vae = models.CategoricalVAE((3, 3), 2, 0, hidden=4, missing=True)
    report = pv.diagnose(vae, y, checks=["predictive"], draws=100, progress=False)
    np.testing.assert_array_equal(report.observed["y"], y)


def test_holes_are_refused_where_they_were_not_declared():
    vae = models.GaussianVAE((3, 3), 2, hidden=4)
    for data in (holed(bits()), np.ma.masked_invalid(holed(bits()))):
        with pytest.raises(pv.DataError, match="missing=True"):
            vae.impute(data)
    with pytest.raises(pv.ProgramError, match="missing=True"):
        vae.impute(bits())


def test_enumerated_codes_give_the_exact_marginal_of_a_row_with_holes():
    settings = {"patch": 2, "hidden": 4, "quantizer": "soft", "local": True, "network": "conv1d"}
    vae = perturb(models.VQVAE(4, 3, missing=True, **settings))
    rows = f32([[1, 0, 0, 1], [1, 1, 0, 1], [1, np.nan, 0, 1]])
    evidence = pv.evaluate(vae, rows, draws=1).log_evidence
    assert logsumexp(evidence[:2]) == pytest.approx(evidence[2], abs=1e-5)
    assert vae.impute(rows, draws=4000)[2, 1] == pytest.approx(softmax(evidence[:2])[1], abs=0.02)
