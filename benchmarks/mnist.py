"""The test likelihood of Burda et al.'s 784-200-200-50 tanh VAE on dynamically binarized MNIST."""

import argparse
import time
from pathlib import Path

import idx

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the four gzipped IDX files")
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="pyro")
parser.add_argument("--steps", type=int, default=60_000)
parser.add_argument("--draws", type=int, default=5000)
args = parser.parse_args()

vae = GaussianVAE(
    (28, 28), 50, hidden=(200, 200), activation="tanh", binarize="dynamic", backend=args.backend
)
started = time.perf_counter()
objective = pv.ELBO(warmup=args.steps // 5, path_derivative=True)
train = idx.images(args.folder, "train")
print(pv.fit(vae, train, objective, steps=args.steps, batch_size=256, progress=False))
trained = time.perf_counter()
print(pv.evaluate(vae, idx.images(args.folder, "t10k"), draws=args.draws, progress=False))
print(
    f"Training took {trained - started:.0f} s, and scoring {time.perf_counter() - trained:.0f} s."
)
