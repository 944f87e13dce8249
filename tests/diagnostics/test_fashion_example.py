import gzip
import re
import runpy
import sys
from pathlib import Path

import matplotlib
import numpy as np

matplotlib.use("Agg")
EXAMPLE = Path(__file__).parents[2] / "examples" / "fashion_gaps.py"


def test_it_runs_on_idx_files(tmp_path, monkeypatch, capsys):
    pixels = np.random.default_rng(0).integers(256, size=16 + 16 * 784, dtype=np.uint8)
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels.tobytes()))
    options = ["--quick", "--backend", "pyro", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(tmp_path), *options])
    runpy.run_path(str(EXAMPLE))
    assert len(re.findall(r"_gap from .*: [-+][\d.]+ ± [\d.]+ nats", capsys.readouterr().out)) == 2
    assert len(list(tmp_path.glob("*.html"))) == 3 and (tmp_path / "gaps.png").exists()
