"""Tables in, and tables out."""

import datetime
import io
import itertools

import numpy as np
import pandas as pd
import pytest
from support import assert_close, perturb

import ppl_vae as pv
from ppl_vae.data.schema import read_schema
from ppl_vae.models import TabularVAE

pytestmark = pytest.mark.filterwarnings("ignore:The columns")


def every_dtype(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D")
    columns = {
        "real": 1e9 + x,
        "single": x.astype(np.float32),
        "nullable": pd.array(rng.integers(150, 170, rows), "Int64"),
        "bytes": rng.integers(1, 9, rows).astype(np.uint8),
        "visits": rng.negative_binomial(1, 0.2, rows) * (np.arange(rows) > 0),
        "flag": x > 0,
        "maybe": pd.array(x > 0.5, "boolean"),
        "zero or one": 1.0 * (x > 0),
        "color": rng.choice(["red", "green", "blue"], rows),
        "mixed": pd.Series(rng.choice(np.array(["a", 1, 2.5], object), rows), dtype=object),
        "grade": pd.Categorical(rng.choice(["lo", "hi"], rows), ["lo", "mid", "hi"], ordered=True),
        "band": pd.cut(x, 3),
        "when": days.as_unit("ns"),
        "zoned": days.tz_localize("Europe/Paris"),
        "written": days.strftime("%Y-%m-%d"),
        "born": days.date,
        "span": pd.to_timedelta(rng.integers(10**5, size=rows), "s"),
        "site": "north",
        7: np.nan,
        "row": np.arange(rows),
        "name": [f"person {number}" for number in range(rows)],
    }
    return pd.DataFrame(columns).set_axis([f"r{row // 2}" for row in range(rows)])


def test_each_dtype_gets_a_likelihood_and_comes_back_as_it_was(tmp_path):
    frame = every_dtype()
    with pytest.warns(UserWarning) as caught:
        vae = TabularVAE.from_frame(frame, hidden=4)
    assert [str(w.message).split(" are")[0][12:] for w in caught] == [
        "['site']", "['row', 'name']", "[7]",
    ]  # fmt: skip
    assert list(vae.likelihoods.values()) == [
        *["normal"] * 4, "negative_binomial", *["bernoulli"] * 3, *["categorical"] * 4,
        *["normal"] * 5, "constant", "unused", "identifier", "identifier",
    ]  # fmt: skip
    vae.save(tmp_path)
    new = pv.load(tmp_path).generate(50)
    pd.testing.assert_series_equal(new.dtypes, frame.dtypes)
    assert (new["site"] == "north").all() and new["row"].tolist() == list(range(60, 110))
    assert isinstance(new["born"][0], datetime.date) and new["real"].nunique() == 50

    holes = np.random.default_rng(0).random(frame.shape) < 0.2
    partial = frame.mask(holes).iloc[:, ::-1]
    filled = vae.impute(partial, draws=8)
    pd.testing.assert_series_equal(filled.dtypes, partial.dtypes)
    pd.testing.assert_frame_equal(filled.mask(partial.isna()), partial)
    assert filled.columns[filled.isna().any()].tolist() == ["name", "row", 7]


@pytest.mark.parametrize("seed", range(5))
def test_each_field_gives_back_its_values(seed):
    frame = every_dtype(30, seed).reset_index(drop=True)
    for field in read_schema(frame, {}):
        if field.likelihood:
            column = frame[field.name]
            pd.testing.assert_series_equal(field.decode(field.encode(column)), column)


def test_the_density_is_normalized_in_the_datas_own_units(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"mass": rng.normal(4e6, 800, 30), "kind": rng.choice(list("abc"), 30)})
    vae = perturb(TabularVAE.from_frame(frame, latent=1, hidden=4), 0.03)
    masses = np.arange(-8000, 8000, 250) + 4e6
    grid = pd.DataFrame(itertools.product(masses, "abc"), columns=["mass", "kind"])
    z = np.arange(-9, 9, 0.25)
    table = pv.log_densities(
        vae, grid.loc[grid.index.repeat(len(z))], np.tile(z, len(grid))[:, None]
    )
    assert 250 * 0.25 * np.exp(sum(table.model.values())).sum() == pytest.approx(1, abs=1e-3)
    vae.save(tmp_path)
    z = vae.encode(frame)
    other = pv.log_densities(pv.load(tmp_path, "numpyro"), frame[["kind", "mass"]], z)
    assert_close(other.model, pv.log_densities(vae, frame, z).model, 1e-5)


