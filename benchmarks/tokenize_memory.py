"""The time and the peak memory of tokenizing a million vectors against 16,384 codes."""

import argparse
import resource
import time

import numpy as np

from ppl_vae.models import VQVAE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backend", choices=["pyro", "numpyro"])
args = parser.parse_args()

vectors = np.random.default_rng(0).standard_normal((10**6, 64), dtype=np.float32)
vae = VQVAE(64, 16_384, "normal", positions=1, hidden=(), code_size=64, backend=args.backend)
started = time.perf_counter()
tokens = vae.tokenize(vectors)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"{len(tokens)} tokens in {time.perf_counter() - started:.0f} s, at most {peak:.2f} GB")
