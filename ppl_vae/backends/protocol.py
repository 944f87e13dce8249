"""Everything that the rest of the library may ask of a back end.

Randomness is ambient: `compile` and `engine` seed it, and code inside them handles no keys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from ppl_vae.backends.calculus import Calculus
    from ppl_vae.backends.density import Density
    from ppl_vae.backends.kernels import Kernels
    from ppl_vae.backends.site import Site, Trace
    from ppl_vae.backends.team import Team

Array = Any
Arrays = dict[str, Array]
Batch = tuple[Array, ...]
Program = Callable[..., Any]
Origin = Literal["family", "user", "script"]
"""Whose weights a store holds: fresh ones; a user's, as stock SVI may have trained them; or those
that a user's running script still keeps."""


@dataclass(frozen=True)
class Intervention:
    """How one run departs from the program as written."""

    given: Mapping[str, Array] = field(default_factory=dict)
    """Values of latent sites and of subsample indices."""
    free: bool = False
    """Draw the observed sites instead of reading them."""
    choose: Callable[[str, Any], Array | None] | None = None
    """Maps a site's name and distribution to its value, or to None for a draw."""
    score: bool = True
    """Compute the log-densities."""
    detach: bool = False
    """Let no gradient pass through a draw."""
    kept: Mapping[str, Array] = field(default_factory=dict)
    """For some given latents, the entries that stay as given. The others are drawn anew."""


