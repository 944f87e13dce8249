"""Train NVAE, Diffusion or Autoregressive on real data, and score it on the test set."""

import argparse
import tempfile
import time
from pathlib import Path

import idx
import numpy as np

import ppl_vae as pv
from ppl_vae import models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=["nvae", "diffusion", "autoregressive"])
parser.add_argument("data", type=Path, help="MNIST's folder, Fashion-MNIST's, or a text file")
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="pyro")
parser.add_argument("--score-on", choices=["pyro", "numpyro"], help="by way of a checkpoint")
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--draws", type=int, default=10)
parser.add_argument("--every", type=int, default=1, help="score every n-th test example")
parser.add_argument("--save", type=Path, help="a folder for the trained model")
sizes = parser.add_argument_group("sizes, where they depart from the family's defaults")
for name in ("groups", "latent", "channels", "blocks", "width", "depth", "heads"):
    sizes.add_argument(f"--{name}", type=int)
sizes.add_argument("--hidden", type=int, nargs="+")
sizes.add_argument("--dropout", type=float)
parser.add_argument("--length", type=int, default=128, help="of the text's windows")
args = parser.parse_args()
options = {a.dest: getattr(args, a.dest) for a in sizes._group_actions if getattr(args, a.dest)}

if args.model == "autoregressive":
    symbols, text = np.unique(np.frombuffer(args.data.read_bytes(), np.uint8), return_inverse=True)
    train, test = np.split(text.astype(np.uint8), [len(text) * 9 // 10])
    train = np.lib.stride_tricks.sliding_window_view(train, args.length)[::7]
    test = np.split(test, range(args.length, len(test), args.length))
    vae = models.Autoregressive(len(symbols), args.length, backend=args.backend, **options)
else:
    train, test = idx.images(args.data, "train"), idx.images(args.data, "t10k")
    family, data = {
        "nvae": (models.NVAE, {"binarize": "dynamic"}),
        "diffusion": (models.Diffusion, {"likelihood": "logistic_mixture"}),
    }[args.model]
    vae = family((28, 28), backend=args.backend, **data, **options)

wall, cpu = time.perf_counter(), time.process_time()
history = pv.fit(vae, train, steps=args.steps, batch_size=args.batch, progress=False)
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
print(history, f"in {wall:.0f} s, and {cpu:.0f} s of CPU time")
curve = [np.nanmean(part) for part in np.array_split(history.elbo, min(10, args.steps))]
print("ELBO in each tenth of the run:", *np.round(curve, 1), flush=True)
with tempfile.TemporaryDirectory() as scratch:
    vae.save(args.save or scratch)
    vae = pv.load(args.save or scratch, args.score_on)
score = pv.evaluate(vae, test[:: args.every], draws=args.draws, progress=False)
print(score)
print(f"{-score.log_evidence.mean() / np.mean(score.dimensions):.4f} nats a dimension")
print("KL:", ", ".join(f"{name} {kl.mean():.1f}" for name, kl in score.kl.items()))
