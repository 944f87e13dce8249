"""Recording a function's GPU kernels once, and launching them all by one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

WARM_UP = 3


@contextmanager
def on_stream_of(tensor: Tensor) -> Iterator[None]:
    """It also puts the stream back after a failed capture, as `torch.cuda.graph` does not."""
    with torch.cuda.device(tensor.device), torch.cuda.stream(torch.cuda.current_stream()):
        yield


class Replayed:
    """`fn` as a CUDA graph that reads the tensors `held`. Each call overwrites the last result.

    Capturing runs `fn` a few times, and raises RuntimeError if a kernel reads the host.
    """

    def __init__(self, fn: Callable[..., Any], held: list[Tensor]) -> None:
        self.held, self.graph = held, torch.cuda.CUDAGraph()
        with on_stream_of(held[0]):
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
