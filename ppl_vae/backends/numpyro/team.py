"""Devices and processes joined by jax's sharding; see `team.Team`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ppl_vae.backends.protocol import Arrays, Plan
from ppl_vae.backends.team import Team

AXIS = "replica"
SAME, OWN = PartitionSpec(), PartitionSpec(AXIS)
PLAN: Any = Plan(PartitionSpec(None, AXIS), PartitionSpec(None, AXIS), SAME)


def join(store: Any, device: str | None, processes: bool) -> Team:
    store.move(None if device == "all" else device)
    if processes and jax.process_count() > 1:
        return Sharded(jax.devices(store.device.platform))
    devices = jax.local_devices(backend=store.device.platform)
    return Sharded(devices) if device == "all" and len(devices) > 1 else Team()


class Sharded(Team):
    def __init__(self, devices: list[Any]) -> None:
        self.mesh = Mesh(np.array(sorted(devices, key=lambda x: (x.process_index, x.id))), (AXIS,))
        self.devices = len(self.mesh.local_devices)
        self.size = len(devices) // self.devices
        self.rank = jax.process_index() if self.size > 1 else 0

    def pool(self, means: Arrays, maxima: Arrays) -> tuple[Arrays, Arrays]:
        # One message: collectives that run side by side can wait for each other forever on gloo.
        flat, unravel = ravel_pytree(means)
        flat = jax.lax.pmean(flat, AXIS)
        pooled = {}
        for name, x in maxima.items():
            flat, x = jax.lax.optimization_barrier((flat, x))
            flat, pooled[name] = jax.lax.optimization_barrier((flat, jax.lax.pmax(x, AXIS)))
        return unravel(flat), pooled

    def gather_bytes(self, content: np.ndarray) -> np.ndarray:
        return multihost_utils.process_allgather(content) if self.size > 1 else content[None]

    def broadcast_bytes(self, content: np.ndarray) -> np.ndarray:
        return np.asarray(multihost_utils.broadcast_one_to_all(content), np.uint8)

    def on_each(self, steps: Callable[..., Any]) -> Callable[..., Any]:
        """`steps(state, data, plan, start, stop)`, with each replica's own data and rows."""
        specs = (SAME, OWN, PLAN, SAME, SAME)
        return jax.shard_map(steps, mesh=self.mesh, in_specs=specs, out_specs=SAME, check_vma=False)

    def copied(self, tree: Any, spec: PartitionSpec) -> Any:
        """A whole copy of each array on each of this process's devices."""

        def one(array: Any) -> Any:
            copies = [jax.device_put(array, device) for device in self.mesh.local_devices]
            shape = np.shape(array)
            shape = (self.replicas * shape[0], *shape[1:]) if spec == OWN else shape
            sharding = NamedSharding(self.mesh, spec)
            return jax.make_array_from_single_device_arrays(shape, sharding, copies)

        return jax.tree.map(one, tree)

    def split(self, plan: Plan) -> Plan:
        rows, row_mask = (
            jax.make_array_from_process_local_data(NamedSharding(self.mesh, PLAN.rows), x)
            for x in (plan.rows.astype(np.int32), plan.row_mask)
        )
        return Plan(rows, row_mask, self.copied(plan.rates, SAME))
