"""Training steps of the same programs under each trainer. The result is the last epoch's loss."""

import functools
import importlib
from typing import Any

from measure import Job, Row, Settings, Table, of_training
from workloads import MLP, Ladder, Task

import ppl_vae as pv

Contenders = dict[str, tuple[str, dict[str, Any]]]
"""By name, a function of on_torch or on_jax, and its options."""
MODULES = {"pyro": "on_torch", "numpyro": "on_jax"}
ON_PYRO: Contenders = {
    "Pyro SVI": ("svi", {}),
    "Pyro SVI, JitTrace_ELBO": ("svi", {"elbo": "JitTrace_ELBO"}),
    "pythae": ("pythae", {}),
    "torch by hand": ("by_hand", {}),
    "torch by hand, compiled": ("by_hand", {"compile": True}),
    "**pv.SVI**": ("svi", {"ours": True}),
    "**fit**": ("fit", {}),
    "**fit**, fused": ("fit", {"fuse": True}),
    "torch by hand, compiled, bf16": ("by_hand", {"compile": True, "bf16": True}),
    "**fit**, bf16": ("fit", {"precision": "bf16"}),
    "**fit**, fused, bf16": ("fit", {"precision": "bf16", "fuse": True}),
}
SCAN: Contenders = {
    "NumPyro in a scan": ("svi", {"scan": True}),
    "NumPyro in a scan, bf16": ("svi", {"scan": True, "bf16": True}),
}
ON_NUMPYRO: Contenders = {
    "NumPyro, a jitted update": ("svi", {"scan": False}),
    "**fit**": ("fit", {}),
    "**fit**, bf16": ("fit", {"precision": "bf16"}),
}


def _rows(table: Table, name: str, backend: str, task: Task, way: Any) -> list[Row]:
    train = getattr(importlib.import_module(MODULES[backend]), way[0])(task, **way[1])
    return [of_training(table, name, train, task.steps)]


def _jobs(
    task: Task, backend: str, contenders: Contenders, title: str = "", tolerance: float = 0.03
) -> list[Job]:
    title = title or f"{backend}: {task.workload}, batch {task.batch}"
    table = Table(title, "a step", tolerance)
    return [
        Job(f"{title}: {name}", functools.partial(_rows, table, name, backend, task, way))
        for name, way in contenders.items()
    ]


def _some(contenders: Contenders, *names: str) -> Contenders:
    return {name: contenders[name] for name in names}


def mlp(settings: Settings) -> list[Job]:
    steps, device = settings.pick(12, 100, 500), settings.device
    jobs = []
    for task, on_pyro in (
        (Task(MLP(), 256, steps, 6, device), ON_PYRO),
        # It needs more epochs to leave a plateau whatever the seed.
        (Task(MLP((37,), 5, "tanh"), 19, 2 * steps, 16, device), None),
        (Task(MLP((1100, 700), 90, "silu"), 900, 6, 5, device, 1e-4), None),
    ):
        few = _some(ON_PYRO, "Pyro SVI", "torch by hand", "**fit**")
        jobs += _jobs(task, "pyro", on_pyro or few)
        both = SCAN | ON_NUMPYRO
        jobs += _jobs(
            task, "numpyro", both if on_pyro else _some(both, "NumPyro in a scan", "**fit**")
        )
    return jobs


def ladder(settings: Settings) -> list[Job]:
    """On a CPU it is smaller, and stock NumPyro is not scanned, which would slow it 60 times."""
    workload, batch, steps = settings.pick(
        (Ladder(2, 8), 4, 3), (Ladder(3), 16, 6), (Ladder(), 128, 30)
    )
    task = Task(workload, batch, steps, 5, settings.device)
    left_out = ("pythae", "Pyro SVI, JitTrace_ELBO", *settings.pick([], ["**fit**, fused"], []))
    on_pyro = {name: way for name, way in ON_PYRO.items() if name not in left_out}
    on_numpyro = settings.pick({}, {}, SCAN) | ON_NUMPYRO
    return _jobs(task, "pyro", on_pyro, "", 0.06) + _jobs(task, "numpyro", on_numpyro, "", 0.06)


def short(settings: Settings) -> list[Job]:
    """200 steps, where the whole time is what counts."""
    jobs = []
    for workload, batch in ((MLP(), 256), (MLP((37,), 5, "tanh"), 19)):
        task = Task(workload, batch, settings.pick(5, 100, 100), 2, settings.device)
        for backend, contenders in {
            "pyro": _some(ON_PYRO, "Pyro SVI", "**pv.SVI**", "**fit**"),
            "numpyro": _some(ON_NUMPYRO, "NumPyro, a jitted update", "**fit**"),
        }.items():
            jobs += _jobs(task, backend, contenders, f"{backend}: 200 steps of {workload}")
    return jobs


def wake_sleep(settings: Settings) -> list[Job]:
    """Pyro normalizes its weights over the whole batch and would learn less, so the rate is 0."""
    workload = MLP((200, 200), 50, "tanh")
    task = Task(workload, 256, settings.pick(2, 20, 100), 5, settings.device, lr=0.0)
    peer = {"Pyro's ReweightedWakeSleep": ("wake_sleep", {"particles": 10})}
    title = f"{workload}, 10 particles, batch 256"
    jobs = _jobs(task, "pyro", peer, title, 0.01)
    for backend in MODULES:
        ways = {
            f"**fit** on {backend}, wake={wake}": (
                "fit",
                {"objective": pv.EMVAE(10, wake=wake), "curve": "elbo"},
            )
            for wake in (1, 0.5)
        }
        jobs += _jobs(task, backend, ways, title, 0.01)
    return jobs
