"""Users' own NumPyro programs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import linen, nnx
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO
from numpyro_programs import STYLES, WithLinen, WithNNX, WithStax
from scipy import stats
from support import bits

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

Y = bits(100)


def wrap(programs, **options):
    options = {"eval_kwargs": {"train": False}} | options
    return pv.VAE(programs.model, programs.guide, "numpyro", **options)


def elbo(vae):
    return pv.evaluate(vae, Y, draws=50).elbo.mean()


def run_svi(programs, steps=200):
    svi = SVI(programs.model, programs.guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    return svi.run(jax.random.key(0), steps, jnp.asarray(Y), progress_bar=False)


@pytest.mark.parametrize("style", STYLES)
def test_every_style_learns_and_is_restored(style, fit, tmp_path):
    programs = style(9, 16, 2)
    vae, second = wrap(programs), wrap(programs)
    fit(vae, Y, pv.ELBO(particles=2), steps=300, lr=0.02)
    assert elbo(vae) > -4
    vae.save(tmp_path)
    assert elbo(second) < -6
    assert elbo(second.load_weights(tmp_path)) == elbo(vae)


def test_wrapping_takes_trained_params_whole():
    programs = WithStax(9, 16, 2)
    params = run_svi(programs).params
    loss = Trace_ELBO(50).loss(jax.random.key(0), params, programs.model, programs.guide, Y)
    assert elbo(wrap(programs, params=params)) == pytest.approx(-float(loss) / len(Y), abs=0.1)
    assert "initial values" in repr(pv.evaluate(wrap(programs), Y, draws=2))
    with pytest.raises(pv.ProgramError, match=r"lacks 'decoder\$params'"):
        elbo(wrap(programs, params={"encoder$params": params["encoder$params"]}))
    with pytest.raises(ValueError, match="typo"):
        elbo(wrap(programs, params=params | {"typo": 1.0}))


@pytest.mark.parametrize("style", [WithLinen, WithNNX])
def test_trained_running_statistics_are_never_replaced_by_fresh_ones(style):
    programs = style(9, 16, 2)
    result = run_svi(programs)
    with pytest.raises(pv.ProgramError, match="mutable_state"):
        elbo(wrap(programs, params=result.params))
    assert elbo(wrap(programs, params=result.params | result.state.mutable_state)) > -4


def test_a_forgotten_evaluation_mode_is_refused():
    with pytest.raises(pv.ProgramError, match=r"'z'.*eval_kwargs"):
        elbo(wrap(WithLinen(9, 16, 2), eval_kwargs=None))


def test_stock_svi_starts_from_the_vae_and_hands_weights_back(fit):
    vae = GaussianVAE((3, 3), 2, hidden=16, backend="numpyro")
    vae.set_params(run_svi(vae).params)
    trained = elbo(vae)
    assert trained > -4
    assert run_svi(vae, steps=1).losses[0] / len(Y) == pytest.approx(-trained, abs=0.4)


def test_a_constrained_param_reaches_its_maximum_likelihood(fit):
    def model(y):
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", dist.Normal(0, scale), obs=y)

    vae = pv.VAE(model, lambda y: None, "numpyro")
    fit(vae, np.array([3.0, -4.0]), steps=300, lr=0.1, schedule="cosine")
    assert vae.params["scale"] == pytest.approx(12.5**0.5, rel=1e-3)


def test_sites_inside_a_scan():
    def model(y, early=True):
        a = numpyro.param("a", 0.5) if early else None

        def step(previous, observed):
            with numpyro.plate("data", len(y)):
                z = numpyro.sample(
                    "z", dist.Normal((a if early else numpyro.param("a", 0.5)) * previous, 1)
                )
                numpyro.sample("y", dist.Normal(z, 1), obs=observed)
            return z, None

        scan(step, jnp.zeros(len(y)), y.T)

    def guide(y, early=True):
        with numpyro.plate("time", 3, dim=-2), numpyro.plate("data", len(y), dim=-1):
            numpyro.sample("z", dist.Normal(y.T / 2, 0.9))

    y, vae = np.random.default_rng(0).normal(size=(4, 3)), pv.VAE(model, guide, "numpyro")
    vae.set_params({"a": 0.8})
    mixing = np.tril(0.8 ** np.subtract.outer(range(3), range(3)))
    covariance = mixing @ mixing.T + np.eye(3)
    exact = stats.multivariate_normal(cov=covariance).logpdf(y)
    np.testing.assert_allclose(pv.evaluate(vae, y, draws=50_000).log_evidence, exact, atol=0.03)
    np.testing.assert_allclose(np.cov(vae.generate(20_000).T), covariance, atol=0.12)
    with pytest.raises(pv.ProgramError, match="'a' is declared inside a scan"):
        pv.VAE(model, guide, "numpyro", kwargs={"early": False}).initialize(y)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnx.Linear(2, 9, rngs=nnx.Rngs(0)),
        lambda: linen.Dense(9),
        lambda: eqx.nn.Linear(2, 9, key=jax.random.key(0)),
    ],
)
def test_own_modules_serve_as_a_familys_decoder(make, fit):
    vae = GaussianVAE((3, 3), 2, hidden=16, decoder=make(), backend="numpyro")
    fit(vae, Y, steps=200, lr=0.03)
    assert elbo(vae) > -4


def test_a_fresh_autoguide_trains_a_shared_latent(fit):
    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", dist.Poisson(rate), obs=y)

    counts, guide = (
        np.random.default_rng(0).poisson(3, 60),
        numpyro.infer.autoguide.AutoNormal(model),
    )
    vae = pv.VAE(model, guide, "numpyro")
    fit(vae, counts, steps=1500, batch_size=20, lr=0.03, schedule="cosine")
    assert float(guide.median(vae.params)["rate"]) == pytest.approx(
        (2 + counts.sum()) / 61, rel=0.03
    )
