"""What samplers and per-example fits ask of a back end, as `ppl.calculus`.

Everything here is called inside a function that `Backend.compile` runs, apart from `staged`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from ppl_vae.backends.protocol import Array

T = TypeVar("T")
Move = Callable[[str, Array], Array]
"""Maps a parameter's name and unconstrained value to a new unconstrained value."""

# A constructor takes one of several equivalent parameters; the first is the one to move.
SYNONYMS = (("logits", "probs"), ("scale_tril", "covariance_matrix", "precision_matrix"))


class Classes(NamedTuple):
    """A finite support: 0 to number - 1, or the one-hot vectors of that length."""

    number: int
    one_hot: bool = False


class Warp(Protocol):
    """An invertible map of vectors, which may depend on a context vector."""

    def forward(self, x: Array, context: Array) -> Array: ...

    def inverse(self, y: Array, context: Array) -> tuple[Array, Array]:
        """x, and ln |det dx/dy|"""


class Calculus(Protocol):
    def staged(
        self, fn: Callable[..., T], programs: Any, device: Any, calls: int = 0
    ) -> Callable[..., T]:
        """A pure function of arrays, made cheap to call many times: at least `calls`, if known."""

    def repeat(self, times: Any, body: Callable[[Any, T], T], state: T) -> T:
        """`state = body(i, state)` for each i below `times`, which is a number from the host."""

    def gradient(self, fn: Callable[[T], tuple[Array, Any]], at: T) -> tuple[T, Any]:
        """The gradient of the first output of `fn`, and its second output."""

    def draw(self, distribution: Any) -> Array:
        """One draw, with a gradient only if the distribution is reparameterized."""

    def classes(self, base: Any) -> Classes | None: ...

    def is_real(self, base: Any) -> bool:
        """Whether the support is all of the real numbers."""

    def bijection(self, distribution: Any) -> Any:
        """The transform from unconstrained arrays to the support, or NotImplementedError."""

    def shifted(self, distribution: Any, move: Move) -> Any:
        """The base distribution with each parameter moved, for each unit on its own."""

    def flow(self, loc: Array, scale: Array, context: Array, warp: Warp) -> Any:
        """The distribution of loc + scale * warp(eps, context), for eps ~ N(0, I)."""


def arguments_of(base: Any) -> dict[str, Any]:
    """The keyword arguments that would construct a distribution again."""
    names = list(inspect.signature(type(base).__init__).parameters)[1:]
    for preferred, *others in SYNONYMS:
        if preferred in names:
            names = [name for name in names if name not in others]
    return {n: getattr(base, n) for n in names if n != "validate_args" and hasattr(base, n)}


def rebuilt(
    xp: Any, base: Any, units: tuple[int, ...], move: Move, transform_to: Callable[[Any], Any]
) -> Any:
    """`base` with batch shape `units`, and its continuous parameters moved."""
    arguments, moved = arguments_of(base), False
    for name, constraint in base.arg_constraints.items():
        if name in arguments and not constraint.is_discrete:
            value, transform = arguments[name], transform_to(constraint)
            value = value if hasattr(value, "ndim") else xp.asarray(float(value))
            shape = (*units, *value.shape[value.ndim - constraint.event_dim :])
            arguments[name] = transform(move(name, transform.inv(xp.broadcast_to(value, shape))))
            moved = True
    if not moved:
        raise NotImplementedError(f"{type(base).__name__} names no parameters to move")
    return type(base)(**arguments)


def innermost(constraint: Any) -> Any:
    """A constraint without the wrappers that only group its axes."""
    while type(constraint).__name__ in ("_IndependentConstraint", "MixtureSameFamilyConstraint"):
        constraint = constraint.base_constraint
    return constraint
