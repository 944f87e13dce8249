"""Counts of many lengths. Pyro scores each row at its own total, and draws all at one."""

from typing import Any

import torch
from torch import Tensor


def like(base: Any, observed: Tensor, mean: bool) -> Tensor:
    """A draw, or the mean, at the observed totals. Blank data stands for the declared total."""
    if isinstance(base, torch.distributions.Multinomial):
        probs = base.probs.expand(observed.shape)
    else:
        mixing = torch.distributions.Dirichlet(base.concentration.expand(observed.shape))
        probs = mixing.mean if mean else mixing.sample()
    total = observed.to(probs.dtype).sum(-1).nan_to_num(0, 0, 0).clamp_min(0)
    total = torch.where(total.any(), total, torch.zeros_like(total) + base.total_count)
    return total[..., None] * probs if mean else _draw(total, probs.detach())


def _draw(total: Tensor, probs: Tensor) -> Tensor:
    """Split each total between halves of the classes, so that no shape depends on it."""
    classes = probs.shape[-1]
    if classes == 1:
        return total[..., None] + torch.zeros_like(probs)
    pairs = torch.nn.functional.pad(probs, (0, classes % 2)).unflatten(-1, (-1, 2))
    both = _draw(total, pairs.sum(-1))
    first = torch.binomial(both, (pairs[..., 0] / pairs.sum(-1)).nan_to_num(0))
    return torch.stack([first, both - first], -1).flatten(-2)[..., :classes]
