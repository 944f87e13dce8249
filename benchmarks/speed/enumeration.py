"""A soft VQVAE with 512 codes and 4 x 4 patches, beside the same model under TraceEnum_ELBO.

The plain model decodes the enumerated codes by broadcasting, so it too decodes each code once.
The rate is 0, so the losses are equal. Stock NumPyro takes 13 GB at batch 64.
"""

import functools
import importlib
from typing import Any

from measure import Job, Row, Settings, Table, fit_with, of_training
from workloads import Task, bits

from ppl_vae.models import VQVAE

SHAPE = (28, 28)


def plain_programs(vae: VQVAE) -> tuple[Any, Any]:
    ppl, dist = vae.ppl, vae.ppl.dist

    def model(y: Any) -> None:
        vectors = ppl.param("codebook.vectors", vae.quantizer.vectors)
        decoder = ppl.module("decoder", vae.decoder)
        with ppl.plate("data", len(y), dim=-2), ppl.plate("positions", 49, dim=-1):
            code = ppl.sample("codes", dist.Categorical(logits=0 * vectors[:, 0]))
            patches = vae.tiling.cut(ppl.xp, y).reshape(len(y), 49, 16)
            ppl.sample("y", dist.Bernoulli(logits=decoder(vectors[code])).to_event(1), obs=patches)

    def guide(y: Any) -> None:
        vectors = ppl.param("codebook.vectors", vae.quantizer.vectors)
        h = ppl.module("encoder", vae.encoder)(y).reshape(len(y), 49, -1)
        logits = 2 * h @ vectors.T - (vectors**2).sum(-1)
        with ppl.plate("data", len(y), dim=-2), ppl.plate("positions", 49, dim=-1):
            ppl.sample("codes", dist.Categorical(logits=logits), infer={"enumerate": "parallel"})

    return vae.runtime.store.expose(model), vae.runtime.store.expose(guide)


def stock(vae: VQVAE, task: Task, data: Any) -> Any:
    library = importlib.import_module(vae.backend)
    library.enable_validation(False)
    elbo, pair = library.infer.TraceEnum_ELBO(max_plate_nesting=2), plain_programs(vae)
    if vae.backend == "numpyro":
        import on_jax

        svi = library.infer.SVI(*pair, library.optim.Adam(0.0), elbo)
        return on_jax.svi_loop(task, data, lambda: svi, scan=False)
    import on_torch

    svi = library.infer.SVI(*pair, library.optim.Adam({"lr": 0.0}), elbo)
    return on_torch.loop(task, data, lambda: lambda y: svi.step(y) / task.batch)


def _rows(backend: str, peer: bool, settings: Settings) -> list[Row]:
    batch = settings.pick(2, 16, 16)
    vae = VQVAE(SHAPE, 512, quantizer="soft", local=True, backend=backend).to()
    vae.set_codebook(vae.codebook / 2)  # once it has been set, fit leaves it
    task, rows = Task(None, batch, 1 if peer else 50, 3, settings.device, 0.0), bits(batch, SHAPE)
    table = Table(f"{backend}: 512 enumerated codes, batch {batch}", "a step", 1e-4)
    if peer:
        return [of_training(table, "TraceEnum_ELBO", stock(vae, task, rows), task.steps)]
    train = functools.partial(fit_with, vae=vae, data=rows.repeat(task.steps, 0), **task.options())
    return [of_training(table, "**fit**", train, task.steps)]


def jobs(settings: Settings) -> list[Job]:
    return [
        Job(f"{backend}: {name}", functools.partial(_rows, backend, name != "fit", settings))
        for backend in ("pyro", "numpyro")
        for name in ("TraceEnum_ELBO", "fit")
    ]
