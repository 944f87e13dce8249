"""Train for one published likelihood on dynamically binarized images, and score by 5,000 draws."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import idx
import numpy as np

import ppl_vae as pv
from ppl_vae.models import GaussianVAE, HierarchicalVAE

BATCH, RISE, WARMUP, HELD_OUT = 250, 500, 5000, 5000


class Stage(NamedTuple):
    particles: int
    """One means the ELBO, with path derivatives and a warm-up of its KL terms."""
    epochs: int
    rates: tuple[float, float]
    """After a short rise, the rate falls from one to the other in a straight line."""
    batch: int = BATCH


class Row(NamedTuple):
    published: float
    family: Any
    stages: list[Stage]


# The networks of Burda, Grosse and Salakhutdinov (2016), who train for 3,280 epochs at batch 20.
BURDA = {"hidden": (200, 200), "activation": "tanh"}
one_layer = functools.partial(GaussianVAE, latent=50, **BURDA)
two_layers = functools.partial(HierarchicalVAE, latents=(100, 50), step_hidden=(100, 100), **BURDA)
best = functools.partial(GaussianVAE, prior="mixture")
BEST = [Stage(1, 120, (3e-3, 1e-3)), Stage(5, 30, (1e-3, 0))]
IWAE = [
    Stage(1, 250, (3e-3, 2.5e-3)),
    Stage(5, 320, (2.5e-3, 5e-4)),
    Stage(20, 60, (5e-4, 1.5e-4), 100),
    Stage(50, 18, (1.2e-4, 0), 50),
]
ROWS = {
    "vae": Row(86.76, one_layer, [Stage(1, 1000, (3e-3, 0))]),
    "iwae": Row(84.78, one_layer, IWAE),
    "two-layer": Row(85.33, two_layers, [Stage(1, 800, (2e-3, 0))]),
    # Norouzi, Fleet and Norouzi's (2020) gated MLPs.
    "best": Row(84.45, best, BEST),
    "fashion": Row(228.70, best, BEST),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds MNIST's gzipped IDX files, or Fashion-MNIST's")
parser.add_argument("row", choices=ROWS)
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="pyro")
parser.add_argument("--precision", choices=["bf16", "float32"], default="bf16")
parser.add_argument("--times", type=float, default=1, help="multiplies each stage's length")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--validate", action="store_true", help="score held-out training images")
parser.add_argument("--draws", type=int, default=5000)
parser.add_argument("--save", type=Path, help="a folder for the trained model")
args = parser.parse_args()

train, row = idx.images(args.folder, "train"), ROWS[args.row]
if args.validate:
    train, test = train[:-HELD_OUT], train[-HELD_OUT:]
else:
    test = idx.images(args.folder, "t10k")
vae = row.family((28, 28), binarize="dynamic", backend=args.backend, seed=args.seed)

wall, cpu = time.perf_counter(), time.process_time()
for stage in row.stages:
    steps = max(1, round(args.times * stage.epochs * len(train) / stage.batch))
    elbo = pv.ELBO(warmup=min(WARMUP, steps // 10), path_derivative=True)
    knots = [0, min(RISE, steps / 50), steps]
    rate = functools.partial(np.interp, xp=knots, fp=[0, *stage.rates])
    history = pv.fit(
        vae, train, elbo if stage.particles == 1 else pv.IWAE(stage.particles),
        steps=steps, batch_size=stage.batch, lr=rate,
        precision=args.precision, fuse=True, progress=False,
    )  # fmt: skip
    print(history, flush=True)
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
print(f"Training took {wall:.0f} s on {history.device}, and {cpu / 60:.1f} minutes of CPU time.")
if args.save:
    vae.save(args.save)

means = vae.encode(test, mean=True)
layers = means if isinstance(means, dict) else {"z": means}
print(
    "Active units:", {name: int((z.var(0) > 0.01).sum()) for name, z in layers.items()}, flush=True
)
print(pv.evaluate(vae, test, draws=args.draws, seed=args.seed, progress=False))
print(f"Published: {-row.published:.2f}")
