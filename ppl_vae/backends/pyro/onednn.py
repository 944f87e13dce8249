"""Sending a traced graph's matrix products to oneDNN. Only their rounding changes."""

import copy

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ppl_vae.backends.pyro.graph import must_stay

aten = torch.ops.aten
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
VIEWS = (aten.view.default, aten._unsafe_view.default)
SMALLEST_ONEDNN_PRODUCT = 2**21
SMALLEST_TANH = 2**15


def onednn_product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, then: str = "none"
) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, _dense(right).T, bias, then, [], "")


def turned_product(left: Tensor, right: Tensor) -> Tensor:
    """(right' left')', for a weight's gradient over many draws."""
    return onednn_product(right.T, left.T).T.contiguous()


def _copies_less_turned(left: Tensor, right: Tensor) -> bool:
    """oneDNN copies a transposed matrix on the left, and takes one on the right as it is."""
    return left.T.is_contiguous() and right.numel() + len(left) * right.shape[1] < left.numel()


def onednn_tanh(x: Tensor) -> Tensor:
    return x.reshape(-1).to_mkldnn().tanh_().to_dense().view(x.shape)


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def with_onednn(module: GraphModule) -> GraphModule:
    """oneDNN uses AVX-512 on CPUs where MKL does not, and can add a bias and a tanh on the way."""
    if not AVX512:
        return module
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, left, right = (part.meta["val"] for part in node.args)
        if not is_faster(left, right):
            continue
        if not bias and _copies_less_turned(left, right):
            node.target = turned_product
        elif all(x.shape == right.shape[1:] and x.is_contiguous() for x in bias):
            node.target, node.args = onednn_product, (*node.args[-2:], *node.args[:-2])
            if not bias:
                _take_in_bias(node)
    graph.eliminate_dead_code(must_stay)
    for node in graph.find_nodes(op="call_function", target=onednn_product):
        _take_in_tanh(node)
    graph.eliminate_dead_code(must_stay)
    for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
        x = node.meta["val"]
        if (
            x.is_cpu
            and x.dtype == torch.float32
            and x.numel() >= SMALLEST_TANH
            and x.is_contiguous()
        ):
            node.target = onednn_tanh
    return GraphModule(module, graph)


def is_faster(left: Tensor, right: Tensor) -> bool:
    if not (AVX512 and left.is_cpu) or left.numel() * right.shape[1] < SMALLEST_ONEDNN_PRODUCT:
        return False
    # torch's bfloat16 products are oneDNN's already, and spare a transposed matrix its copy.
    if left.dtype == torch.bfloat16:
        return left.is_contiguous() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return left.dtype == torch.float32


def _take_in_bias(product: Node) -> None:
    """Under vmap, a linear layer comes apart into a product, a view and a sum."""
    view = next(iter(product.users), product)
    if len(product.users) != 1 or view.target not in VIEWS or len(view.users) != 1:
        return
    add, width = next(iter(view.users)), product.meta["val"].shape[1:]
    others = [node for node in add.all_input_nodes if node is not view]
    if add.target is not aten.add.Tensor or add.kwargs or len(others) != 1:
        return
    bias, value = others[0], others[0].meta["val"]
    if bias.target in (aten.mul.Tensor, aten.mul.Scalar) and bias.args[1] == 1:  # addmm's beta
        bias = bias.args[0]
    fits = (
        value.shape == width == view.meta["val"].shape[-1:]
        and value.dtype == view.meta["val"].dtype
    )
    steady = bias.op == "placeholder" or (bias.target is aten._to_copy.default and bias < product)
    if fits and steady and value.is_contiguous():
        product.args = (*product.args, bias)
        add.replace_all_uses_with(view)


def _take_in_tanh(product: Node) -> None:
    """MKL's tanh takes ten times as long as oneDNN's on those CPUs."""
    last = product
    while len(last.users) == 1 and next(iter(last.users)).target in VIEWS:
        last = next(iter(last.users))
    if [user.target for user in last.users] == [aten.tanh.default]:
        product.kwargs = {"then": "tanh"}
        next(iter(last.users)).replace_all_uses_with(last)
