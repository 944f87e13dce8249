"""Network arithmetic in torch; see `kernels.Kernels`."""

import contextlib

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ppl_vae.backends.pyro import lookup, onednn
from ppl_vae.backends.pyro.transforms import under_vmap

pick = lookup.pick
ACTIVATIONS = {
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "tanh": torch.tanh,
}


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _spares_mkl(x, weight):
        return exact_linear(x, weight, bias)
    return functional.linear(x, weight.T, bias)


def _spares_mkl(x: Tensor, weight: Tensor) -> bool:
    """Samplers and encoders are not traced, so their products go to oneDNN here."""
    plain = (
        not (torch.is_grad_enabled() or under_vmap()) and x.dtype == weight.dtype == torch.float32
    )
    return plain and onednn.is_faster(x, weight)


def exact_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows, fast = x.reshape(-1, x.shape[-1]), _spares_mkl(x, weight)
    out = onednn.onednn_product(rows, weight, bias) if fast else torch.addmm(bias, rows, weight)
    return out.reshape(*x.shape[:-1], -1)


def conv(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    return _convolved(x, weight.permute(0, 3, 1, 2), bias, stride, 1)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor, stride: int, groups: int) -> Tensor:
    images = x.reshape(-1, *x.shape[-3:]).permute(0, 3, 1, 2)
    padding = (weight.shape[2] // 2, weight.shape[3] // 2)
    out = functional.conv2d(images, weight, bias, stride, padding, 1, groups).permute(0, 2, 3, 1)
    return out.reshape(*x.shape[:-3], *out.shape[1:])


def activation(name: str, x: Tensor) -> Tensor:
    return ACTIVATIONS[name](x)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _convolved(x, weight[:, None], bias, 1, len(weight))


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, gain.shape, gain, bias)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    # The fused kernels cannot be mapped.
    with sdpa_kernel(SDPBackend.MATH) if under_vmap() else contextlib.nullcontext():
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def embed(table: Tensor, index: Tensor) -> Tensor:
    return functional.embedding(index.long(), table)


def sum_by(index: Tensor, rows: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, index, rows)


def written(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    return cache.index_copy_(-2, position[None], new)


def log_softmax(x: Tensor) -> Tensor:
    return functional.log_softmax(x, -1)


def total_norm(arrays: list[Tensor]) -> Tensor:
    return torch.nn.utils.get_total_norm(arrays, foreach=True)


def scaled(arrays: list[Tensor], factor: Tensor) -> list[Tensor]:
    return torch._foreach_mul(arrays, factor)


def moved(starts: list[Tensor], ends: list[Tensor], share: Tensor) -> list[Tensor]:
    return torch._foreach_add(starts, scaled(torch._foreach_sub(ends, starts), share))
