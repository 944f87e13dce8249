"""A loop of equal steps, as in sampling; see `Backend.loop`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

WARM_UP = 3


def loop(times: int, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    """No handler runs in the body. On a GPU it is captured once, and replayed as a CUDA graph."""
    device = tree_leaves(state)[0].device
    captured = device.type == "cuda" and times > 2 * WARM_UP and not _under_vmap()
    for index in torch.arange(WARM_UP if captured else times, device=device):
        state = body(index, state)
    if not captured:
        return state
    index, state = torch.tensor(WARM_UP, device=device), tree_map(torch.clone, state)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        with torch.cuda.graph(graph):
            for held, new in zip(*map(tree_leaves, (state, body(index, state))), strict=True):
                held.copy_(new)
            index.add_(1)
        for _ in range(WARM_UP, times):
            graph.replay()
    return state


def _under_vmap() -> bool:
    return torch._C._functorch.maybe_current_level() is not None
