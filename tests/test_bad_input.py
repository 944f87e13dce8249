"""Mistakes are caught before the first step, with the site and the remedy."""

import numpy as np
import pytest
from support import LinearGaussian, assert_close, bits, f32, weights_of

import ppl_vae as pv
from ppl_vae.data import Extremes
from ppl_vae.models import GaussianVAE


def with_one(value, row=2345):
    data = bits(3000)
    data[row, 1, 2] = value
    return data


BAD_DATA = [
    (with_one(0.5), r"'y' observes 0.5 in row 2345.*binarize="),
    (255 * bits().astype(np.uint8), r"'y' observes 255.*Divide"),
    (with_one(np.nan), "'y' observes nan in row 2345"),
    (with_one(np.inf), "'y' observes inf in row 2345"),
    (bits()[:0], "empty"),
    (bits(shape=(3, 4)), r"\(64, 3, 4\).*\(examples, 3, 3\)"),
    (bits()[0], "shape"),
    ((bits(), bits()[:5]), r"\[64, 5\] rows"),
    ([[1, 2], [3]], "equal shape"),
    ("digits.npy", "numeric array"),
]


def test_bad_data_is_refused_and_changes_nothing(backend, fit):
    vae = GaussianVAE((3, 3), 2, hidden=8, backend=backend)
    before = weights_of(vae)
    for data, message in BAD_DATA:
        for call in (
            lambda y: fit(vae, y, steps=1),
            lambda y: fit(vae, bits(), steps=1, validation=y),
            lambda y: pv.evaluate(vae, y),
        ):
            with pytest.raises(pv.DataError, match=message):
                call(data)
    assert_close(weights_of(vae), before, 0)


def test_data_as_users_hold_it_gives_the_same_scores(ppl):
    import jax.numpy as jnp
    import torch

    y = bits(6)
    frozen = y.copy()
    frozen.flags.writeable = False
    forms = [y.astype(kind) for kind in (bool, np.uint8, np.int64, np.float16, ">f8")]
    forms += [y.tolist(), frozen, np.asfortranarray(y), y[::-1].copy()[::-1], jnp.asarray(y)]
    forms += [torch.tensor(y, requires_grad=True), torch.tensor(y).bfloat16()]
    family = GaussianVAE((3, 3), 2, hidden=8, backend=ppl.name)
    problem = LinearGaussian(ppl)
    own = pv.VAE(lambda y: problem.model(y[:, 0]), lambda y: problem.guide(y[:, 0]), ppl.name)
    for vae in (family, own):
        expected = pv.evaluate(vae, y, draws=3).elbo
        for form in forms:
            np.testing.assert_allclose(pv.evaluate(vae, form, draws=3).elbo, expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_suspect_rows_hold_every_kind_of_outlier(seed):
    rng = np.random.default_rng(seed)
    table = f32(rng.integers(0, 9, (300_000, 5)) * [1, 10, 100, 1, 1])
    rows = rng.choice(len(table), 4, replace=False)
    table[rows, [0, 1, 3, 4]] = [12, -1, 0.5, np.nan]
    assert set(rows) <= set(Extremes().new_in((table,)))


def mistaken(ppl, mistake):
    dist, xp = ppl.dist, ppl.xp

    def model(y):
        loc = ppl.param("loc", np.zeros(3, np.float32))
        if mistake == "no plate":
            z = ppl.sample("z", dist.Normal(xp.zeros((len(y), 1)), 1.0).to_event(1))
            return ppl.sample("y", dist.Normal(z + loc, 1.0).to_event(1), obs=y)
        if mistake == "batch factor":
            ppl.factor("pooled", xp.sum(y * loc + y))
        options = {"subsample_size": 2} if mistake == "own subsample" else {}
        with ppl.plate("data", len(y), **options) as rows:
            prior = (
                dist.Exponential(xp.ones(1))
                if mistake == "support"
                else dist.Normal(xp.zeros(1), 1.0)
            )
            z = ppl.sample("z", prior.to_event(1))
            if mistake == "extra latent":
                ppl.sample("w", dist.Normal(0.0, 1.0))
            likelihood, observed = dist.Normal(z + loc, 1.0).to_event(1), y[rows]
            if mistake == "no to_event":
                likelihood = dist.Normal(z + loc, 1.0)
            if mistake == "column":
                likelihood, observed = dist.Normal(z[:, 0], 1.0), y[:, :1]
            if mistake == "broadcast":
                observed = y[:, :1]
            if mistake == "negative scale":
                likelihood = dist.Normal(z + loc, loc - 1).to_event(1)
            return ppl.sample("y", likelihood, obs=observed)

    def guide(y):
        options = {"subsample_size": 2} if mistake == "own subsample" else {}
        with ppl.plate("data", len(y), **options) as rows:
            loc = y[rows, : 2 if mistake == "wide guide" else 1]
            ppl.sample("z", dist.Normal(loc, 1.0).to_event(int(mistake != "guide's to_event")))
            if mistake == "extra guide site":
                ppl.sample("u", dist.Normal(0.0, 1.0))

    return pv.VAE(model, guide, ppl.name)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no plate", "'z'.*no plate"),
        ("no to_event", "'y'.*to_event"),
        ("guide's to_event", "'z'.*to_event"),
        ("column", "'y'.*broadcast"),
        ("broadcast", "'y'.*broadcast"),
        ("wide guide", "'z'.*same shape"),
        ("extra latent", "guide lacks latent site 'w'"),
        ("extra guide site", "'u'.*no latent of the model"),
        ("support", "'z'.*same support"),
        ("negative scale", "'y', scale="),
        ("batch factor", "'pooled' depends on the batch"),
        ("own subsample", "'data' draws its own subsample"),
    ],
)
def test_mistaken_programs_are_refused(ppl, fit, mistake, message):
    with pytest.raises(pv.ProgramError, match=message):
        fit(mistaken(ppl, mistake), np.random.default_rng(0).normal(size=(20, 3)), steps=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "epochs= or steps="),
        ({"steps": 1, "epochs": 1}, "epochs= or steps="),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": 10**12}, "limit"),
        ({"steps": 1, "batch_size": 0}, "batch_size"),
        ({"steps": 1, "lr": -1}, "lr must be"),
        ({"steps": 1, "lr": {"decoder": 1}}, "keys"),
        ({"steps": 1, "schedule": "linear"}, "schedule must be"),
        ({"steps": 1, "objective": "elbo"}, "objective must be"),
        ({"steps": 1, "optimizer": "adam"}, "optimizer= takes"),
    ],
)
def test_bad_settings_are_refused(fit, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(GaussianVAE((3, 3), 2, hidden=4), bits(), **options)


def test_sizes_past_the_limits_are_refused_before_allocating():
    with pytest.raises(ValueError, match=r"2\^30"):
        GaussianVAE((10**5, 10**5))
    with pytest.raises(ValueError, match=r"2\^32"):
        GaussianVAE((3, 3), hidden=4).generate(10**12)
