"""Rewrites of a traced graph that leave its results unchanged.

The graph holds the backward pass too, and runs on detached inputs.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

aten = torch.ops.aten
# Each call of these makes memory that a kernel may write to without declaring it.
FRESH = {aten.clone, aten.empty, aten.empty_like, aten.new_empty, aten.native_batch_norm}
VIEWS = (aten.view.default, aten._unsafe_view.default)
SMALLEST_ONEDNN_PRODUCT = 2**21


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _must_stay(node: Node) -> bool:
    return node.is_impure() or _is_random(node)


def _written(node: Node) -> list[Node]:
    schema = getattr(node.target, "_schema", None)
    return node.all_input_nodes if schema and schema.is_mutable else []


def _may_alias_input(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    if schema is None or node.target is aten._unsafe_view.default:
        return node.op == "call_function"
    return any(result.alias_info for result in schema.returns)


def merge_repeats(module: GraphModule) -> GraphModule:
    """Compute equal pure nodes once, as when a model and a guide share a network."""
    graph = module.graph
    memory: dict[Node, Node] = {}
    for node in graph.nodes:
        aliases = _may_alias_input(node) and node.all_input_nodes
        memory[node] = memory[node.all_input_nodes[0]] if aliases else node
    changing = {memory[target] for node in graph.nodes for target in _written(node)}
    first: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or any(
            memory[part] in changing for part in (node, *node.all_input_nodes)
        ):
            continue
        if node.target is aten.detach.default:
            twin = node.args[0]
        elif _is_random(node) or getattr(node.target, "overloadpacket", None) in FRESH:
            continue
        else:
            twin = first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)
    graph.eliminate_dead_code(_must_stay)
    module.recompile()
    return module


def fold_copies(module: GraphModule) -> GraphModule:
    """Move literal tensors to their device once: a CUDA graph cannot copy from the host."""
    literals: dict[Node, Tensor] = {}
    for node in list(module.graph.nodes):
        source: Any = node.args[0] if node.args else None
        if node.target is aten.lift_fresh_copy.default and source.op == "get_attr":
            literals[node] = getattr(module, source.target)
        elif node.target is aten._to_copy.default and source in literals:
            if any(map(_written, source.users)):
                continue
            literals[node] = node.target(literals[source], **node.kwargs)
            module.register_buffer(f"_folded_{node.name}", literals[node])
            with module.graph.inserting_before(node):
                folded = module.graph.get_attr(f"_folded_{node.name}")
            node.target, node.args, node.kwargs = aten.clone.default, (folded,), {}
    return module


def onednn_product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, then: str = "none"
) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, _dense(right).T, bias, then, [], "")


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def with_onednn(module: GraphModule) -> GraphModule:
    """Send large float32 products to oneDNN, which uses AVX-512 on CPUs where MKL does not."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return module
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, left, right = (part.meta["val"] for part in node.args)
        if (
            left.dtype == torch.float32
            and left.is_cpu
            and left.numel() * right.shape[1] >= SMALLEST_ONEDNN_PRODUCT
            and all(x.shape == right.shape[1:] and x.is_contiguous() for x in bias)
        ):
            node.target, node.args = onednn_product, (*node.args[-2:], *node.args[:-2])
            if not bias:
                _take_in_bias(node)
    graph.eliminate_dead_code(_must_stay)
    for node in graph.find_nodes(op="call_function", target=onednn_product):
        _take_in_tanh(node)
    graph.eliminate_dead_code(_must_stay)
    return GraphModule(module, graph)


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
    fits = value.shape == width == view.meta["val"].shape[-1:] and value.dtype == torch.float32
    if fits and bias.op == "placeholder" and value.is_contiguous():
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
