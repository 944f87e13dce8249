"""What people and ArviZ get from a report, and comparisons."""

import dataclasses
from html.parser import HTMLParser

import arviz as az
import matplotlib
import numpy as np
import pytest
import xarray
from known_posteriors import ORTHOGONAL, diagnose, scalar_vae
from matplotlib import pyplot

import ppl_vae as pv
from ppl_vae.diagnostics import weights

matplotlib.use("Agg")
SHIFTED = ORTHOGONAL.but(bias=ORTHOGONAL.scale)
Y = ORTHOGONAL.draw(32)
SETTINGS = {"temperatures": 100, "refine_steps": 150, "reference_examples": 4, "simulations": 256}


@pytest.fixture(scope="module")
def report():
    return diagnose(SHIFTED.vae("numpyro"), Y, **SETTINGS)


def test_the_tree_survives_netcdf_and_works_in_a_users_arviz(report, tmp_path):
    pyplot.close("all")
    tree = report.to_arviz()
    tree.to_netcdf(tmp_path / "report.nc", engine="h5netcdf")
    xarray.testing.assert_identical(xarray.load_datatree(tmp_path / "report.nc"), tree)
    assert tree["posterior"]["z"].dims == ("chain", "draw", "example", "z_dim_0")
    assert tree["posterior"]["example"].values.tolist() == [0, 10, 20, 31]
    np.testing.assert_array_equal(tree["observed_data"]["y"], Y)
    np.testing.assert_array_equal(tree["diagnostics"]["amortization_gap"], report.amortization_gap)
    # ArviZ before 1.0 has a container of its own.
    in_memory = az.from_datatree(tree) if az.__version__.startswith("0.") else tree
    for data in (in_memory, az.from_netcdf(tmp_path / "report.nc")):
        table = az.summary(data, coords={"example": [10]}, round_to="none")
        np.testing.assert_allclose(table["mean"], ORTHOGONAL.mean(Y)[10], atol=0.07)
        assert table["r_hat"].max() < 1.05
        az.plot_trace(data, coords={"example": [10]})
        az.plot_pair(data, coords={"example": [10]})
    assert len(pyplot.get_fignums()) == 4
    pyplot.close("all")


def test_encoder_draws_never_get_an_r_hat():
    tree = diagnose(SHIFTED.vae("numpyro"), Y, method="importance").to_arviz()
    assert tree["posterior"].sizes["chain"] == 1 and "encoder" in tree["posterior"].attrs["source"]
    assert np.isnan(az.rhat(tree["posterior"].to_dataset())["z"]).all()


def test_the_table_and_the_figure_show_the_reports_numbers(report):
    lines = {line[2:18].strip(): line[18:].split() for line in repr(report).splitlines()}
    assert float(lines["gap"][0]) == pytest.approx(report.gap.mean(), abs=0.005)
    assert float(lines["amortization"][0]) == pytest.approx(1.5, abs=0.05)
    figure = report.plot()
    assert len([part for part in figure.subfigs if part.axes]) == 6
    heights = figure.subfigs[0].axes[0].patches[0].get_data().values
    np.testing.assert_allclose(heights, np.sort(report.gap)[::-1])
    np.testing.assert_allclose(
        figure.subfigs[1].axes[0].collections[0].get_offsets()[:, 1], report.pareto_k.clip(-0.5, 3)
    )
    pyplot.close(figure)


def test_long_work_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(weights, "SECONDS_BEFORE_A_BAR", 0)
    diagnose(SHIFTED.vae("numpyro"), Y, **SETTINGS, checks=["split"])
    assert not capsys.readouterr().err
    diagnose(SHIFTED.vae("numpyro"), Y, **SETTINGS, progress=True)
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("annealing", "refining", "bounds", "reference"))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_a_sites_name_stays_text(tmp_path):
    name = "<script>a</script> & $\\frac$"
    prior, encoder = lambda ppl: ppl.dist.Normal(0.0, 1.0), lambda ppl, y: ppl.dist.Normal(y, 1.0)
    report = diagnose(scalar_vae("pyro", prior, encoder, name=name), Y[:, 0], **SETTINGS)
    report.to_html(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert name in page.text and "script" not in page.tags
    assert all(text in page.text for text in report.findings.values())
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 6
    report.to_arviz().to_netcdf(tmp_path / "report.nc", engine="h5netcdf")


def test_compare_pairs_the_examples(report):
    exact = ORTHOGONAL.vae("numpyro")
    comparison = pv.compare({"shifted": report, "exact": exact}, Y, **SETTINGS, progress=False)
    elbo = comparison.difference("shifted", "exact", of="elbo")
    evidence = comparison.difference("shifted", "exact")
    assert elbo.mean == pytest.approx(-1.5, abs=3 * elbo.error)
    assert abs(evidence.mean) < 3 * evidence.error
    assert evidence.error < report.log_evidence.std() / np.sqrt(len(Y)) / 5
    assert "amortization" in repr(comparison)


def test_compare_refuses_other_examples_and_other_measures(report):
    vae = ORTHOGONAL.vae("numpyro")
    with pytest.raises(pv.DataError, match="different examples"):
        pv.compare([report, vae], Y[::-1])
    masses = dataclasses.replace(report, discrete={"y"})
    with pytest.raises(pv.DataError, match="a probability and the other a density"):
        pv.compare([report, masses])
    with pytest.raises(ValueError, match="needs data="):
        pv.compare([report, vae])
    with pytest.raises(ValueError, match="two or more"):
        pv.compare([report])
