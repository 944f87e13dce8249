"""The memory that an epoch from a large memory map holds, apart from the file's cached pages.

It writes the file if it is not there; remove it afterwards. Linux only.
"""

import argparse
import re
import threading
import time
from pathlib import Path

import numpy as np

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

SHAPE = (3, 64, 64)


def write(path: Path, gigabytes: float) -> None:
    rows, rng = int(gigabytes * 1e9 / np.prod(SHAPE)), np.random.default_rng(0)
    images = np.lib.format.open_memmap(path, "w+", np.uint8, (rows, *SHAPE))
    patterns = rng.integers(256, size=(64, *SHAPE), dtype=np.uint8)
    for start in range(0, rows, 4096):
        block = images[start : start + 4096]
        block[:] = patterns[rng.integers(64, size=len(block))]
    images.flush()


def own_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", status)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("backend", choices=["pyro", "numpyro"])
    parser.add_argument("--gigabytes", type=float, default=10)
    args = parser.parse_args()
    if not args.path.exists():
        write(args.path, args.gigabytes)
    images, peak = np.load(args.path, mmap_mode="r"), [0]

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], own_bytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    vae = GaussianVAE(SHAPE, 8, hidden=16, binarize="threshold", backend=args.backend)
    started = time.perf_counter()
    history = pv.fit(vae, images, epochs=1, progress=False)
    print(history, f"in {time.perf_counter() - started:.0f} s")
    print(f"{images.nbytes / 1e9:.1f} GB of images; at most {peak[0] / 1e9:.2f} GB of own memory")


if __name__ == "__main__":
    main()
