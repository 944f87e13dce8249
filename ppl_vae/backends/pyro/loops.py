"""A loop of equal steps, as in sampling; see `Backend.loop`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ppl_vae.backends.pyro.replay import WARM_UP, on_stream_of
from ppl_vae.backends.pyro.traced import without
from ppl_vae.backends.pyro.transforms import under_vmap


def loop(times: int, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    """No handler runs in the body. On a GPU it is captured once, and replayed as a CUDA graph."""
    device = tree_leaves(state)[0].device
    indices = torch.arange(times, device=device)
    for index in indices[:WARM_UP]:  # libraries must set themselves up before a capture
        state = body(index, state)
    if device.type == "cuda" and times > 2 * WARM_UP and not under_vmap():
        try:
            return _replayed(body, indices[WARM_UP].clone(), state, times - WARM_UP)
        except RuntimeError as error:  # users' networks may read the host
            without("a CUDA graph", error)
    for index in indices[WARM_UP:]:
        state = body(index, state)
    return state


def _replayed(body: Callable[[Tensor, Any], Any], index: Tensor, state: Any, times: int) -> Any:
    graph, state = torch.cuda.CUDAGraph(), tree_map(torch.clone, state)
    with on_stream_of(index):
        with torch.cuda.graph(graph):
            for held, new in zip(*map(tree_leaves, (state, body(index, state))), strict=True):
                held.copy_(new)
            index.add_(1)
        for _ in range(times):
            graph.replay()
    return state