class Store(Protocol):
    """The weights and running buffers of one model and guide, as flat named arrays.

    Weights are unconstrained. `params` is the back end's own view: constrained, a site a name.
    """

    device: Any
    float_dtype: Any

    def place(self, array: Any, compact: bool = False) -> Array:
        """An array on the weights' device. Floats take their precision, or if `compact` no more."""

    @property
    def weights(self) -> Arrays:
        """What training changes."""

    @property
    def buffers(self) -> Arrays:
        """What a training run updates without a gradient, such as BatchNorm's statistics."""

    @property
    def constants(self) -> Arrays:
        """Frozen weights."""

    @property
    def untouched(self) -> bool:
        """Whether the weights are known to be at their initial values."""

    def discover(self, run_all: Callable[..., list[Trace]], seed: int) -> None:
        """Find and initialize everything that the programs use while `run_all(score)` runs them."""

    def run(
        self,
        program: Callable[[], Any],
        weights: Arrays,
        buffers: Arrays,
        training: bool,
        how: Intervention,
    ) -> Trace:
        """Run a program on these weights and buffers, leaving the stored ones as they are."""

    def expose(self, program: Program) -> Program:
        """The program on the stored weights, for the back end's stock handlers and SVI."""

    def stock_loss(
        self,
        elbo: Any,
        model: Callable[[], Any],
        guide: Callable[[], Any],
        weights: Arrays,
        buffers: Arrays,
        weighting: Weighting,
    ) -> Array:
        """The differentiable loss of one of the back end's own ELBO objects."""

    def assign(self, arrays: Arrays) -> None:
        """Overwrite weights, buffers or constants, by name."""

    def params(self) -> dict[str, Any]: ...

    def set_params(self, params: Mapping[str, Any], complete: bool) -> None: ...

    # For a script's store.
    @property
    def stale(self) -> bool:
        """Whether the script has replaced the weights that were discovered."""

    def follow(self, array: Array | None) -> None:
        """Work on the device of one of the script's arrays."""

    def take(self, params: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        """The script's weights and buffers."""

    def hand_back(self, trained: Iterable[str], buffers: Arrays) -> dict[str, Any]:
        """Tell the script's SVI what to train, and give it the new buffers."""

    def move(self, device: str | None) -> None:
        """Move to a device; None picks the GPU where there is one."""


class Weighting(NamedTuple):
    """The data plate's names, and the relative weight of the sites outside it."""

    plate: frozenset[str]
    outside: float


class State(NamedTuple):
    """All that one training step hands to the next. Noise follows from `seed` and `counter`."""

    weights: Arrays
    buffers: Arrays
    optimizer: Any
    averages: Arrays
    counter: Array
    seed: int


class Plan(NamedTuple):
    """The inputs of consecutive steps, each with the step as its first axis."""

    rows: np.ndarray
    row_mask: np.ndarray
    rates: np.ndarray

    def cut(self, start: int, stop: int) -> Plan:
        return Plan(*(array[start:stop] for array in self))


class Exported(NamedTuple):
    """An optimizer's state, with no code in it."""

    form: Any
    """JSON that says where the arrays belong."""
    arrays: list[np.ndarray]


class Optimizer(Protocol):
    def init(self, weights: Arrays) -> Any: ...

    def update(
        self, weights: Arrays, gradients: Arrays, state: Any, rate: Array, active: Array | None
    ) -> tuple[Arrays, Any]:
        """One update; where `active` is false, weights and state stay as they are."""

    def export(self, state: Any) -> Exported: ...

    def revive(self, fresh: Any, exported: Exported) -> Any:
        """The state that was exported, given one from `init`. It may disturb the weights."""


Loss = Callable[..., tuple[Array, Any]]
"""(weights, buffers, batch, row_mask, counter) -> (loss, further outputs)"""
Gradient = Callable[..., tuple[Arrays, Any]]
"""The same inputs -> (gradients, further outputs)"""
Step = Callable[[State, Batch, Array, Array], tuple[State, Arrays]]
"""(state, batch, row_mask, rates) -> (state, metrics)"""


class Effort(NamedTuple):
    """How much to spend on compiling a step. `fast` and `fuse` are `fit`'s."""

    fast: bool
    fuse: bool | None
    calls: int
    """How often the whole run takes a gradient."""
    last_step: int


class Engine(Protocol):
    """Runs many steps as fast as the back end can, on data that stays on the device."""

    chunk: int
    """The most steps that one `run` takes."""

    @property
    def state(self) -> State: ...

    def load(self, data: Batch) -> None:
        """Set the arrays that plans take their rows from. Their shapes never change."""

    @property
    def mode(self) -> str: ...

    def run(self, plan: Plan, tick: Callable[[int], object]) -> dict[str, np.ndarray]:
        """Take the planned steps, calling `tick(steps done)` now and then; return metrics."""

    def skip(self) -> None:
        """Count a step without taking it."""

    def snapshot(self) -> Any: ...

    def restore(self, snapshot: Any) -> None: ...


class Usage(NamedTuple):
    """What a function's outputs depend on."""

    weights: frozenset[str]
    noise: bool


class StockELBO(NamedTuple):
    """What `fit` needs to know about one of a back end's own ELBO objects."""

    lineage: tuple[str, ...]
    """The names of its class and of that class's bases."""
    particles: int
    has_score_term: bool
    plain: bool
    """Whether it is exactly Trace_ELBO's estimator."""


class Backend(Protocol):
    name: str
    xp: Any
    """The array API namespace."""
    dist: Any
    """The distributions module. Pass `logits=` and `probs=` by keyword."""
    nn: Kernels
    calculus: Calculus

    # Statements of a program.
    def sample(
        self, name: str, fn: Any, obs: Array | None = None, infer: dict[str, Any] | None = None
    ) -> Array: ...

    def plate(self, name: str, size: int, dim: int | None = None) -> Any: ...

    def param(self, name: str, init: np.ndarray) -> Array: ...

    def module(self, name: str, net: Any) -> Any:
        """Register a `nets.Layer` or one of the back end's own modules; return it to call."""

    def factor(self, name: str, log_factor: Array) -> None: ...

    def penalty(self, name: str, cost: Array, in_guide: bool = False) -> None:
        """A term that is added to the loss, and reaches no reported score."""

    def divergence(self, name: str, kl: Array) -> None:
        """In a model, the KL term of a latent that has been integrated out."""

    def state(self, name: str, init: dict[str, np.ndarray]) -> Arrays:
        """Running state, saved with the weights. In training, assign to its entries."""

    def record(self, name: str, value: Array) -> None:
        """In a guide, a number for `history.records`."""

    def deterministic(self, name: str, value: Array) -> Array: ...

    def mask(self, mask: Array) -> Any: ...

    # Arrays and distributions.
    def asarray(self, array: Any, device: Any) -> Array: ...

    def to_numpy(self, tree: Any) -> Any: ...

    def describe(self, device: Any) -> str: ...

    def stop_gradient(self, x: Array) -> Array: ...

    def lgamma(self, x: Array) -> Array: ...

    def uniform(self, like: Array) -> Array: ...

    def normal(self, like: Array) -> Array: ...

    def distribution(self, density: Density) -> Any: ...

    def rescore(self, site: Site, value: Array) -> Site:
        """The same site at another value."""

    def closed_form_kl(self, q: Any, p: Any) -> Array | None: ...

    def point_estimate(self, distribution: Any) -> Array:
        """The mean of a distribution, or the likeliest class of a categorical one."""

    # Transformations.
    def vectorize(self, fn: Callable[[Any], Any], inputs: Any, count: int, noise: str) -> Any:
        """Map `fn` over the first axis of `inputs`, with "different" or the "same" noise."""

    def in_bf16(self) -> AbstractContextManager[Any]:
        """In the block, network layers multiply in bfloat16, and hand back float32."""

    def in_tf32(self) -> AbstractContextManager[Any]:
        """In the block, a GPU may round products as it does in training. No score belongs there."""

    def loop(self, times: int, body: Callable[[Array, Any], Any], state: Any) -> Any:
        """`state = body(i, state)` for each i below `times`; `body` holds no program statement."""

    def scan(self, body: Callable[[Any, Batch], Any], carry: Any, inputs: Batch) -> Any:
        """`carry, outputs = body(carry, slice)` along the first axis; gives the outputs' means."""

    def compile(
        self, fn: Callable[..., Any], device: Any, hasty: bool = False
    ) -> Callable[..., Any]:
        """Return `call(seed, *arrays)`, which runs `fn` at full precision, with no gradient.

        `hasty` code is quick to compile, and may be slow to run.
        """

    def sketch(self, fn: Callable[..., Any], device: Any, *arrays: Any) -> Any:
        """Call `fn` for shapes alone: arrays in the result may hold no values."""

    def usage(self, fn: Callable[..., Any], device: Any, weights: Arrays, *arrays: Any) -> Usage:
        """What the result of `fn(weights, *arrays)` depends on."""

    # Inside a user's own script.
    def concrete(self, array: Array) -> np.ndarray | None:
        """An array's values, unless the script is being compiled."""

    def script_seed(self) -> int: ...

    def outside_trace(self) -> AbstractContextManager[Any]:
        """Compute now, even if the script is being compiled."""

    def in_script(self, key: Any) -> AbstractContextManager[Any]:
        """The script's own noise, and no validation."""

    # Training.
    def store(self, programs: tuple[Program, ...], origin: Origin) -> Store: ...

    def optimizer(self, native: Any) -> Optimizer:
        """Wrap one of the back end's own optimizers, or for None give Adam."""

    def engine(
        self,
        loss: Loss,
        make_step: Callable[[Gradient], Step],
        state: State,
        programs: tuple[Program, ...],
        effort: Effort,
        team: Team,
        rows: int,
    ) -> Engine:
        """`loss` takes `rows` rows at a time."""

    def join(self, store: Store, device: str | None, processes: bool) -> Team:
        """Move the store to this process's device, and join the others that train with it."""

    def memory(self, device: Any) -> int | None:
        """The free bytes of an accelerator; None for a CPU."""

    def stock_elbo(self, candidate: Any) -> StockELBO | None: ...
