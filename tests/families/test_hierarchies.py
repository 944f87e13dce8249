"""HierarchicalVAE and NVAE, beyond the family contract."""

import numpy as np
import pytest
from support import assert_same, bits, common_noise, ours, perturb, stock, theirs

import ppl_vae as pv
from ppl_vae.models import NVAE, HierarchicalVAE
from ppl_vae.objectives.base import Context


def small(backend="pyro"):
    return NVAE((3, 3), (1, 1), latent=1, channels=4, backend=backend)


def test_nvaes_closed_form_kl_is_the_stock_one(ppl):
    vae = perturb(small(ppl.name), 0.1)
    with common_noise(ppl):
        reference = theirs(vae, bits(6), stock(ppl, "TraceMeanField_ELBO"))
        assert_same(ours(vae, bits(6), pv.ELBO(closed_form_kl=True)), reference)


def test_balancing_weighs_each_level_by_its_kl_until_the_warm_up_ends(backend):
    vae, y = perturb(HierarchicalVAE((3, 3), (2, 1), hidden=4, backend=backend)), bits(50)
    data = vae.runtime.admit(y)

    def terms(programs, batch, counter):
        objective = pv.ELBO(warmup=10, balance=True)
        loss, table = objective.loss_and_table(programs, batch, Context(counter=counter))
        return loss, table.terms(table.model), table.terms(table.guide)

    for counter in (4, 10):
        loss, p, q = data.compiled(terms)(
            0, vae.runtime.place((y,)), vae.runtime.store.place(np.array(counter))
        )
        kl = np.array([np.mean(q[name] - p[name]) for name in q])
        sizes = np.abs(kl) + 0.01
        weights = 0.4 * sizes / sizes.mean() if counter < 10 else np.ones(2)
        assert loss / 50 == pytest.approx(weights @ kl - p["y"].mean(), rel=1e-5)
    with pytest.raises(ValueError, match="Pass warmup="):
        pv.ELBO(balance=True)


def test_thirty_groups_train_and_each_reports_its_kl(fit):
    vae, y = NVAE((9, 9), 30, channels=4), np.zeros((8, 9, 9))
    history = fit(vae, y, steps=10, fast=False)
    assert history.skipped == 0 and history.elbo[-1] > history.elbo[0]
    score = pv.evaluate(vae, y[:4], draws=1, seed=1)
    assert list(score.kl) == list(history.kl) == [f"z{n}" for n in range(30, 0, -1)]


def test_the_kl_of_each_site_is_the_tables():
    vae, y = perturb(small(), 0.1), bits(3)
    score, table = pv.evaluate(vae, y, draws=4000), pv.log_densities(vae, y, particles=4000)
    for name, kl in score.kl.items():
        np.testing.assert_allclose(kl, (table.guide[name] - table.model[name]).mean(0), atol=0.05)


def test_a_temperature_scales_the_prior():
    vae = perturb(NVAE((2, 2), 1, latent=1, channels=4), 0.3)
    z = vae.generator_joint(20_000, seed=0)["z1"]
    expected = vae.decode(z.mean() + 0.3 * (z - z.mean()), mean=True)
    tempered = vae.generate(20_000, temperature=0.3, mean=True, seed=1)
    np.testing.assert_allclose(tempered.std(0), expected.std(0), rtol=0.05)
    np.testing.assert_allclose(
        vae.generate(20_000, temperature=0.3).mean(0), expected.mean(0), atol=0.015
    )


@pytest.mark.parametrize("shape", [(5,), (1, 3), (6, 5, 2)])
def test_nvae_fits_any_shape(shape, fit):
    vae, y = NVAE(shape, channels=4, groups=2), np.ones((1, *shape))
    y[..., 0] = 0
    fit(vae, y, steps=40, lr=0.05)
    np.testing.assert_array_equal(vae.generate(1, mean=True, seed=0).round(), y)
