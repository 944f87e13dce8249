"""Compiling a traced graph by inductor, where a job is long enough to repay that."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ppl_vae.backends.pyro.graph import is_view
from ppl_vae.backends.pyro.onednn import onednn_product, onednn_tanh, turned_product

# Fixed estimates for a GPU, so that a run never depends on a clock.
SAVED_A_KERNEL, SAVED_A_VALUE = 1.5e-6, 2e-12
SECONDS_TO_START, SECONDS_A_KERNEL = 8.0, 0.04


def repays(module: GraphModule, device: torch.device, calls: float) -> bool:
    """Never on a CPU, where inductor's kernels are slower about as often as faster."""
    results = [
        node.meta.get("val")
        for node in module.graph.nodes
        if node.op == "call_function" and not (is_view(node) or node.target is operator.getitem)
    ]
    values = sum(x.numel() for x in results if isinstance(x, Tensor))
    saved = calls * (len(results) * SAVED_A_KERNEL + values * SAVED_A_VALUE)
    return device.type == "cuda" and saved > SECONDS_TO_START + len(results) * SECONDS_A_KERNEL


# Inductor takes oneDNN's own operator only with constant weights.
_library = torch.library.Library("ppl_vae", "DEF")
_library.define('product(Tensor left, Tensor right, Tensor? bias=None, str then="none") -> Tensor')
_library.define("turned(Tensor left, Tensor right) -> Tensor")
for _name, _product in (("product", onednn_product), ("turned", turned_product)):
    _library.impl(_name, _product, "CPU")
    _library.impl(_name, lambda left, right, *_, **__: left @ right, "Meta")
_COMPILED_AS = {
    onednn_product: torch.ops.ppl_vae.product.default,
    turned_product: torch.ops.ppl_vae.turned.default,
    onednn_tanh: torch.ops.aten.tanh.default,
}


def fused(module: GraphModule) -> Callable[..., Any]:
    """It draws the same noise as the graph does, so that the two can be compared."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        node.target = _COMPILED_AS.get(node.target, node.target)
    options = {"fallback_random": True}
    return torch.compile(GraphModule(module, graph), fullgraph=True, dynamic=False, options=options)
