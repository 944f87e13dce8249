"""The wheel, the imports, the examples and the code in the docs."""

import importlib
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_the_wheel_holds_every_source_file(tmp_path):
    for name in ("ppl_vae", "models"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    python("-c", "import setuptools.build_meta as b; b.build_wheel('dist')", cwd=tmp_path)
    names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("ppl_vae/**/*.py")}
    sources |= {f"ppl_vae/models/{path.name}" for path in ROOT.glob("models/*.py")}
    assert {name for name in names if name.endswith(".py")} == sources


def test_training_imports_one_back_end_and_no_arviz(backend, tmp_path):
    script = f"""
import sys, ppl_vae as pv
def loaded():
    heavy = {{"torch", "jax", "arviz_base", "arviz_stats", "matplotlib", "pandas"}}
    return list(heavy & set(sys.modules))
print(loaded() + list({{"scipy.special", "pandas"}} & set(sys.modules)))
pv.fit(pv.models.GaussianVAE(2, hidden=2, backend="{backend}"), [[0, 1]], steps=1)
print(loaded())
"""
    expected = {"pyro": "torch", "numpyro": "jax"}[backend]
    assert python("-c", script, cwd=tmp_path) == f"[]\n['{expected}']\n"


def test_the_mode_collapse_example_runs(tmp_path):
    output = python(ROOT / "examples" / "mode_collapse.py", "--quick", cwd=tmp_path)
    assert len(re.findall(r"of 4 posterior modes kept.*log evidence -\d", output)) == 3
    assert (tmp_path / "out" / "mode_collapse.png").read_bytes().startswith(b"\x89PNG")


def test_the_examples_on_users_data_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", "--quick"])
    for name in ("penguins", "starmap", "long_run"):
        importlib.import_module(name).main()
    output = capsys.readouterr().out
    mean, ours = (
        float(re.search(rf"{row} +([\d.]+)", output)[1]) for row in ("mode", "TabularVAE")
    )
    assert ours < mean / 1.5
    assert float(re.search(r"\nnegative_binomial .* by (\S+)", output)[1]) > 0
    assert {path.name for path in tmp_path.glob("out/*")} == {"run", "logs", "history.png"}


@pytest.mark.parametrize("name", ["quickstart", "pyro_programs", "numpyro_programs"])
def test_examples_run(name, tmp_path):
    output = python(ROOT / "examples" / f"{name}.py", "--quick", cwd=tmp_path)
    elbo, evidence = (
        float(re.search(rf"{word} +(-[\d.]+)", output)[1]) for word in ("ELBO", "log evidence")
    )
    assert -2000 < elbo < evidence < 0
    if name == "quickstart":
        assert {"digits.png", "report.nc"} <= {path.name for path in tmp_path.glob("out/*")}


@pytest.mark.parametrize(
    "page", ["README.md", "docs/declaring.md", "docs/programs.md", "docs/diagnosis.md"]
)
def test_the_code_in_the_docs_runs(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    code = re.sub(r"epochs=\d+", "epochs=1", re.sub(r"draws=\d+", "draws=40", code))
    assert "ELBO" in python("-c", code, cwd=tmp_path)


@pytest.mark.parametrize("page", ["data", "tables", "long-runs", "families", "training"])
def test_the_code_on_data_and_families_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{page}.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    exec(re.sub(r"epochs=\d+", "epochs=1", re.sub(r"draws=\d+", "draws=2", code)), {})
    assert re.search(r"ELBO +-\d", capsys.readouterr().out)
