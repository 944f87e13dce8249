"""`VQVAE` beside vector-quantize-pytorch's layer, in the same networks from the same start."""

import functools
from typing import Any

import numpy as np
from measure import Job, Lap, Row, Settings, Table, fit_with, of_calls, of_training
from workloads import Task, bits

from ppl_vae.backends import get_backend
from ppl_vae.models import VQVAE

SHAPE, CODES, SIZE = (28, 28), 512, 64


def build(codes: int, backend: str) -> tuple[VQVAE, VQVAE]:
    """One to train, and a linear encoder with a large codebook to tokenize by."""
    tokenizer = VQVAE(
        SIZE, codes, "normal", positions=1, hidden=(), code_size=SIZE, backend=backend
    )
    return VQVAE(SHAPE, CODES, backend=backend).to(), tokenizer.to()


def peer(task: Task, codes: int, compile: bool) -> tuple[Any, Any]:
    import on_torch
    import pyro
    import torch
    from vector_quantize_pytorch import VectorQuantize

    vae, tokenizer = build(codes, "pyro")
    ppl, tuned = get_backend("pyro"), {"kmeans_init": True, "dead_code_threshold_ratio": 0.1}
    with torch.device(task.device):
        layer = VectorQuantize(
            8, CODES, decay=0.98, commitment_weight=0.25 * 784, **tuned, rotation_trick=False
        )
        book = VectorQuantize(SIZE, codes).eval()
    book.codebook = ppl.asarray(tokenizer.codebook, task.device)
    project = tokenizer.runtime.store.expose(ppl.module)("encoder", tokenizer.encoder)
    pyro.clear_param_store()
    encoder, decoder = (
        vae.runtime.store.expose(ppl.module)(n, getattr(vae, n)) for n in ("encoder", "decoder")
    )
    if compile:
        encoder, decoder = torch.compile(encoder.__call__), torch.compile(decoder.__call__)

    def loss_of(y: Any) -> Any:
        vectors, _, commitment = layer(encoder(y).flatten(1, 2))
        logits = decoder(vectors).reshape(y.shape)
        cost = torch.nn.functional.binary_cross_entropy_with_logits(logits, y) * 784
        return cost + (commitment - commitment.detach())  # report the reconstruction alone

    @torch.no_grad()
    def tokenize(x: np.ndarray) -> Any:
        parts = torch.tensor(x, device=task.device).split(512 if task.device == "cpu" else 2**15)
        tokens = [book(project(part).reshape(1, -1, SIZE))[1][0] for part in parts]
        return torch.cat(tokens).numpy(force=True)

    weights = vae.runtime.store.weights.values()
    step = functools.partial(on_torch.by_adam, task, weights, loss_of)
    return on_torch.loop(task, bits(task.batch * task.steps, SHAPE), step), tokenize


def ours(task: Task, codes: int, backend: str) -> tuple[Any, Any]:
    (vae, tokenizer), data = build(codes, backend), bits(task.batch * task.steps, SHAPE)

    def train(lap: Lap) -> None:
        fit_with(lap, vae, data, curve="reconstruction", **task.options())

    return train, tokenizer.tokenize


def _rows(name: str, way: Any, option: Any, settings: Settings) -> list[Row]:
    batch, steps, count, codes = settings.pick(
        (8, 3, 500, 64), (64, 15, 50_000, 4096), (256, 100, 10**6, 16_384)
    )
    train, tokenize = way(Task(None, batch, steps, 5, settings.device), codes, option)
    x = np.random.default_rng(0).standard_normal((count, SIZE), dtype=np.float32)
    steps_table = Table(f"{CODES} codes on 28 x 28, batch {batch}", "a step", 0.1)
    tokens_table = Table(f"Tokenizing by {codes} codes", "for 1,000 vectors", 1e-3)
    return [
        of_training(steps_table, name, train, steps),
        of_calls(tokens_table, name, lambda: tokenize(x).mean(), count / 1000),
    ]


def jobs(settings: Settings) -> list[Job]:
    contenders = [
        ("vector-quantize-pytorch", peer, False),
        *settings.pick([], [], [("vector-quantize-pytorch, compiled networks", peer, True)]),
        *((f"**VQVAE** on {backend}", ours, backend) for backend in ("pyro", "numpyro")),
    ]
    return [Job(own[0], functools.partial(_rows, *own, settings)) for own in contenders]
