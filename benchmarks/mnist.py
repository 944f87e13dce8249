"""Train one model on dynamically binarized MNIST, and score it on the test set."""

import argparse
import time
from pathlib import Path

import idx
import numpy as np

import ppl_vae as pv
from ppl_vae import models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the four gzipped IDX files")
parser.add_argument("model", choices=["gaussian", "helmholtz", "semi-supervised"])
parser.add_argument("objective", choices=["elbo", "stock", "iwae", "em", "weighted-em"])
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="pyro")
parser.add_argument("--steps", type=int, default=60_000)
parser.add_argument("--batch", type=int, default=256)
parser.add_argument("--lr", type=float, default=2e-3, help="the peak of a cosine")
parser.add_argument("--particles", type=int, default=10)
parser.add_argument("--wake", type=float, default=0.5)
parser.add_argument("--draws", type=int, default=5000)
parser.add_argument("--every", type=int, default=1, help="score every n-th test image")
args = parser.parse_args()

train, test = idx.images(args.folder, "train"), idx.images(args.folder, "t10k")
common = {"shape": (28, 28), "binarize": "dynamic", "backend": args.backend}
if args.model == "gaussian":  # Burda, Grosse and Salakhutdinov's networks
    vae = models.GaussianVAE(latent=50, hidden=(200, 200), activation="tanh", **common)
elif args.model == "helmholtz":
    vae = models.HelmholtzMachine(layers=(200, 200, 200), **common)
else:
    vae = models.SemiSupervisedVAE(classes=10, **common)
    known = np.random.default_rng(0).permutation(len(train)) < 3000
    train = train, np.where(known, idx.labels(args.folder, "train"), -1)

objective = {
    "elbo": pv.ELBO,
    "stock": lambda: __import__(args.backend).infer.Trace_ELBO(),
    "iwae": lambda: pv.IWAE(args.particles),
    "em": pv.EMVAE,
    "weighted-em": lambda: pv.EMVAE(args.particles, wake=args.wake),
}[args.objective]()

started = time.perf_counter()
options = {"steps": args.steps, "batch_size": args.batch, "lr": args.lr, "schedule": "cosine"}
print(pv.fit(vae, train, objective, progress=False, **options))
print(f"Training took {time.perf_counter() - started:.0f} s.", flush=True)
if args.model == "semi-supervised":
    print(
        f"{np.mean(vae.classify(test) == idx.labels(args.folder, 't10k')):.2%} of test images right"
    )
else:
    print(pv.evaluate(vae, test[:: args.every], draws=args.draws, progress=False))
