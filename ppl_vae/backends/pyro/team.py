"""Processes joined by torch.distributed; see `team.Team`."""

import atexit
import os
from collections import deque
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed

from ppl_vae.backends.protocol import Arrays
from ppl_vae.backends.team import Team

# A gloo thread that frees a message's tensors needs the GIL, and aborts the process if Python is
# exiting by then. Holding the latest messages leaves that to this thread.
_latest: deque[Any] = deque(maxlen=4)


def _finish(message: Any) -> None:
    message.wait()
    _latest.append(message)


def join(store: Any, device: str | None, processes: bool) -> Team:
    started = distributed.is_available() and distributed.is_initialized()
    size = distributed.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or not processes:
        if device == "all" and torch.cuda.device_count() > 1:
            raise ValueError("torch takes a process for each GPU. Start the script by torchrun.")
        store.move(None if device == "all" else device)
        return Team()
    if device in (None, "all", "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}"
    store.move(None if device == "all" else device)
    if store.device.type == "cuda":
        torch.cuda.set_device(store.device)
    if not started:
        distributed.init_process_group("nccl" if store.device.type == "cuda" else "gloo")
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    return Processes(store.device)


class Processes(Team):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def pool(self, means: Arrays, maxima: Arrays) -> tuple[Arrays, Arrays]:
        means = _reduced(means, distributed.ReduceOp.SUM, 1 / self.size)
        whole = _reduced(
            {name: x.long() for name, x in maxima.items()}, distributed.ReduceOp.MAX, 1
        )
        return means, {name: whole[name].to(x.dtype) for name, x in maxima.items()}

    def gather_bytes(self, content: np.ndarray) -> np.ndarray:
        ours = torch.tensor(content, device=self.device)
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        _finish(distributed.all_gather(parts, ours, async_op=True))
        return torch.stack(parts).numpy(force=True)

    def broadcast_bytes(self, content: np.ndarray) -> np.ndarray:
        tensor = torch.tensor(content, device=self.device)
        _finish(distributed.broadcast(tensor, 0, async_op=True))
        return tensor.numpy(force=True)


def _reduced(arrays: Arrays, operation: Any, factor: float) -> Arrays:
    """In one message. Each result keeps its memory order, which the fused optimizer relies on."""
    if not arrays:
        return arrays
    flat = torch.cat([x.reshape(-1) for x in arrays.values()]).mul_(factor)
    _finish(distributed.all_reduce(flat, operation, async_op=True))
    parts = flat.split([x.numel() for x in arrays.values()])
    return {
        name: torch.empty_like(x).copy_(part.view(x.shape))
        for (name, x), part in zip(arrays.items(), parts, strict=True)
    }
