"""Every call of every family, on a small and a large input. Each back end checks the other."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from measure import Job, Row, Settings, Table, fit_with, of_calls, of_training
from steps import MODULES
from workloads import MLP, bits

import ppl_vae as pv
from ppl_vae import models

SIZES = {"small": ((9, 7), 24), "large": ((44, 36), 96)}
"""The shape of an example, and the batch."""
SLOW = ("NVAE", "Diffusion", "Autoregressive", "VQVAE")
"""These take a quarter of that batch."""
FAMILIES = (
    "GaussianVAE", "HierarchicalVAE", "CategoricalVAE", "HelmholtzMachine", "SemiSupervisedVAE",
    "TabularVAE", *SLOW, "own programs",
)  # fmt: skip
OBJECTIVES = {"ELBO": pv.ELBO(), "IWAE(4)": pv.IWAE(4), "EMVAE(4)": pv.EMVAE(4, wake=0.5)}
DRAWS = 32


def build(family: str, backend: str, size: str, rows: int, device: str) -> tuple[Any, Any]:
    """A new VAE, and a function from a number of rows to its data."""
    shape = SIZES[size][0]
    y = bits(rows, shape)
    if family == "own programs":
        workload, y = MLP((9,), 3) if size == "small" else MLP((600, 300), 70), bits(rows)
        vae = importlib.import_module(MODULES[backend]).our_vae(workload, device).initialize(y)
    elif family == "TabularVAE":
        import pandas as pd

        sums = y.sum(1)[:, : shape[1]]
        y = pd.DataFrame(sums + np.random.default_rng(0).normal(size=sums.shape)).add_prefix("x")
        y["kind"] = np.where(sums[:, 0] > sums[:, 1], "first", "second")
        vae = models.TabularVAE.from_frame(y, backend=backend)
    elif family == "Autoregressive":
        y = y.reshape(rows, -1, shape[1]).sum(-1).astype(int).repeat(3, 1)
        vae = models.Autoregressive(shape[1] + 1, y.shape[1] * 2, backend=backend)
    else:
        options = {"SemiSupervisedVAE": {"classes": 7}, "Diffusion": {"levels": 40}}.get(family, {})
        vae = getattr(models, family)(shape, backend=backend, **options)
    if family == "SemiSupervisedVAE":
        labels = np.where(np.arange(rows) % 3, -1, np.arange(rows) % 7)
        return vae.to(), lambda count: (y[:count], labels[:count])
    return vae.to(), lambda count: y[:count]


def _size(values: Any) -> float:
    """The root mean square of whatever a call returns."""
    if hasattr(values, "select_dtypes"):
        values = values.select_dtypes("number")
    parts = values.values() if isinstance(values, dict) else values
    parts = parts if isinstance(values, dict | tuple) else [values]
    return np.mean([np.sqrt(np.mean(np.square(np.asarray(x, float)))) for x in parts])


def _rows(family: str, backend: str, size: str, settings: Settings) -> list[Row]:
    warnings.filterwarnings("ignore", "The prior is still uniform")
    slow = family in SLOW
    batch = SIZES[size][1] // (4 if slow else 1) * settings.pick(1, 1, 4)
    steps = settings.pick(1, 3 if slow else 12, 50)
    count, few = batch * steps, max(2, batch // 6)
    new = functools.partial(build, family, backend, size, count, settings.device)
    vae, data = new()
    method = (
        "auto" if family in ("Diffusion", "VQVAE") else "importance"
    )  # these have a bound alone
    quiet = {"draws": DRAWS, "progress": False}
    calls: dict[str, tuple[Callable[[], Any], int]] = {
        "evaluate": (lambda: pv.evaluate(vae, data(few), **quiet).elbo, few),
        "diagnose": (
            lambda: pv.diagnose(vae, data(few), method=method, checks=(), **quiet).elbo,
            few,
        ),
        "generate": (lambda: vae.generate(few if slow else count), few if slow else count),
        "encode": (lambda: vae.encode(data(count)), count),
    }
    if hasattr(vae, "tokenize"):
        calls["tokenize"] = (lambda: vae.tokenize(data(count)), count)

    def table(call: str, unit: str, tolerance: float) -> Table:
        return Table(f"{family}, {size}: {call}", unit, tolerance)

    rows = []
    for name, (call, units) in calls.items():
        tolerance = 0.5 if name == "generate" or family == "Diffusion" else 0.1
        own = table(name, "an example", tolerance)
        rows.append(of_calls(own, backend, lambda call=call: _size(call()), units, again=1))
    for name, objective in OBJECTIVES.items():
        if family == "VQVAE" and isinstance(objective, pv.EMVAE):
            objective = pv.EMVAE(4, phases="M")  # a hard encoder has no density to fit
        if name == "ELBO" or not vae.refusal:
            options = {"epochs": 3, "batch_size": batch, "lr": 3e-4, "curve": "elbo"}
            train = functools.partial(
                fit_with, vae=new()[0], data=data(count), objective=objective, **options
            )
            tolerance = 0.5 if family == "Diffusion" else 0.1
            rows.append(of_training(table(name, "a step", tolerance), backend, train, steps))
    return rows


def jobs(settings: Settings) -> list[Job]:
    return [
        Job(
            f"{backend}: {family}, {size}",
            functools.partial(_rows, family, backend, size, settings),
        )
        for family in FAMILIES
        for size in SIZES
        for backend in MODULES
    ]
