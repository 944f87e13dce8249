"""Reading MNIST and Fashion-MNIST from a folder of their gzipped IDX files."""

import gzip
from pathlib import Path

import numpy as np


def images(folder: Path, split: str) -> np.ndarray:
    """`split` is "train" or "t10k"."""
    content = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 28, 28)


def labels(folder: Path, split: str) -> np.ndarray:
    content = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=8).astype(np.int64)
