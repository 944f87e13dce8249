"""The trained MNIST VAEs that the diagnostics are timed on, and their shared arguments."""

import argparse
from pathlib import Path

import idx
import numpy as np

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

SHAPES = {
    "default": {},
    "deep": {"latent": 50, "hidden": (200, 200), "activation": "tanh"},
}


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("folder", type=Path, help="holds MNIST's gzipped IDX files")
    arguments.add_argument("--out", type=Path, default=Path("out"), help="keeps the trained VAE")
    arguments.add_argument("--quick", action="store_true", help="a short run, to see that it works")
    return arguments


def vae(args: argparse.Namespace, name: str, backend: str) -> pv.VAE:
    """Trained for 20 epochs on the first call, and on the GPU if there is one."""
    path = args.out / (f"{name}-quick" if args.quick else name)
    if not path.exists():
        fresh = GaussianVAE((28, 28), binarize="dynamic", backend=backend, **SHAPES[name])
        steps = 100 if args.quick else 9380
        images, elbo = idx.images(args.folder, "train"), pv.ELBO(warmup=steps // 5)
        pv.fit(fresh, images, elbo, steps=steps, lr=2e-3, schedule="cosine")
        args.out.mkdir(parents=True, exist_ok=True)
        fresh.save(path)
    return pv.load(path, backend).to()


def test_images(args: argparse.Namespace, count: int) -> np.ndarray:
    grey = idx.images(args.folder, "t10k")[:count] / 255
    return (np.random.default_rng(0).random(grey.shape) < grey).astype(np.float32)
