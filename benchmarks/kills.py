"""Kill a run at random moments, start it again each time, and compare it with an unbroken one."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ppl_vae as pv
from ppl_vae import checkpoint
from ppl_vae.models import GaussianVAE

EVERY = 10


def train(backend: str, folder: str, epochs: int) -> None:
    images = np.random.default_rng(0).integers(256, size=(1000, 28, 28), dtype=np.uint8)
    vae = GaussianVAE((28, 28), 8, hidden=200, binarize="dynamic", backend=backend)
    pv.fit(
        vae, images[100:], pv.ELBO(warmup=100), epochs=epochs, batch_size=32, average=0.99,
        validation=images[:100], patience=epochs, checkpoint=folder, checkpoint_every=EVERY,
        callbacks=lambda progress: print(progress.step, flush=True), progress=False, device="cpu",
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["pyro", "numpyro"])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=80)
    parser.add_argument("--train", metavar="FOLDER", help="be the run that is killed")
    args = parser.parse_args()
    if args.train:
        return train(args.backend, args.train, args.epochs)

    command = [sys.executable, __file__, args.backend, f"--epochs={args.epochs}", "--train"]
    rng, lost, in_mid_write = random.Random(0), [], 0
    with tempfile.TemporaryDirectory() as scratch:
        broken, unbroken = Path(scratch, "broken"), Path(scratch, "unbroken")
        for _ in range(args.kills):
            with subprocess.Popen([*command, broken], stdout=subprocess.PIPE, text=True) as run:
                first = run.stdout.readline()  # a kill during start-up would test nothing
                time.sleep(rng.uniform(0, 0.4))
                run.kill()
                reported = int([first, *run.stdout][-1])
            assert run.returncode == -9, "the run ended before its kill; raise --epochs"
            in_mid_write += len(list(broken.iterdir())) > 3
            lost.append(max(0, reported - checkpoint.read_manifest(broken)["steps_trained"]))
        for folder in (broken, unbroken):
            subprocess.run([*command, folder], stdout=subprocess.DEVNULL, check=True)
        # The hashes cover weights, optimizer, averages, best weights and the whole history.
        ours, reference = (checkpoint.read_manifest(folder) for folder in (broken, unbroken))
    print(f"{args.kills} kills, {in_mid_write} of them while a checkpoint was being written")
    print(f"at most {max(lost)} reported steps were lost, with a checkpoint every {EVERY}")
    print(f"after {ours['steps_trained']} steps, the same bits as unbroken: {ours == reference}")


if __name__ == "__main__":
    main()
