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
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, x = ctx.saved_tensors
        by_x = gradient * logits if ctx.needs_input_grad[1] else None
        if torch.is_grad_enabled():  # for a second derivative
            return (x - torch.sigmoid(logits)) * gradient, by_x
        return torch.sigmoid(logits).sub_(x).mul_(-_compact(gradient)), by_x

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        return log_prob(*_mapped_first(inputs, axes)), 0


class RowSums(LogProb):
    """The sum of that over the last axis; see `site.summed_bernoulli`."""

    @staticmethod
    def forward(logits: Tensor, x: Tensor, group: int) -> Tensor:  # type: ignore[override]
        work = logits.clamp_min(0).addcmul_(x, logits, value=-1)
        far = work.sum(-1)
        near = work.copy_(logits).abs_().sigmoid_().unflatten(-1, (group, -1))
        return near.prod(-2).log_().sum(-1) - far

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *LogProb.backward(ctx, gradient[..., None]), None

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        logits, x = _mapped_first(inputs[:2], axes[:2])
        return row_sums(logits, x, inputs[2]), 0


def _mapped_first(inputs: tuple[Tensor, ...], axes: tuple[int | None, ...]) -> list[Tensor]:
    pairs = zip(inputs, axes, strict=True)
    return [x[None] if axis is None else x.movedim(axis, 0) for x, axis in pairs]


def _compact(x: Tensor) -> Tensor:
    """The gradient of a sum repeats each value; this keeps one."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def log_prob(logits: Tensor, x: Tensor) -> Tensor:
    return LogProb.apply(*torch.broadcast_tensors(logits, x.to(logits.dtype)))


def row_sums(logits: Tensor, x: Tensor, group: int) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # as after an autocast
    return RowSums.apply(*torch.broadcast_tensors(logits, x.to(logits.dtype)), group)
