"""Rewrites of a traced graph that leave its results unchanged, to the bit.

The graph holds the backward pass too, and runs on detached inputs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

aten = torch.ops.aten
# Each call of these makes memory that a kernel may write to without declaring it.
FRESH = {aten.clone, aten.empty, aten.empty_like, aten.new_empty, aten.native_batch_norm}
UNDECLARED_VIEWS = {
    aten._unsafe_view,
    aten.unsafe_chunk,
    aten.unsafe_split,
    aten.unsafe_split_with_sizes,
}
NEUTRAL = {aten.mul: 1, aten.div: 1, aten.pow: 1}
SHAPED_LIKE = {aten.ones_like, aten.zeros_like, aten.full_like, aten.new_ones, aten.new_zeros}
MOST_FOLDED_VALUES = 2**16


def _family(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def must_stay(node: Node) -> bool:
    return node.is_impure() or _is_random(node)


def _written(node: Node) -> list[Node]:
    schema = getattr(node.target, "_schema", None)
    return node.all_input_nodes if schema and schema.is_mutable else []


def _may_alias_input(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    if schema is None or _family(node) in UNDECLARED_VIEWS:
        return node.op == "call_function"
    return any(result.alias_info for result in schema.returns)


def is_view(node: Node) -> bool:
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def _sharing_memory(graph: Graph, some: list[Node]) -> set[Node]:
    owner: dict[Node, Node] = {}
    for node in graph.nodes:
        aliases = _may_alias_input(node) and node.all_input_nodes
        owner[node] = owner[node.all_input_nodes[0]] if aliases else node
    owners = {owner[node] for node in some}
    return {node for node in graph.nodes if owner[node] in owners}


def _changing(graph: Graph) -> set[Node]:
    return _sharing_memory(graph, [target for node in graph.nodes for target in _written(node)])


def _layout(node: Node) -> Any:
    x = node.meta.get("val")
    dense = isinstance(x, Tensor) and x.layout is torch.strided
    return (x.shape, x.stride(), x.storage_offset(), x.dtype) if dense else node


def _unchanged(node: Node) -> Node:
    """The earliest node that this one equals, as `x.T.T` and `x * 1` equal `x`."""
    if node.target is aten.detach.default:
        return node.all_input_nodes[0]
    neutral = _family(node) in NEUTRAL and node.args[1:] == (NEUTRAL[_family(node)],)
    if neutral and not node.kwargs and _layout(node) == _layout(node.all_input_nodes[0]):
        return node.all_input_nodes[0]
    earliest = source = node
    while is_view(source) and _family(source) not in (aten._conj, aten._neg_view):
        source = source.all_input_nodes[0]
        if _layout(source) == _layout(node):
            earliest = source
    # Where the input repeats its values by a stride of 0, the next one need not.
    repeats = earliest is not node and source.op == "placeholder" and 0 in _layout(source)[1]
    return node if repeats else earliest


def merge_repeats(module: GraphModule) -> GraphModule:
    """Compute equal pure nodes once, as when a model and a guide share a network."""
    graph, changing = module.graph, _changing(module.graph)
    first: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or not changing.isdisjoint((node, *node.all_input_nodes)):
            continue
        if _is_random(node) or _family(node) in FRESH:
            continue
        key = (node.target, repr(node.args), repr(node.kwargs))
        twin = first.setdefault(key, _unchanged(node))
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)
    graph.eliminate_dead_code(must_stay)
    module.recompile()
    return module


def fold_constants(module: GraphModule) -> GraphModule:
    """Compute once what depends on no input. A CUDA graph cannot copy a literal from the host."""
    graph = module.graph
    known: dict[Node, Tensor] = {}
    results = graph.output_node().all_input_nodes
    own = _changing(graph) | _sharing_memory(graph, results)
    for node in list(graph.nodes):
        if (value := _constant(module, node, known)) is None:
            continue
        # Memory that is written to, or handed to the caller, must be new on each call.
        if node in own and node.target is not aten._to_copy.default:
            continue
        module.register_buffer(f"_folded_{node.name}", value)
        with graph.inserting_before(node):
            folded = graph.get_attr(f"_folded_{node.name}")
        folded.meta["val"] = node.meta["val"]
        if node in own:
            node.target, node.args, node.kwargs = aten.clone.default, (folded,), {}
        else:
            known[folded] = value
            node.replace_all_uses_with(folded)
    graph.eliminate_dead_code(must_stay)
    module.recompile()
    return module


def comes_from_the_host(node: Node) -> bool:
    """Whether it brings in a value from the CPU that may differ on the next call."""
    held = node.op in ("placeholder", "get_attr") and not str(node.target).startswith("_folded_")
    return (held or _is_random(node)) and getattr(node.meta.get("val"), "is_cpu", False)


def _constant(module: GraphModule, node: Node, known: dict[Node, Tensor]) -> Tensor | None:
    source: Any = node.args[0] if node.args else None
    if node.target is aten.lift_fresh_copy.default and source.op == "get_attr":
        return getattr(module, source.target)
    value = node.meta.get("val")
    native = getattr(node.target, "namespace", None) == "aten" and _family(node) not in FRESH
    if not (native and isinstance(value, Tensor)) or must_stay(node):
        return None
    moved = is_view(node) or node.target is aten._to_copy.default
    if value.numel() > MOST_FOLDED_VALUES and not moved:
        return None
    if _family(node) in SHAPED_LIKE and isinstance(like := source.meta.get("val"), Tensor):
        known = {
            source: torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=like.device
            )
        }
    if not all(part in known for part in node.all_input_nodes):
        return None
    return node.target(*map_arg(node.args, known.get), **map_arg(node.kwargs, known.get))
