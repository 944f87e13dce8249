"""The processes and devices that take each training step together."""

from collections.abc import Sequence

import numpy as np

from ppl_vae.backends.protocol import Arrays


class Team:
    """One process with one device. A back end's subclass joins more."""

    rank: int = 0
    size: int = 1
    """The number of processes."""
    devices: int = 1
    """The number of devices of each."""

    @property
    def replicas(self) -> int:
        return self.size * self.devices

    def pool(self, means: Arrays, maxima: Arrays) -> tuple[Arrays, Arrays]:
        """Inside a step: the mean of some arrays over the replicas, and the maximum of others."""
        return means, maxima

    def gather_bytes(self, content: np.ndarray) -> np.ndarray:
        return content[None]

    def broadcast_bytes(self, content: np.ndarray) -> np.ndarray:
        return content

    def gather(self, numbers: Sequence[float]) -> np.ndarray:
        """Each process's numbers, as (processes, numbers)."""
        content = self.gather_bytes(np.array(numbers, np.float64).view(np.uint8))
        return np.ascontiguousarray(content).view(np.float64)

    def any(self, flag: bool) -> bool:
        return bool(self.gather([flag]).any()) if self.size > 1 else flag

    def broadcast(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The first process's arrays."""
        parts = [np.frombuffer(x.tobytes(), np.uint8) for x in arrays.values()]
        content = self.broadcast_bytes(np.concatenate(parts))
        parts = np.split(content, np.cumsum([len(part) for part in parts])[:-1])
        return {
            name: part.copy().view(x.dtype).reshape(x.shape)
            for (name, x), part in zip(arrays.items(), parts, strict=True)
        }