@pytest.mark.parametrize(("backend", "condition"), [("pyro", ["kind"]), ("numpyro", [])])
def test_it_learns_how_columns_depend_on_each_other(backend, condition, fit):
    rng = np.random.default_rng(0)
    kind = rng.choice(["small", "large"], 200)
    frame = pd.DataFrame({"kind": kind, "mass": rng.normal(3000 + 2000 * (kind == "large"), 100)})
    vae = TabularVAE.from_frame(frame, condition=condition, hidden=16, backend=backend)
    fit(vae, frame, steps=300, lr=0.01)
    asked = pd.DataFrame({"kind": ["small", "large"], "mass": np.nan}, index=[5, 3])
    np.testing.assert_allclose(vae.impute(asked)["mass"], [3000, 5000], atol=150)
    if condition:
        new = vae.generate(like=asked[["kind"]], mean=True)
        pd.testing.assert_frame_equal(new, asked.assign(mass=[3000.0, 5000.0]), atol=300)


def test_an_override_is_taken():
    frame = every_dtype()[["bytes", "real", "flag"]]
    chosen = {"bytes": "categorical", "real": pv.likelihoods.StudentT(df=3), "flag": None}
    vae = TabularVAE.from_frame(frame, likelihoods=chosen, hidden=4)
    assert vae.likelihoods == {"bytes": "categorical", "real": "student_t", "flag": "unused"}
    assert set(vae.generate(99)["bytes"]) == set(frame["bytes"])


def test_what_cannot_be_read_is_named_by_its_column():
    frame = every_dtype()[["real", "color", "visits", "site"]]
    numbers = [f"{n},5" for n in range(60)]
    for bad, message in [
        (frame.assign(real=numbers), "'real' holds numbers as text, such as '0,5'"),
        (frame.assign(real=["?", *map(str, range(59))]), r"'real'.*such as '\?'"),
        (frame.assign(real=[f"{n}.5 mm" for n in range(60)]), "'real' holds numbers as text"),
        (frame.assign(real=["01/02/2024", "03/02/2024"] * 30), "'real' holds dates as text"),
        (frame.assign(real=[np.inf, 1.5] * 30), "'real' holds inf"),
        (frame.assign(real=[[1]] * 60), "'real' cannot be modeled"),
        (frame[["real", "real"]], "'real' is there twice"),
        (pd.read_csv(io.StringIO("a;b\n" + "\n".join(f"x;{n}" for n in range(30)))), "separator"),
    ]:
        with pytest.raises(pv.DataError, match=message):
            TabularVAE.from_frame(bad)
    for twin in ("Red", "red.", "r\uff45d\u00a0"):
        with pytest.warns(UserWarning, match="'color' has the classes"):
            read_schema(frame.assign(color=["red", twin, "blue"] * 20), {})
    vae = TabularVAE.from_frame(frame, hidden=4)
    for bad, message in [
        (frame.assign(color="pink"), r"'color' holds \['pink'\]"),
        (frame.drop(columns="real"), "'real' is not in the DataFrame"),
        (frame.assign(visits=-1), "'visits' holds -1"),
        (frame.assign(real="heavy"), "'real' must hold numbers"),
    ]:
        with pytest.raises(pv.DataError, match=message):
            vae.impute(bad)
    with pytest.warns(UserWarning, match="'site' was constant"):
        vae.encode(frame.assign(site="south"))


def test_new_rows_hold_possible_values_and_reconstructions_their_identifiers():
    rng = np.random.default_rng(0)
    columns = {"stars": rng.integers(1, 6, 60), "price": rng.lognormal(3, 1, 60), "id": range(60)}
    frame = pd.DataFrame(columns | {"mass": rng.normal(0, 1000, 60)})
    vae = TabularVAE.from_frame(frame, likelihoods={"mass": pv.likelihoods.Normal(50.0)}, hidden=4)
    new = vae.generate(2000)
    assert set(new["stars"]) == {1, 2, 3, 4, 5} and new["price"].min() == frame["price"].min()
    assert vae.decode(np.zeros((2000, vae.latent)))["mass"].std() == pytest.approx(50, rel=0.1)
    pd.testing.assert_series_equal(vae.reconstruct(frame)["id"], frame["id"])
    np.testing.assert_array_equal(vae.encode((frame,), seed=0), vae.encode(frame, seed=0))
