"""Models that users write for themselves: counts of many lengths, padded sequences, modalities."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import ppl_vae as pv
from ppl_vae.backends import get_backend

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name, "--quick"])
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return names, capsys.readouterr().out

    return run


def test_the_topics_are_recovered(example):
    names, output = example("topics")
    assert str(np.arange(18).reshape(3, 6).tolist()) in output
    np.testing.assert_array_equal(names["new"].sum(-1), names["test"][1][:3])


def test_the_deep_markov_model_nears_the_kalman_filter(example):
    output = example("deep_markov")[1]
    best = float(re.search(r"true system scores (\S+)", output)[1])
    assert best - 1 < float(re.search(r"log evidence +(\S+)", output)[1]) < best + 0.2


def test_an_absent_modality_is_guessed_as_well_as_the_true_model_can(example):
    names, output = example("two_modalities")
    (readings, tags, _), view = names["whole"], names["TO_READINGS"]
    z = readings @ np.linalg.solve(view.T @ view + names["NOISE"] ** 2 * np.eye(4), view.T)
    best = 100 * np.mean((z @ names["TO_TAGS"] > 0) == tags)
    found = np.array(re.findall(r"guesses (\d+)%", output), float)
    assert len(found) == 2 and (found > best - 2).all()


CHANCES = np.array([0.5, 0.3, 0.0, 0.15, 0.05], np.float32)
COUNTS = np.array([[2, 1, 0, 0, 0], [9, 20, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 5, 5]], np.float32)


def counting(backend, likelihood):
    ppl = get_backend(backend)

    def model(y):
        with ppl.plate("data", y.shape[0]):
            ppl.sample("z", ppl.dist.Normal(0.0, 1.0))
            ppl.sample("y", likelihood(ppl.dist, y, ppl.xp.asarray(CHANCES)), obs=y)

    def guide(y):
        with ppl.plate("data", y.shape[0]):
            ppl.sample("z", ppl.dist.Normal(0.0, 1.0))

    return pv.VAE(model, guide, backend)


@pytest.mark.parametrize(
    "likelihood, spread",
    [
        (lambda dist, y, p: dist.Multinomial(50, p), 1),
        (lambda dist, y, p: dist.Multinomial(int(y.sum(-1).max()), p), 1),
        (lambda dist, y, p: dist.DirichletMultinomial(9 * p + 1e-3, y.sum(-1)), (30 + 9) / 10),
    ],
)
def test_pyro_draws_each_row_at_the_total_that_it_is_scored_at(likelihood, spread):
    vae, totals = counting("pyro", likelihood), COUNTS.sum(-1)
    drawn = vae.generate(8000, like=COUNTS).reshape(-1, *COUNTS.shape)
    assert (drawn.sum(-1) == totals).all()
    np.testing.assert_allclose(drawn.mean(0), np.outer(totals, CHANCES), atol=0.4)
    variance = 30 * CHANCES * (1 - CHANCES) * spread
    np.testing.assert_allclose(drawn[:, 1].var(0), variance, rtol=0.15, atol=0.1)
    means = vae.reconstruct(COUNTS, mean=True)
    np.testing.assert_allclose(means, np.outer(totals, CHANCES), atol=0.01)


def test_numpyro_draws_at_totals_that_the_model_reads_from_its_data():
    vae = counting("numpyro", lambda dist, y, p: dist.Multinomial(y.sum(-1), p, total_count_max=50))
    np.testing.assert_array_equal(vae.generate(like=COUNTS).sum(-1), COUNTS.sum(-1))


def test_totals_come_from_the_model_or_else_from_like():
    fixed = counting("pyro", lambda dist, y, p: dist.Multinomial(50, p)).initialize(COUNTS)
    assert (fixed.generate(3).sum(-1) == 50).all()
    read = counting("pyro", lambda dist, y, p: dist.Multinomial(int(y.sum(-1).max()), p))
    with pytest.raises(pv.DataError, match=r"total count of each example.*like="):
        read.initialize(COUNTS).generate(3)
    with pytest.raises(pv.DataError, match=r"sum to 30 in row 1.*total_count"):
        counting("pyro", lambda dist, y, p: dist.Multinomial(20, p)).encode(COUNTS)


@pytest.mark.parametrize("like", [None, COUNTS])
def test_a_model_that_reads_more_of_the_counts_than_their_total_cannot_draw(like):
    vae = counting("pyro", lambda dist, y, p: dist.Multinomial(50, p + (y > 0).sum(-1)[:, None]))
    with pytest.raises(pv.ProgramError, match="other than through obs="):
        vae.initialize(COUNTS).generate(3, like=like)


def test_a_site_that_cannot_be_drawn_is_named_and_costs_only_its_checks():
    def undrawable(dist, y, p):
        distribution = dist.Normal(p.expand(y.shape), 1.0).to_event(1)
        return type("Scored", (dist.TorchDistribution,), {
            "log_prob": distribution.log_prob, "support": distribution.support,
        })(distribution.batch_shape, distribution.event_shape, validate_args=False)  # fmt: skip

    vae = counting("pyro", undrawable)
    report = pv.diagnose(vae, COUNTS, method="importance", checks=["predictive"], draws=50)
    assert "drawing site 'y' raises NotImplementedError" in report.skipped["predictive"]
    with pytest.raises(pv.ProgramError, match=r"cannot generate or dream.*site 'y'"):
        vae.generate(1)


STEPS = 3


def padded_walk(backend):
    """A random walk seen through noise. The guide is exact, and off by "junk" at the padding."""
    ppl = get_backend(backend)
    xp = ppl.xp

    def walk(step, y, lengths, *series):
        def masked(z, now):
            with ppl.plate("data", len(y)), ppl.mask(now[0] < lengths):
                return step(z, *now), None

        z, series = xp.zeros(len(y)), (xp.arange(STEPS), *series)
        if backend == "numpyro":
            from numpyro.contrib.control_flow import scan

            scan(masked, z, series)
        else:
            for now in zip(range(STEPS), *series[1:], strict=True):
                z = masked(z, now)[0]

    def name(site, t):
        return site if backend == "numpyro" else f"{site}{t}"

    def model(y, lengths):
        def step(z, t, seen):
            z = ppl.sample(name("z", t), ppl.dist.Normal(z, 1.0))
            ppl.sample(name("y", t), ppl.dist.Normal(z, 1.0), obs=seen)
            return z

        walk(step, y, lengths, y.T)

    def guide(y, lengths):
        junk = sys.modules[backend].param("junk", xp.zeros(()))
        precisions, pulls = [0.0], [0.0]  # of what the observations from each step on say of it
        for t in reversed(range(STEPS)):
            real, fading = 1.0 * (t < lengths), 1 / (1 + precisions[0])
            pulls.insert(0, real * y[:, t] + pulls[0] * fading)
            precisions.insert(0, real + precisions[0] * fading)

        def step(z, t, precision, pull):
            loc = (z + pull) / (1 + precision) + junk * (t >= lengths)
            return ppl.sample(name("z", t), ppl.dist.Normal(loc, (1 + precision) ** -0.5))

        walk(step, y, lengths, xp.stack(precisions[:-1]), xp.stack(pulls[:-1]))

    return pv.VAE(model, guide, backend)


def test_what_a_guide_draws_at_the_padding_changes_no_finding(backend):
    rng, steps = np.random.default_rng(0), np.arange(STEPS)
    y = rng.normal(size=(100, STEPS)).cumsum(1) + rng.normal(size=(100, STEPS))
    lengths = rng.integers(1, STEPS, 100)  # no example has the last step
    cov = 1 + np.minimum.outer(steps, steps) + np.eye(STEPS)
    truth = [
        stats.multivariate_normal.logpdf(row[:n], cov=cov[:n, :n])
        for row, n in zip(y, lengths, strict=True)
    ]
    vae, found = padded_walk(backend).initialize((y, lengths)), []
    for junk in (0.0, 30.0):
        vae.set_params({"junk": np.float32(junk)})
        checks = ["calibration", "collapse"]
        report = pv.diagnose(
            vae, (y, lengths), method="importance", checks=checks, draws=50, simulations=100
        )
        np.testing.assert_allclose(report.log_evidence, truth, atol=1e-3)
        assert list(report.findings) == ["clean"]
        found.append([report.collapse.mutual_information, report.collapse.aggregate_kl])
    np.testing.assert_allclose(found[0], found[1], atol=1e-3)
