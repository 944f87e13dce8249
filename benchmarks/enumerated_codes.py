"""A soft VQVAE with 512 codes and 4 x 4 patches, beside the same model under TraceEnum_ELBO.

The plain model decodes the enumerated codes by broadcasting, so it too decodes each code once.
"""

import argparse

import numpy as np
from timing import in_turns, per_step

import ppl_vae as pv
from ppl_vae.models import VQVAE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backend", choices=["pyro", "numpyro"])
parser.add_argument("--batch", type=int, default=16, help="stock NumPyro takes 13 GB at 64")
parser.add_argument("--steps", type=int, default=300, help="the peer takes a hundredth")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

images = (np.random.default_rng(0).random((10 * args.batch, 28, 28)) < 0.13).astype(np.float32)
vae = VQVAE((28, 28), 512, quantizer="soft", local=True, backend=args.backend)
ppl, library = vae.ppl, __import__(args.backend)
batch = vae.runtime.store.place(images[: args.batch])


def model(y):
    vectors = ppl.param("codebook.vectors", vae.quantizer.vectors)
    decoder = ppl.module("decoder", vae.decoder)
    with ppl.plate("data", len(y), dim=-2), ppl.plate("positions", 49, dim=-1):
        code = ppl.sample("codes", ppl.dist.Categorical(logits=0 * vectors[:, 0]))
        patches = vae.tiling.cut(ppl.xp, y).reshape(len(y), 49, 16)
        ppl.sample("y", ppl.dist.Bernoulli(logits=decoder(vectors[code])).to_event(1), obs=patches)


def guide(y):
    vectors = ppl.param("codebook.vectors", vae.quantizer.vectors)
    h = ppl.module("encoder", vae.encoder)(y).reshape(len(y), 49, -1)
    logits = 2 * h @ vectors.T - (vectors**2).sum(-1)
    with ppl.plate("data", len(y), dim=-2), ppl.plate("positions", 49, dim=-1):
        ppl.sample("codes", ppl.dist.Categorical(logits=logits), infer={"enumerate": "parallel"})


elbo = library.infer.TraceEnum_ELBO(max_plate_nesting=2)
with library.validation_enabled(False):
    if args.backend == "pyro":
        svi = library.infer.SVI(model, guide, library.optim.Adam({}), elbo)
        first = svi.evaluate_loss(batch)

        def stock(steps):
            for _ in range(steps):
                svi.step(batch)
    else:
        import jax

        svi = library.infer.SVI(model, guide, library.optim.Adam(1e-3), elbo)
        start, update = svi.init(jax.random.key(0), batch), jax.jit(svi.update)
        first = update(start, batch)[1]

        def stock(steps):
            state = start
            for _ in range(steps):
                state = update(state, batch)[0]
            jax.block_until_ready(state)

    print(f"Loss: {first:.1f}, and ours {-pv.evaluate(vae, batch).elbo.sum():.1f}")
    runs = {
        "TraceEnum_ELBO": stock,
        "fit": lambda steps: pv.fit(
            vae, images, steps=steps, batch_size=args.batch, progress=False
        ),
    }
    steps = {"TraceEnum_ELBO": max(1, args.steps // 100), "fit": args.steps}
    times = in_turns({name: per_step(run, steps[name]) for name, run in runs.items()}, args.rounds)
for name, time in times.items():
    print(f"{name:15} {time:7.1f} ms a step {times['TraceEnum_ELBO'] / time:6.1f}x")
