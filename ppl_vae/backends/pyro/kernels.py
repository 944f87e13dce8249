"""Network arithmetic in torch; see `protocol.Kernels`."""

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS = {
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "tanh": torch.tanh,
}


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x, weight.T, bias)


def conv(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    images = x.reshape(-1, *x.shape[-3:]).permute(0, 3, 1, 2)
    padding = (weight.shape[1] // 2, weight.shape[2] // 2)
    out = functional.conv2d(images, weight.permute(0, 3, 1, 2), bias, stride, padding)
    out = out.permute(0, 2, 3, 1)
    return out.reshape(*x.shape[:-3], *out.shape[1:])


def activation(name: str, x: Tensor) -> Tensor:
    return ACTIVATIONS[name](x)
