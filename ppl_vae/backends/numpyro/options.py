"""XLA's settings for a CPU. It renames them freely, so they hold only where they were measured."""

from typing import Any

import jax

WIDE = {"xla_cpu_prefer_vector_width": 512}
TRAINING = WIDE | {
    "xla_cpu_copy_insertion_use_region_analysis": True,  # update weights without copying them
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",  # products go to Eigen
}
HASTY = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def where_known(options: dict[str, Any], device: Any) -> dict[str, Any] | None:
    return options if device.platform == "cpu" and jax.__version_info__[:2] == (0, 10) else None
