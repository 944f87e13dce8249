"""The import, and what ten times the data or the draws cost."""

import functools
import subprocess
import sys
from typing import Any

from measure import Job, Row, Settings, Table, of_calls
from workloads import bits

import ppl_vae as pv
from ppl_vae.models import GaussianVAE


def _import() -> list[Row]:
    def python(statement: str) -> int:
        return subprocess.run([sys.executable, "-c", statement]).returncode

    return [
        of_calls(Table("A new Python", "a call", 0), code, functools.partial(python, code), 1, 7)
        for code in ("import numpy", "import ppl_vae")
    ]


def _growth(backend: str, settings: Settings) -> list[Row]:
    rows = settings.pick(20, 200, 2000)
    vae, data = GaussianVAE(784, backend=backend).to(), bits(200 * rows).astype(bool)

    def evaluate(times: int, draws: int = 200) -> Any:
        return pv.evaluate(vae, data[: times * rows], draws=draws, progress=False).elbo.mean()

    def fit(times: int) -> Any:
        return pv.fit(vae, data[: 20 * times * rows], epochs=1, lr=0.0, progress=False).loss[0]

    calls = {
        "evaluate, by the data": (evaluate, rows),
        "evaluate, by the draws": (lambda times: evaluate(1, 200 * times), rows * 200),
        "encode": (lambda times: vae.encode(data[: 20 * times * rows]).std(), 20 * rows),
        "generate": (lambda times: vae.generate(5 * times * rows).mean(), 5 * rows),
        "an epoch of fit": (fit, 20 * rows),
    }
    table = {name: Table(f"{backend}: {name}", "a call", 0.02) for name in calls}
    return [
        of_calls(table[name], f"{times * size:,}", functools.partial(call, times), 1, again=1)
        for name, (call, size) in calls.items()
        for times in (1, 10)
    ]


def jobs(settings: Settings) -> list[Job]:
    growth = [Job(name, functools.partial(_growth, name, settings)) for name in ("pyro", "numpyro")]
    return [Job("import", _import), *growth]
