"""The global random generators that users' datasets draw from, whichever back end trains."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np


@contextmanager
def seeded_globals(parts: tuple[int, ...], own: Any = None) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's for a block, and a DataLoader's `own` torch generator."""
    seeds = np.random.SeedSequence(parts).generate_state(4).tolist()
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        if torch := sys.modules.get("torch"):
            for generator, seed in zip((torch.default_generator, own), seeds[2:], strict=True):
                if isinstance(generator, torch.Generator):
                    stack.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seed)
            if torch.get_default_device().type != "cpu":  # as it is between steps on a GPU
                stack.enter_context(torch.device("cpu"))
        yield
