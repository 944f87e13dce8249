"""Network layers in bfloat16; see `Backend.in_bf16`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ppl_vae.backends.reachable import switched

LAYERS = {
    functional.linear,
    functional.conv1d,
    functional.conv2d,
    functional.conv3d,
    functional.conv_transpose1d,
    functional.conv_transpose2d,
    functional.conv_transpose3d,
    functional.scaled_dot_product_attention,
}


class InBF16(TorchFunctionMode):
    """Each layer hands back float32. Under autocast, draws and densities would be bfloat16 too."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in LAYERS or not args or args[0].dtype != torch.float32:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, _lowered, (args, kwargs or {}))
        return func(*args, **kwargs).float()


def in_tf32() -> AbstractContextManager[None]:
    flags = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
    return switched([(flag, "fp32_precision", "tf32") for flag in flags], setattr)


def _lowered(x: Tensor) -> Tensor:
    return x.bfloat16() if x.is_floating_point() else x
