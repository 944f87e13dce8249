"""The Python objects that a program can see: its closure, its globals and their attributes.

A trace freezes their values and skips their side effects, so compiled code must watch them.
"""

import functools
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

LIBRARIES = sys.stdlib_module_names | {
    "equinox", "flax", "jax", "jaxlib", "numpy", "numpyro", "optax", "pandas", "ppl_vae", "pyro",
    "scipy", "torch",
}  # fmt: skip
OPAQUE = ("ppl_vae.core", "ppl_vae.backends", "logging", "pandas", "_pytest", "flax.linen")
SCALARS = (bool, int, float, str, type(None), np.generic)
NO_TABLE = (types.FunctionType, type, np.ndarray, np.random.Generator)
MOST_OBJECTS = 200_000
MOST_ITEMS = 1_000
SAMPLED_ITEMS = 64


def _from_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


def _is_array(thing: object) -> bool:
    return hasattr(type(thing), "__dlpack__")


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _seen_by_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents
    if _from_library(function.__globals__.get("__name__")):
        return
    yield f"{function.__name__}.defaults", function.__defaults__
    names = dict.fromkeys(_global_names(function.__code__))
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, types.ModuleType):
            if not _from_library(value.__name__):
                yield from ((f"{name}.{key}", vars(value).get(key)) for key in names)
        elif value is not None:
            yield name, value


def _children(path: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, types.FunctionType):
        yield from _seen_by_function(thing)
    elif isinstance(thing, types.MethodType):
        yield from (("self", thing.__self__), (path, thing.__func__))
    elif isinstance(thing, functools.partial):
        yield from ((path, part) for part in (thing.func, thing.args, thing.keywords))
    elif isinstance(thing, property | staticmethod | classmethod):
        yield path, thing.fget if isinstance(thing, property) else thing.__func__
    elif isinstance(thing, dict | list | tuple | deque | set):
        if len(thing) <= MOST_ITEMS:
            items = thing.items() if isinstance(thing, dict) else enumerate(thing)
            yield from ((f"{path}.{key}", value) for key, value in items)
    elif isinstance(thing, type):
        if not _from_library(thing.__module__):
            yield from ((f"{thing.__name__}.{k}", v) for k, v in vars(thing).items())
            yield from ((base.__name__, base) for base in thing.__bases__)
    elif not (isinstance(thing, types.ModuleType) or type(thing).__module__.startswith(OPAQUE)):
        yield f"{path}.__class__", type(thing)
        yield from ((f"{path}.{k}", v) for k, v in getattr(thing, "__dict__", {}).items())
        yield from ((f"{path}.{key}", getattr(thing, key, None)) for key in _slots(thing.__class__))


@functools.lru_cache(1024)
def _slots(cls: type) -> list[str]:
    own = (base for base in cls.__mro__ if not _from_library(base.__module__))
    members = (member for base in own for member in vars(base).items())
    return [key for key, x in members if isinstance(x, types.MemberDescriptorType)]


def reachable(programs: Iterable[Any], stop_at: type | tuple[()] = ()) -> Iterator[tuple[str, Any]]:
    """Yield (dotted path, object), nearest first."""
    queue = deque(("program", program) for program in programs)
    seen: dict[int, Any] = {}
    while queue and len(seen) < MOST_OBJECTS:
        path, thing = queue.popleft()
        if isinstance(thing, SCALARS):
            yield path, thing
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            yield path, thing
            if not (_is_array(thing) or isinstance(thing, stop_at)):
                queue.extend(_children(path, thing))


def python_state(programs: Iterable[Any], arrays: bool) -> list[tuple[str, object]]:
    """A comparable summary of every reachable number, list length and random generator."""
    state: list[tuple[str, object]] = []
    for path, thing in reachable(programs):
        if isinstance(thing, SCALARS):
            state.append((path, repr(thing)))
        elif isinstance(thing, list | deque):
            state.append((path, len(thing)))
        elif isinstance(thing, np.random.Generator):
            state.append((path, repr(thing.bit_generator.state)))
        elif isinstance(thing, np.ndarray) and thing.size <= MOST_ITEMS:
            state.append((path, thing.tobytes()))
        elif arrays and isinstance(thing, np.ndarray):
            sample = thing.flat[:: thing.size // SAMPLED_ITEMS + 1]
            state.append((path, (id(thing), sample.tobytes())))
        elif arrays and _is_array(thing):
            state.append((path, id(thing)))
    return state


class Watch:
    """Tells whether `python_state` has changed, at a small part of its cost while it has not."""

    def __init__(self, programs: Iterable[Any]) -> None:
        self.programs = tuple(programs)
        self.state = python_state(self.programs, arrays=True)
        self.note()

    def note(self) -> None:
        things = [thing for _, thing in reachable(self.programs)]
        self.tables = [table for thing in things if (table := _table(thing)) is not None]
        self.others = [x for x in things if isinstance(x, NO_TABLE) or _slots(x.__class__)]
        self.contents, self.values = self.read()

    def read(self) -> tuple[list[Any], list[Any]]:
        contents = list(itertools.chain.from_iterable(self.tables))
        values: list[Any] = list(map(len, self.tables))
        for thing in self.others:
            if isinstance(thing, np.ndarray | np.random.Generator):
                values += python_state([thing], arrays=True)
            else:
                contents += (child for _, child in _children("", thing))
        return contents, values

    def change(self) -> str | None:
        """The name of something that differs from when the watch began."""
        contents, values = self.read()
        same = len(contents) == len(self.contents) and values == self.values
        if same and all(map(operator.is_, contents, self.contents)):
            return None
        for old, new in itertools.zip_longest(self.state, python_state(self.programs, arrays=True)):
            if old != new:
                return (old or new)[0]
        before = self.contents
        self.note()
        # A module or a function may have been swapped for one with the same settings.
        callables = ([x for x in held if callable(x)] for held in (before, self.contents))
        return None if operator.eq(*(list(map(id, x)) for x in callables)) else "a function"


def _table(thing: Any) -> Collection[Any] | None:
    """A live view of what an object holds."""
    if isinstance(thing, dict | list | deque | set):
        view = thing.values() if isinstance(thing, dict) else thing
        return view if len(thing) <= MOST_ITEMS else None
    hidden = isinstance(thing, (*NO_TABLE, types.ModuleType, types.MethodType)) or _is_array(thing)
    if hidden or type(thing).__module__.startswith(OPAQUE) or not hasattr(thing, "__dict__"):
        return None
    return vars(thing).values()


@contextmanager
def switched(
    switches: Iterable[tuple[Any, str, Any]],
    assign: Callable[[Any, str, Any], None] = object.__setattr__,
) -> Iterator[None]:
    """Set each (object, attribute, value) for the length of a block."""
    before = []
    try:
        for thing, attribute, value in switches:
            before.append((thing, attribute, getattr(thing, attribute)))
            assign(thing, attribute, value)
        yield
    finally:
        for thing, attribute, value in reversed(before):
            assign(thing, attribute, value)
