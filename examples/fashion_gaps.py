"""Two remedies on Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), each for one part of the gap.

A larger encoder shrinks the amortization gap, and a flow guide the approximation gap.
"""

import argparse
import gzip
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the gzipped IDX files of images")
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="numpyro")
parser.add_argument("--out", type=Path, default=Path("out"))
parser.add_argument("--quick", action="store_true", help="a short run, to see that it works")
args = parser.parse_args()


def images(split: str) -> np.ndarray:
    content = gzip.decompress((args.folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 28, 28)


train, test = images("train"), images("t10k")[: 8 if args.quick else 200]
effort = {"temperatures": 5, "refine_steps": 5, "draws": 50} if args.quick else {}
variants = {
    "small encoder": {"encoder_hidden": 32},
    "large encoder": {"encoder_hidden": (400, 400)},
    "large with flow": {"encoder_hidden": (400, 400), "guide": "flow"},
}
args.out.mkdir(parents=True, exist_ok=True)
reports = {}
for name, options in variants.items():
    vae = GaussianVAE(
        (28, 28), 16, hidden=(200, 200), binarize="dynamic", backend=args.backend, **options
    )
    steps = 10 if args.quick else 15_000
    elbo = pv.ELBO(warmup=steps // 10, path_derivative=True)
    pv.fit(vae, train, elbo, steps=steps, lr=2e-3, schedule="cosine")
    reports[name] = pv.diagnose(vae, test, checks=["split"] if args.quick else None, **effort)
    reports[name].to_html(args.out / f"{name.replace(' ', '_')}.html")

comparison = pv.compare(reports)
print(comparison)
for first, second, part in (
    ("large encoder", "small encoder", "amortization_gap"),
    ("large with flow", "large encoder", "approximation_gap"),
):
    change = comparison.difference(first, second, of=part)
    print(f"{part} from {second} to {first}: {change.mean:+.2f} ± {change.error:.2f} nats")

figure, ax = plt.subplots(figsize=(7, 2.4), layout="constrained")
approximation = [report.approximation_gap.mean() for report in reports.values()]
amortization = [report.amortization_gap.mean() for report in reports.values()]
ax.barh(list(reports), approximation, color="#0072B2", label="approximation")
ax.barh(list(reports), amortization, left=approximation, color="#E69F00", label="amortization")
ax.set_xlabel("mean gap, nats")
ax.invert_yaxis()
ax.legend()
figure.savefig(args.out / "gaps.png", dpi=120)
print(f"Wrote gaps.png and a page for each VAE to {args.out}")
