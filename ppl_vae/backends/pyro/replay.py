"""Recording a function's GPU kernels once, and launching them all by one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WARM_UP = 3


class Replayed:
    """`fn` as a CUDA graph that reads the tensors `held`. Each call overwrites the last result.

    Capturing runs `fn` a few times, and raises RuntimeError if a kernel reads the host.
    """

    def __init__(self, fn: Callable[..., Any], held: list[Tensor]) -> None:
        self.held, self.graph = held, torch.cuda.CUDAGraph()
        with torch.cuda.device(held[0].device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries must set themselves up before a capture
                for _ in range(WARM_UP):
                    fn(*held)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self.graph):
                self.result = fn(*held)

    def __call__(self, *inputs: Tensor) -> Any:
        for held, new in zip(self.held, inputs, strict=True):
            if held.data_ptr() != new.data_ptr():
                held.copy_(new)
        self.graph.replay()
        return self.result
