"""A run that can be killed and started again, watched in TensorBoard, and spread over processes.

    python examples/long_run.py images.npy
    torchrun --nproc-per-node 2 examples/long_run.py images.npy
    tensorboard --logdir out/logs

The file holds 8-bit images, in any layout, and may be larger than memory.
"""

import argparse
from pathlib import Path

import numpy as np

import ppl_vae as pv
from ppl_vae.models import GaussianVAE
from ppl_vae.training import TensorBoard


def made_up(rows: int = 600) -> np.ndarray:
    bars = np.random.default_rng(0).random((rows, 1, 8)) < 0.3
    return (255 * np.repeat(bars, 8, axis=1)).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("npy", nargs="?")
    parser.add_argument("--backend", default="pyro")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--quick", action="store_true", help="a short run on made-up data")
    args = parser.parse_args()
    if not (args.npy or args.quick):
        parser.error("give the path of an .npy file, or --quick")

    images = np.load(args.npy, mmap_mode="r") if args.npy else made_up()
    held_out = min(len(images) // 10, 10_000)
    vae = GaussianVAE(images.shape[1:], latent=16, binarize="dynamic", backend=args.backend)
    history = pv.fit(
        vae,
        images[held_out:],
        epochs=3 if args.quick else args.epochs,
        validation=images[:held_out],
        patience=10,
        clip=1000.0,
        checkpoint=args.out / "run",
        callbacks=TensorBoard(args.out / "logs"),
    )
    if history.rank == 0:
        history.plot().savefig(args.out / "history.png")
        print(history)


if __name__ == "__main__":
    main()
