"""What every family must satisfy, on both back ends."""

import itertools
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from scipy.special import logsumexp
from support import assert_close, assert_same, bits, common_noise, f32, ours, perturb, stock, theirs

import ppl_vae as pv
from ppl_vae import models

GRID = np.linspace(-7, 7, 57)


def quadrature(name):
    return {name: GRID[:, None]}, np.log(GRID[1] - GRID[0])


CLASS_AND_STYLE = (
    {"k": np.repeat([0, 1], len(GRID)), "z": np.tile(GRID, 2)[:, None]},
    quadrature("z")[1],
)
BITS = np.array(list(itertools.product([0, 1], repeat=3)))
PLANE = np.stack(np.meshgrid(GRID, GRID)).reshape(2, -1)
SEQUENCES = np.array(list(itertools.product([0, 1], repeat=3)))
SMALL_VQ = {"shape": (2, 4), "codes": 2, "patch": 2, "code_size": 2, "hidden": 3}


def two_levels(*shape):
    z1, z2 = PLANE.reshape(2, -1, *shape)
    return {"z1": z1, "z2": z2}, 2 * quadrature("z")[1]


# Each case: the family, its settings, and all values of its latents with the log volume of one.
CASES = {
    "gaussian": (models.GaussianVAE, {"latent": 1, "hidden": 6}, quadrature("z")),
    "gaussian-conv": (
        models.GaussianVAE,
        {"latent": 1, "network": "conv", "hidden": (2, 3)},
        quadrature("z"),
    ),
    "mixture": (
        models.CategoricalVAE,
        {"classes": 3, "latent": 0, "hidden": 6},
        ({"k": np.arange(3)}, 0),
    ),
    "categorical": (
        models.CategoricalVAE,
        {"classes": 2, "latent": 1, "hidden": 6},
        CLASS_AND_STYLE,
    ),
    "semi-supervised": (
        models.SemiSupervisedVAE,
        {"classes": 2, "latent": 1, "hidden": 6},
        CLASS_AND_STYLE,
    ),
    "helmholtz": (
        models.HelmholtzMachine,
        {"layers": (2, 1)},
        ({"z1": BITS[:, :2], "z2": BITS[:, 2:]}, 0),
    ),
    "hierarchical": (
        models.HierarchicalVAE,
        {"shape": (2, 2), "latents": (1, 1), "hidden": 6, "step_hidden": 4},
        two_levels(1),
    ),
    "nvae": (
        models.NVAE,
        {"shape": (2, 2), "groups": (1, 1), "latent": 1, "channels": 4},
        two_levels(1, 1, 1),
    ),
    "diffusion": (
        models.Diffusion,
        {"shape": (1,), "levels": 2, "log_snr": (0, -2), "hidden": 4},
        two_levels(1),
    ),
    "autoregressive": (
        models.Autoregressive,
        {"vocab": 2, "length": 3, "width": 4, "depth": 1, "heads": 1},
        (
            {f"z{n}": np.where(np.arange(3) < 3 - n, SEQUENCES[::2], -1) for n in (1, 2, 3)},
            0,
        ),
    ),
    "vq": (models.VQVAE, SMALL_VQ, ({"codes": SEQUENCES[:4, 1:]}, 0)),
    "vq-soft": (
        models.VQVAE,
        SMALL_VQ | {"quantizer": "soft", "local": True},
        ({"codes": SEQUENCES[:4, 1:]}, 0),
    ),
}

ELSEWHERE = {"Chain", "Condition", "TabularVAE"}  # two are no families; see test_tabular.py


def test_every_family_has_a_case():
    assert {case[0].__name__ for case in CASES.values()} == set(models.__all__) - ELSEWHERE


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def build(case, backend):
    common = {} if "vocab" in case[1] else {"shape": (3, 3), "likelihood": "bernoulli"}
    return perturb(case[0](backend=backend, **common | case[1]), 0.15)


def shape_of(vae):
    return vae.runtime.signature[0][0]


def examples(vae, rows):
    return bits(rows, shape_of(vae))


