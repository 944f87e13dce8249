"""The families' examples, in their quick mode."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "name, scores, files",
    [
        ("hierarchies", 5, {"hierarchies.png"}),
        ("diffusion", 1, {"diffusion.png", "bits.png"}),
        ("tokens", 1, {"tokens.png", "usage.png"}),
        ("text", 1, {"text.txt"}),
    ],
)
def test_examples_score_and_write_samples(name, scores, files, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    found = re.findall(r"ELBO +(-[\d.]+).*\n +log evidence +(-[\d.]+)", capsys.readouterr().out)
    assert len(found) == scores and all(float(a) <= float(b) for a, b in found)
    assert {path.name for path in tmp_path.iterdir()} == files
