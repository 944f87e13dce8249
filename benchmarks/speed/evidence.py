"""The log evidence from 5,000 draws. Each peer runs at several chunk sizes."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from measure import Job, Row, Settings, Table, of_calls
from steps import MODULES
from workloads import MLP, bits

import ppl_vae as pv

WORKLOAD = MLP((200, 200), 50, "tanh")


def renyi(images: Any, draws: int, device: str, rows: int) -> Callable[[], float]:
    import on_torch
    import pyro
    import torch

    pyro.enable_validation(False)
    pair, data = on_torch.pyro_programs(WORKLOAD, device), torch.tensor(images, device=device)
    elbo = pyro.infer.RenyiELBO(0, draws, max_plate_nesting=1, vectorize_particles=True)
    return torch.no_grad()(lambda: -sum(elbo.loss(*pair, y) for y in data.split(rows)) / len(data))


def pythae(images: Any, draws: int, device: str, chunks: int) -> Callable[[], float]:
    import on_torch
    import torch

    vae, data = on_torch.pythae_vae(WORKLOAD, device), torch.tensor(images, device=device)
    return torch.no_grad()(lambda: vae.get_nll(data, draws, draws // chunks))


def ours(images: Any, draws: int, device: str, backend: str) -> Callable[[], float]:
    vae = importlib.import_module(MODULES[backend]).our_vae(WORKLOAD, device)
    return lambda: pv.evaluate(vae, images, draws=draws, progress=False).log_evidence.mean()


def _rows(name: str, way: Any, option: Any, settings: Settings) -> list[Row]:
    count, draws = settings.pick((4, 100), (64, 5000), (512, 5000))
    call = way(bits(count), draws, settings.device, option)
    table = Table(f"{WORKLOAD}, {draws} draws", "an image", 0.005)
    return [of_calls(table, name, call, count, again=3)]


def jobs(settings: Settings) -> list[Job]:
    sizes = settings.pick([1], [1, 4], [16, 128])
    contenders = [
        *((f"Pyro's RenyiELBO, {rows} a call", renyi, rows) for rows in sizes),
        *((f"pythae, in chunks of 1/{chunks}", pythae, chunks) for chunks in (1, 10)),
        *((f"**evaluate** on {backend}", ours, backend) for backend in MODULES),
    ]
    return [Job(own[0], functools.partial(_rows, *own, settings)) for own in contenders]
