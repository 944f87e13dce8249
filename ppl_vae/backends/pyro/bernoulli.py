"""The Bernoulli log-density, which is the largest elementwise cost of most steps."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus


class LogProb(torch.autograd.Function):
    """x logits - softplus(logits), in one new tensor each way. Under vmap torch's takes a dozen."""

    @staticmethod
    def forward(logits: Tensor, x: Tensor) -> Tensor:
        return softplus(logits).neg_().addcmul_(x, logits)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, x = ctx.saved_tensors
        by_x = gradient * logits if ctx.needs_input_grad[1] else None
        return torch.sigmoid(logits).sub_(x).mul_(-_compact(gradient)), by_x

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        pairs = zip(inputs, axes, strict=True)
        return log_prob(*(x[None] if axis is None else x.movedim(axis, 0) for x, axis in pairs)), 0


def _compact(x: Tensor) -> Tensor:
    """The gradient of a sum repeats each value; this keeps one."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def log_prob(logits: Tensor, x: Tensor) -> Tensor:
    return LogProb.apply(*torch.broadcast_tensors(logits, x.to(logits.dtype)))
