"""The script that each process of `test_teams.py` runs; alone, it gives the reference."""

import functools
import os
import pickle
import sys
from pathlib import Path

import numpy as np
from support import f32, row_counter, sgd

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.models import VQVAE

ROWS = np.random.default_rng(0).normal(size=(13, 2))


def everything(vae):
    return vae.ppl.to_numpy(vae.runtime.store.weights | vae.runtime.store.buffers)


def regression(ppl, rank=0):
    """Its weights do not depend on noise, and `noise` sums the squares of a step's mean draw."""

    def model(y):
        w = ppl.param("w", np.full(2, 1 + rank, np.float32))
        ppl.factor("prior", -ppl.xp.sum(w**2))
        running = ppl.state("running", {"mean": f32([0, 0]), "steps": np.array(0, np.int32)})
        running["mean"] = 0.5 * running["mean"] + 0.5 * ppl.xp.mean(y, axis=0)
        running["steps"] = running["steps"] + 1
        with ppl.plate("data", len(y)):
            ppl.factor("fit", -((y @ w - 1) ** 2))

    def guide(y):
        ppl.record("noise", ppl.normal(y[0, 0]))

    return pv.VAE(model, guide, ppl.name)


def shared_data(ppl, rank=0, **options):
    vae = regression(ppl, rank)
    history = pv.fit(
        vae,
        ROWS,
        epochs=100,
        batch_size=4,
        optimizer=sgd(ppl, 0.002, 0.5),
        progress=False,
        **options,
    )
    return everything(vae) | history.curves()


def quantized(backend, **options):
    vae = VQVAE(2, 4, "normal", code_size=2, positions=1, hidden=4, backend=backend)
    pv.fit(vae, ROWS, epochs=4, batch_size=6, progress=False, **options)
    return everything(vae)


def main(backend, folder):
    ppl, rank = get_backend(backend), int(os.environ["RANK"])
    if backend == "numpyro":
        import jax
        from jaxlib import _jax

        on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = on_loopback
        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address,
            cluster_detection_method="deactivate", initialization_timeout=60,
        )  # fmt: skip
    results, writes, replace = {}, [], os.replace
    os.replace = lambda *paths: (writes.append(paths), replace(*paths))
    results["shared"] = shared_data(ppl, rank, checkpoint=folder / "run")
    results["writes"] = len(writes)

    counter, own = row_counter(ppl), np.eye(11)[:8] if rank else np.eye(11)[8:]
    pv.fit(counter, own, epochs=2, batch_size=6, optimizer=sgd(ppl), progress=False)
    results["own"] = everything(counter)
    results["codebook"] = quantized(backend)
    quantized(backend, checkpoint=folder / "codes", callbacks=lambda progress: progress.stop())
    results["resumed"] = quantized(backend, checkpoint=folder / "codes")
    if backend == "pyro":
        from torch.utils.data import DataLoader, DistributedSampler

        counter, eye = row_counter(ppl), np.eye(12)
        loader = DataLoader(eye, 2, sampler=DistributedSampler(eye))
        pv.fit(counter, loader, epochs=2, optimizer=sgd(ppl), progress=False)
        np.testing.assert_allclose(counter.params["w"], -2 / 4)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
