"""Labels, covariates, size factors and layouts, for each family that takes them."""

import itertools

import numpy as np
import pytest
from support import assert_close, bits, f32, ours, perturb

import ppl_vae as pv
from ppl_vae import models
from ppl_vae.likelihoods import NegativeBinomial
from ppl_vae.models import Condition, GaussianVAE
from ppl_vae.models.conditions import PARTS

FAMILIES = {
    "gaussian": (GaussianVAE, {"latent": 1, "hidden": 6}),
    "gaussian-conv": (
        GaussianVAE,
        {"latent": 1, "network": "conv", "hidden": 2, "prior": "mixture", "components": 2},
    ),
    "categorical": (models.CategoricalVAE, {"classes": 2, "latent": 1, "hidden": 6}),
    "helmholtz": (models.HelmholtzMachine, {"layers": (2, 1)}),
    "hierarchical": (models.HierarchicalVAE, {"latents": (1, 1), "hidden": 6, "step_hidden": 4}),
    "nvae": (models.NVAE, {"groups": (1, 1), "latent": 1, "channels": 4}),
    "vq": (models.VQVAE, {"codes": 2, "patch": 2, "hidden": 4, "quantizer": "soft", "local": True}),
}
PAIRS = f32(list(itertools.product([0, 1], repeat=2)))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_conditional_sums_to_one_over_the_observed_values(name, tmp_path):
    family, settings = FAMILIES[name]
    parts = ("encoder", "decoder") if name == "vq" else PARTS
    vae = family((2, 2), condition=Condition(["a", "b"], 1, parts), missing=True, **settings)
    perturb(vae, 0.15)
    if "prior.loc" in vae.params:  # within the reach of an untrained encoder
        vae.set_params({"prior.loc": [[0.03], [-0.03]], "prior.raw_scale": [[0.0], [-0.02]]})
    vae.save(tmp_path)
    y = np.stack([PAIRS, np.full((4, 2), np.nan)], axis=1)
    data = np.tile(y, (2, 1, 1)), np.repeat(["a", "b"], 4), np.repeat([0.5, -1], 4)
    chances = np.exp(pv.evaluate(vae, data, draws=3000).log_evidence).reshape(2, 4)
    np.testing.assert_allclose(chances.sum(1), 1, atol=0.04)
    assert np.abs(chances[0] - chances[1]).max() > 0.01
    full = bits(8, (2, 2)), *data[1:]
    gradients = ours(vae, full, pv.ELBO())[1]
    assert [weight for weight, gradient in gradients.items() if not gradient.any()] == []
    np.testing.assert_array_equal(vae.impute(data, draws=2)[:, 0], data[0][:, 0])
    means = [vae.decode(vae.encode(data, seed=0), label=k, covariates=0.5, mean=True) for k in "ab"]
    assert np.abs(means[0] - means[1]).max() > 1e-4
    z = vae.encode(data)
    tables = [pv.log_densities(x, data, z) for x in (vae, pv.load(tmp_path, "numpyro"))]
    assert_close(tables[0].model, tables[1].model, 1e-5)
    assert_close(tables[0].guide, tables[1].guide, 1e-5)


@pytest.mark.parametrize("part", ["prior", "encoder", "decoder"])
def test_only_the_named_part_sees_the_condition(part):
    vae = perturb(GaussianVAE(2, 1, hidden=4, condition=Condition(2, parts=part)))
    table = pv.log_densities(vae, (np.ones((2, 2)), [0, 1]), np.ones((2, 1)))
    terms = {"prior": table.model["z"], "encoder": table.guide["z"], "decoder": table.model["y"]}
    assert [name for name, x in terms.items() if abs(x[0, 0] - x[0, 1]) > 1e-5] == [part]


@pytest.mark.parametrize(
    ("backend", "objective"),
    [("pyro", pv.ELBO()), ("pyro", pv.IWAE(3)), ("pyro", pv.EMVAE()), ("numpyro", pv.EMVAE())],
)
def test_each_objective_learns_what_generate_is_asked_for(backend, objective, fit):
    labels = np.arange(64) % 2
    vae = GaussianVAE(2, 1, hidden=8, condition=2, backend=backend)
    fit(vae, (np.c_[labels, 1 - labels], labels), objective, steps=200, lr=0.03)
    np.testing.assert_allclose(vae.generate(label=[1, 0], mean=True), np.eye(2), atol=0.05)
    np.testing.assert_allclose(vae.decode([[0.0]], label=0, mean=True), [[0, 1]], atol=0.05)


def test_a_size_factor_scales_the_mean_and_the_rate_starts_from_the_data(fit):
    size = np.random.default_rng(0).uniform(500, 2000, 200)
    counts = np.random.default_rng(1).poisson(size[:, None] * [0.001, 0.1])
    vae = GaussianVAE(2, 1, NegativeBinomial(size_factor=True), hidden=4)
    fit(vae, (counts, size), steps=1, lr=0.0)
    means = vae.decode(np.zeros((2, 1)), size=[1000, 3000], mean=True)
    np.testing.assert_allclose(means, np.outer([1000, 3000], counts.sum(0) / size.sum()), rtol=0.02)


