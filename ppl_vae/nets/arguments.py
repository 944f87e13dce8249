"""Reading the arguments that size and seed a network."""

from collections.abc import Sequence

import numpy as np

from ppl_vae.errors import require_count


def read_sizes(name: str, sizes: int | Sequence[int], empty: bool = True) -> tuple[int, ...]:
    """One size or several, as a tuple, which may be `empty`."""
    parts = sizes if isinstance(sizes, Sequence | np.ndarray) else [sizes]
    if not (empty or len(parts)):
        raise ValueError(f"{name} needs at least one entry.")
    return tuple(require_count(f"Each entry of {name}", size) for size in parts)


def require_axes(shape: tuple[int, ...]) -> None:
    if not shape:
        raise ValueError("shape needs at least one axis. For single numbers, use shape=(1,).")


def seeded(seed: int) -> np.random.Generator:
    """The stream from which a family draws its initial weights."""
    return np.random.default_rng(require_count("seed", seed, least=0))
