"""VAEs on 28 x 28 bits, written once for all contenders, which start from the same weights.

A `net` has `linear`, `conv`, `norm` and `act`, in torch or in jax, on channels-last arrays.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Normal = tuple[Any, Any]
Draw = Callable[[str, Normal, Normal | None], Any]
"""From a site's name, its prior and, given features of the data, its posterior, to its value."""
NORM_GROUPS = 8


def bits(rows: int, shape: tuple[int, ...] = (784,)) -> np.ndarray:
    """Examples with structure to learn, so that a wrong gradient shows in the loss."""
    rng, size = np.random.default_rng(0), math.prod(shape)
    waves = np.sin(np.arange(size) * rng.uniform(0, 0.5, (6, 1)) + rng.uniform(0, 6, (6, 1)))
    logits = 2 * rng.normal(size=(min(rows, 4096), 6)) @ waves - 3
    distinct = (rng.logistic(size=logits.shape) < logits).astype(np.float32)
    return np.resize(distinct, (rows, *shape))


def _start(shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Each layer's weight, as (outputs, ...), and its bias."""
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = rng.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[1:]))
        weights[name] = np.float32(values if len(shape) > 1 else np.ones(shape))
        weights[f"{name}_bias"] = np.zeros(shape[0], np.float32)
    return weights


def _normal(net: Any, x: Any) -> Normal:
    half = x.shape[-1] // 2
    return x[..., :half], net.act("exp", x[..., half:])


@dataclass(frozen=True)
class MLP:
    hidden: tuple[int, ...] = (400,)
    latent: int = 50
    activation: str = "softplus"
    event_dims = 1

    def __str__(self) -> str:
        return "-".join(map(str, (784, *self.hidden, self.latent)))

    def weights(self) -> dict[str, np.ndarray]:
        sides = {
            "encoder": (784, *self.hidden, 2 * self.latent),
            "decoder": (self.latent, *self.hidden[::-1], 784),
        }
        return _start(
            {
                f"{side}{index}": pair[::-1]
                for side, widths in sides.items()
                for index, pair in enumerate(itertools.pairwise(widths))
            }
        )

    def through(self, net: Any, side: str, x: Any) -> Any:
        for index in range(len(self.hidden)):
            x = net.act(self.activation, net.linear(f"{side}{index}", x))
        return net.linear(f"{side}{len(self.hidden)}", x)

    def features(self, net: Any, y: Any) -> Any:
        return self.through(net, "encoder", y)

    def descend(self, net: Any, features: Any, draw: Draw) -> Any:
        origin = net.zeros(self.latent)
        return draw("z", (origin, origin + 1), None if features is None else _normal(net, features))

    def logits(self, net: Any, z: Any) -> Any:
        return self.through(net, "decoder", z)


@dataclass(frozen=True)
class Ladder:
    """Top-down groups of 14 x 14 x 4 latents, with blocks of GroupNorm and two convolutions."""

    groups: int = 8
    channels: int = 64
    event_dims = 3

    def __str__(self) -> str:
        return f"a ladder of {self.groups} x {self.channels}"

    def weights(self) -> dict[str, np.ndarray]:
        wide = self.channels
        shapes = {"encoder": (wide, 3, 3, 1), "decoder": (4, 3, 3, wide)}
        for group in range(self.groups):
            for block in (f"encoder{group}", f"decoder{group}"):
                shapes |= {f"{block}_norm": (wide,)}
                shapes |= {f"{block}_{half}": (wide, 3, 3, wide) for half in "ab"}
            shapes |= {f"{side}{group}_head": (8, 3, 3, wide) for side in ("encoder", "decoder")}
            shapes[f"decoder{group}_take"] = (wide, 3, 3, 4)
        return _start(shapes)

    def block(self, net: Any, name: str, x: Any) -> Any:
        h = net.conv(f"{name}_a", net.act("silu", net.norm(f"{name}_norm", x)))
        return x + 0.1 * net.conv(f"{name}_b", net.act("silu", h))

    def features(self, net: Any, y: Any) -> list[Any]:
        features = [net.conv("encoder", y.reshape(-1, 28, 28, 1), 2)]
        for group in range(self.groups):
            features.append(self.block(net, f"encoder{group}", features[-1]))
        return features[:0:-1]

    def descend(self, net: Any, features: Any, draw: Draw) -> Any:
        state = net.zeros(1, 14, 14, self.channels)
        for group in range(self.groups):
            state = self.block(net, f"decoder{group}", state) if group else state
            prior = 0.1 * net.conv(f"decoder{group}_head", state)
            shift = features and 0.1 * net.conv(f"encoder{group}_head", state + features[group])
            z = draw(f"z{group}", _normal(net, prior), features and _normal(net, prior + shift))
            state = state + 0.3 * net.conv(f"decoder{group}_take", z)
        return state

    def logits(self, net: Any, state: Any) -> Any:
        patches = net.conv("decoder", self.block(net, "decoder0", state))
        return patches.reshape(-1, 14, 14, 2, 2).swapaxes(2, 3).reshape(-1, 784)


def programs(workload: Any, ppl: Any, dist: Any, net: Callable[[str], Any]) -> tuple[Any, Any]:
    """A plain model and guide. `ppl` is pyro or numpyro, and `net(side)` registers weights."""

    def sample(name: str, normal: Any) -> Any:
        return ppl.sample(name, dist.Normal(*normal).to_event(workload.event_dims))

    def model(y: Any) -> None:
        decoder = net("decoder")
        with ppl.plate("data", len(y)):
            top = workload.descend(decoder, None, lambda name, prior, _: sample(name, prior))
            ppl.sample("y", dist.Bernoulli(logits=workload.logits(decoder, top)).to_event(1), obs=y)

    def guide(y: Any) -> None:
        both = net("encoder" if isinstance(workload, MLP) else "")
        features = workload.features(both, y)
        with ppl.plate("data", len(y)):
            workload.descend(both, features, lambda name, _, posterior: sample(name, posterior))

    return model, guide


@dataclass(frozen=True)
class Task:
    workload: Any
    batch: int
    steps: int
    """Of an epoch."""
    epochs: int
    device: str
    lr: float = 1e-3

    def data(self) -> np.ndarray:
        return bits(self.batch * self.steps)

    def options(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "batch_size": self.batch, "lr": self.lr}