def test_semi_supervised_rows_take_covariates_after_their_labels():
    vae = perturb(models.SemiSupervisedVAE(2, 2, 1, hidden=4, condition=Condition(covariates=2)))
    y, covariates = np.ones((2, 2)), np.eye(2)
    known, unknown = (vae.class_probabilities((y, [k, k], covariates)) for k in (0, -1))
    np.testing.assert_array_equal(known, unknown)
    assert abs(known[0, 0] - known[1, 0]) > 1e-3
    assert vae.generate(3, covariates=[0.0, 1.0]).shape == (3, 2)


def test_wrong_conditions_are_named():
    vae, y = GaussianVAE(2, 1, hidden=4, condition=Condition(["a", "b"], 2)), np.ones((3, 2))
    for data, message in [
        (y, r"data is \(y, label, covariates\)"),
        ((y, ["a", "b", "c"], y), "'c' is none of"),
        ((y, [0, 1, 2], y), "holds 2. Pass values from 0 to 1"),
        ((y, [0, 1, 1], y[:, :1]), "2 of covariates"),
        ((y, [0, 1, 1], y * np.nan), "holds nan"),
    ]:
        with pytest.raises(pv.DataError, match=message):
            vae.encode(data)
    with pytest.raises(pv.DataError, match=r"conditioned on \['label', 'covariates'\]"):
        vae.generate(3, label="a")


def test_results_come_back_in_the_layout_given():
    last = bits(4, (5, 7, 3))
    first = np.moveaxis(last, -1, 1)
    vaes = [GaussianVAE(x.shape[1:], 2, network="conv", hidden=(2, 2)) for x in (last, first)]
    expected = vaes[0].reconstruct(last, mean=True)
    for vae in vaes:
        np.testing.assert_array_equal(vae.reconstruct(last, mean=True), expected)
        np.testing.assert_array_equal(
            vae.reconstruct(first, mean=True), np.moveaxis(expected, -1, 1)
        )
    import pyro

    traced = pyro.poutine.trace(vaes[1].model).get_trace(vaes[1].ppl.asarray(first, None))
    np.testing.assert_array_equal(traced.nodes["y"]["value"], last)
    drawn = [vae.generate(2, seed=0) for vae in vaes]
    np.testing.assert_array_equal(np.moveaxis(drawn[0], -1, 1), drawn[1])
    assert GaussianVAE((5, 7), 2, hidden=2).reconstruct(first[:, :1]).shape == (4, 1, 5, 7)


@pytest.mark.filterwarnings("ignore:The prior is still uniform")
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        (models.NVAE, {"groups": 1, "channels": 2}, {"temperature": 0.5}),
        (models.VQVAE, {"codes": 2, "hidden": 2}, {}),
        (models.Diffusion, {"levels": 2, "hidden": 2}, {}),
    ],
)
def test_the_deep_families_take_channels_first(family, settings, options):
    last = bits(2, (5, 7, 3))
    first = np.moveaxis(last, -1, 1)
    ours, plain = family((3, 5, 7), **settings), family((5, 7, 3), **settings)
    expected = plain.reconstruct(last, seed=0)
    np.testing.assert_array_equal(ours.reconstruct(last, seed=0), expected)
    np.testing.assert_array_equal(np.moveaxis(ours.reconstruct(first, seed=0), 1, -1), expected)
    drawn = [vae.generate(2, seed=0, **options) for vae in (ours, plain)]
    np.testing.assert_array_equal(np.moveaxis(drawn[0], 1, -1), drawn[1])


def test_a_diffusion_follows_its_covariate(fit):
    x = np.linspace(-1, 1, 128)
    vae = models.Diffusion(1, 20, "normal", hidden=16, loss="simple", condition=Condition(0, 1))
    fit(vae, (x[:, None], x), steps=400, lr=0.01)
    drawn = vae.generate(covariates=np.repeat([-0.7, 0.7], 50), seed=0).reshape(2, 50)
    np.testing.assert_allclose(drawn.mean(1), [-0.7, 0.7], atol=0.15)
    assert vae.reconstruct((x[:3, None], x[:3])).shape == (3, 1)


@pytest.mark.parametrize(
    ("construct", "remedy"),
    [
        (lambda: models.Diffusion(2, missing=True), "Fill the holes first"),
        (lambda: models.Autoregressive(2, 2, missing=True), "Pad the end"),
        (lambda: models.Autoregressive(2, 2, condition=3), "prompt="),
        (lambda: models.VQVAE(2, condition=3), "parts="),
        (lambda: models.NVAE(2, condition=Condition(3, parts="prior")), "all three"),
        (lambda: GaussianVAE(2, prior="vamp", condition=3), "prior='mixture'"),
    ],
)
def test_what_a_family_cannot_take_is_refused_with_a_remedy(construct, remedy):
    with pytest.raises(ValueError, match=remedy):
        construct()