def test_the_evidence_sums_to_one_and_equals_quadrature(case, backend, fit):
    vae, (latents, log_volume) = build(case, backend), case[2]
    states, shape = len(next(iter(latents.values()))), shape_of(vae)
    images = f32(list(itertools.product([0, 1], repeat=np.prod(shape)))).reshape(-1, *shape)
    tiled = {name: np.concatenate([z] * len(images)) for name, z in latents.items()}
    table = pv.log_densities(vae, np.repeat(images, states, 0), tiled)
    exact = logsumexp(sum(table.model.values()).reshape(-1, states), axis=1) + log_volume
    assert np.exp(exact).sum() == pytest.approx(1, abs=1e-4)
    # An untrained encoder is too narrow, so its estimates come close from below.
    if isinstance(vae, models.HierarchicalVAE):  # over two levels, hopelessly so
        fit(vae, None, pv.EMVAE(phases="E"), steps=200, lr=0.02, schedule="cosine")
    score = pv.evaluate(vae, images, draws=2000)
    sampled = score.log_evidence
    if "a lower bound" in score.method:  # test_diffusion.py and test_vq.py hold these to more
        assert (sampled < exact + 4 * score.elbo_error + 1e-5).all()
        return
    assert 0.94 < np.exp(sampled).sum() < 1.02
    assert np.median(np.abs(sampled - exact)) < 0.07


def constant_normal_noise(ppl):
    """The stock enumerators draw a style for each class, where ours shares one draw."""
    if ppl.name == "pyro":
        target = "torch.distributions.normal._standard_normal"
        return mock.patch(target, lambda shape, **_: ppl.xp.full(tuple(shape), 0.7))
    return mock.patch("jax.random.normal", lambda key, shape, **_: ppl.xp.full(shape, 0.7))


def test_the_elbo_is_the_stock_one_and_reaches_every_weight(case, ppl):
    vae = build(case, ppl.name)
    y = examples(vae, 6)
    with common_noise(ppl), constant_normal_noise(ppl):
        result = ours(vae, y, pv.ELBO())
        marked = vae.runtime.admit(y).layout.marked
        elbo = stock(ppl, "TraceEnum_ELBO", max_plate_nesting=2) if marked else stock(ppl)
        reference = theirs(vae, y, elbo)
    if isinstance(vae, models.HelmholtzMachine) and ppl.name == "numpyro":
        assert result[0] == pytest.approx(reference[0], rel=1e-5)  # it has no gradient for bits
    else:
        assert_same(result, reference)
    assert [name for name, gradient in result[1].items() if not gradient.any()] == []


def test_an_example_does_not_depend_on_its_neighbors(case, backend):
    vae = build(case, backend)
    y = examples(vae, 12)
    z = vae.encode(y)
    first = {name: x[:1] for name, x in z.items()} if isinstance(z, dict) else z[:1]
    together, alone = pv.log_densities(vae, y, z), pv.log_densities(vae, y[:1], first)
    np.testing.assert_allclose(alone.log_weights, together.log_weights[:, :1], rtol=1e-5)


LOAD = """
import pickle, sys
import ppl_vae as pv
folder, backend = sys.argv[1:]
cases = pickle.load(sys.stdin.buffer)
tables = {n: pv.log_densities(pv.load(f"{folder}/{n}", backend), *cases[n]) for n in cases}
assert {"pyro": "jax", "numpyro": "torch"}[backend] not in sys.modules
pickle.dump(tables, sys.stdout.buffer)
"""


def test_checkpoints_cross_back_ends_into_a_new_process(backend, tmp_path):
    inputs, tables = {}, {}
    for name, case in CASES.items():
        vae = build(case, backend)
        vae.save(tmp_path / name)
        inputs[name] = examples(vae, 5), vae.encode(examples(vae, 5))
        tables[name] = pv.log_densities(vae, *inputs[name])
    command = [sys.executable, "-c", LOAD, tmp_path, "numpyro" if backend == "pyro" else "pyro"]
    output = subprocess.run(command, input=pickle.dumps(inputs), stdout=subprocess.PIPE, check=True)
    for name, table in pickle.loads(output.stdout).items():
        assert_close(table.model, tables[name].model, 1e-5)
        assert_close(table.guide, tables[name].guide, 1e-5)
