"""The rows of weights on which ArviZ's PSIS raises, or calls a hopeless guide excellent."""

import numpy as np
import pytest
from known_posteriors import diagnose, scalar_vae

from ppl_vae.diagnostics.pareto import good_k, pareto_k

NOISE = np.random.default_rng(0).normal(size=(200, 1000))


@pytest.mark.parametrize("k", [0.2, 0.7, 1.0])
def test_exact_pareto_tails_give_their_shape(k):
    fitted, labels = pareto_k(k * np.random.default_rng(0).exponential(size=(100, 4000)))
    assert fitted.mean() == pytest.approx(k, abs=0.07) and (labels == "fitted").all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spread", [10, 70, 300, 1000, 1e5])
def test_hopeless_weights_never_pass(spread, dtype):
    assert (pareto_k((spread * NOISE).astype(dtype))[0] > good_k(1000)).all()


def test_rows_without_a_tail_are_labelled_and_leave_their_neighbors_alone():
    rows = {
        "flat": [np.full(1000, -90.0), (-90 + 1e-5 * NOISE[0]).astype(np.float32)],
        "tied": [np.minimum(NOISE[1].round(), 1)],
        "collapsed": [np.where(np.arange(1000) < 20, NOISE[2], -np.inf), np.full(1000, -np.inf)],
        "fitted": [NOISE[3], np.where(np.arange(1000) < 900, NOISE[4], -np.inf)],
    }
    k, labels = pareto_k(np.array([row for group in rows.values() for row in group]))
    assert labels.tolist() == [label for label, group in rows.items() for _ in group]
    assert k[:5].tolist() == [-np.inf] * 3 + [np.inf] * 2
    assert k[5] == pareto_k(NOISE[3:4])[0][0]


def test_k_belongs_to_each_example_and_not_to_the_batch():
    """An encoder r times as wide as the posterior has k = 1 - r^2."""
    vae = scalar_vae(
        "pyro",
        lambda ppl: ppl.dist.Normal(0.0, 1.0),
        lambda ppl, y: ppl.dist.Normal(y / 2, 0.5**0.5 * ppl.xp.where(y > 0, 0.3, 0.9)),
    )
    y = np.tile(np.array([1, -1], np.float32), 20)
    k = diagnose(vae, y, method="importance", checks=(), draws=5000).pareto_k
    assert k[::2].mean() == pytest.approx(0.91, abs=0.15)
    assert k[1::2].mean() == pytest.approx(0.19, abs=0.08)
