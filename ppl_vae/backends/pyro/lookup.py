"""Reading entries of a table, as a Categorical's log-density does."""

from typing import Any

import torch
from torch import Tensor


class Take(torch.autograd.Function):
    """table[index] for a flat table.

    Under vmap the gradient of `gather` copies the table for each index, and that of indexing adds
    in a varying order.
    """

    @staticmethod
    def forward(table: Tensor, index: Tensor) -> Tensor:
        return torch.take(table, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.size = len(inputs[0])
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        return gradient.new_zeros(ctx.size).index_add(0, index.flatten(), gradient.flatten()), None

    @staticmethod
    def vmap(info: Any, axes: Any, table: Tensor, index: Tensor) -> tuple[Tensor, int]:
        index = index[None] if axes[1] is None else index.movedim(axes[1], 0)
        if axes[0] is None:
            return Take.apply(table, index), 0
        table = table.movedim(axes[0], 0)
        return pick(table[(slice(None), *[None] * (index.ndim - 1))], index), 0


def pick(table: Tensor, index: Tensor) -> Tensor:
    *batch, size = table.shape
    starts = torch.arange(0, table.numel(), size, device=table.device).reshape(batch)
    return Take.apply(table.reshape(-1), starts + index.long())
