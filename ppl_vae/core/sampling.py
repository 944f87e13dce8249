"""Drawing from the two joint distributions, P_gen(y, z) and P_enc(y, z)."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_vae.backends import Arrays, Batch
from ppl_vae.backends.protocol import Program
from ppl_vae.backends.site import Site, Trace, move_axis
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.enumeration import class_count, complete_run
from ppl_vae.core.feeds import feeds_of, rows_first
from ppl_vae.core.layout import Layout
from ppl_vae.core.programs import Programs
from ppl_vae.core.runtime import derive_seed
from ppl_vae.data import take, to_host
from ppl_vae.errors import DataError, ProgramError, require_count

VALUES_A_CHUNK = {"cpu": 2**20, "gpu": 2**25}
CHEAP_VALUES = 2**14
"""Examples this small are padded to 8 rows, and so need fewer sizes of compiled code."""
MOST_DRAWN_VALUES = 2**32


def _local_values(programs: Programs, trace: Trace) -> Arrays:
    return {
        name: rows_first(programs.ppl.xp, site, programs.plate)
        for name, site in trace.of_kind("latent", "observed").items()
        if site.plate(programs.plate)
    }


def _means(programs: Programs, names: tuple[str, ...]) -> Callable[[str, Any], Any] | None:
    def choose(name: str, distribution: Any) -> Any:
        try:
            return programs.ppl.point_estimate(distribution) if name in names else None
        except NotImplementedError as error:
            raise ProgramError(f"Site {name!r} has no known mean. Leave out mean=True.") from error

    return choose if names else None


def encode(programs: Programs, means: tuple[str, ...], batch: Batch, _: Arrays) -> Arrays:
    run = complete_run(programs, batch, {}, choose=_means(programs, means), score=False)
    return _local_values(programs, run.model)


def run_guide(programs: Programs, means: tuple[str, ...], batch: Batch, _: Arrays) -> Arrays:
    """`encode` without the decoder's cost, where the guide draws every latent in the data plate."""
    choose = _means(programs, means)
    return _local_values(
        programs, programs.trace(programs.guide, batch, choose=choose, score=False)
    )


def guide_suffices(layout: Layout) -> bool:
    drawn, wanted = layout.run.guide.sites, layout.latents(local=True).items()
    alike = (
        n in drawn and (drawn[n].plates, drawn[n].shape) == (s.plates, s.shape) for n, s in wanted
    )
    return not layout.marked and all(alike)


def decode(
    programs: Programs,
    means: tuple[str, ...],
    from_guide: tuple[str, ...],
    axes: tuple[tuple[str, int], ...],
    batch: Batch,
    latents: Arrays,
) -> Arrays:
    """Run the model freely, with some latents given and some drawn from the guide."""
    choose = _means(programs, means)
    given = {name: move_axis(programs.ppl.xp, latents[name], 0, axis) for name, axis in axes}
    if from_guide:
        drawn = complete_run(programs, batch, {}, choose=choose, score=False).model.values("latent")
        given |= {name: drawn[name] for name in from_guide}
    trace = programs.trace(
        programs.model, batch, given=given, free=True, choose=choose, score=False
    )
    return _local_values(programs, trace)


def run_sampler(programs: Programs, sampler: Program, batch: Batch, _: Arrays) -> Arrays:
    results = []
    programs.trace(lambda *args: results.append(sampler(*args)), batch, score=False)
    return results[0] if isinstance(results[0], dict) else {"sample": results[0]}


def chunk_room(data: Admitted) -> int:
    runtime = data.runtime
    return VALUES_A_CHUNK["cpu" if runtime.ppl.describe(runtime.store.device) == "cpu" else "gpu"]


def over_rows(
    data: Admitted,
    fn: Callable[..., Arrays],
    settings: tuple[Hashable, ...],
    latents: Mapping[str, np.ndarray],
    seed: int,
    particles: int = 1,
) -> dict[str, np.ndarray]:
    """Apply `fn` to all rows, in chunks of a few sizes, so that compiled code is used again."""
    work, room = data.layout.values_per_example * particles, chunk_room(data)
    most = max(1, room // work, min(8, 16 * room // work))
    rows_wanted = max(len(data), 8 if work <= CHEAP_VALUES else 1)
    size = min(2 ** most.bit_length() // 2, 2 ** (rows_wanted - 1).bit_length())
    call, parts = data.compiled(fn, *settings), []
    for rows, batch in data.chunks(size, seed):
        padded = tuple(np.resize(x[rows], (size, *x.shape[1:])) for x in latents.values())
        given = dict(zip(latents, data.runtime.place(padded), strict=True))
        result = call(derive_seed(seed, rows.start), batch, given)
        parts.append({name: x[: rows.stop - rows.start] for name, x in result.items()})
    order = dict.fromkeys([*(n for n in data.layout.run.model.sites if n in parts[0]), *parts[0]])
    return {name: np.concatenate([part[name] for part in parts]) for name in order}


def row_axes(data: Admitted, names: Iterable[str]) -> tuple[tuple[str, int], ...]:
    layout = data.layout
    return tuple((name, layout.run.model.sites[name].row_axis(layout.plate)) for name in names)


def require_room(rows: int, values_a_row: int) -> None:
    if rows * values_a_row > MOST_DRAWN_VALUES:
        raise ValueError(f"{rows} examples hold more than 2^32 values. Draw them in parts.")


def template(data: Admitted, routine: str, real: bool, rows: int | None) -> Admitted:
    """The rows repeated to the number wanted. Unless they are `real`, none may condition."""
    feeds = feeds_of(data)
    conditioning = sorted(set(range(len(data.columns))) - set(feeds.sources))
    if (conditioning or feeds.totals) and data.layout.observed and not real:
        needed = f"values for the conditioning arguments {conditioning}"
        raise DataError(
            f"{routine} needs {needed if conditioning else 'the total count of each example'}. "
            f"Pass a batch in the data's form as {'its data' if routine == 'fit' else 'like='}."
        )
    rows = len(data) if rows is None else require_count("n", rows)
    require_room(rows, data.layout.drawn_per_example)
    return replace(data, columns=take(data.columns, np.arange(rows) % len(data)))


def read_latents(data: Admitted, latents: Any) -> dict[str, np.ndarray]:
    """Users' latents, an array or a dictionary of them, checked against the model's sites."""
    sites = data.layout.latents(local=True)
    if not isinstance(latents, Mapping):
        if len(sites) != 1:
            raise DataError(f"The model has the latents {list(sites)}. Pass a dictionary of them.")
        latents = dict.fromkeys(sites, latents)
    arrays = {}
    for name, value in latents.items():
        if name not in sites:
            raise DataError(f"The model has no latent {name!r} for each example: {list(sites)}.")
        array, shape = to_host(value, f"Latent {name!r}"), example_shape(sites[name], data)
        if array.shape[1:] != shape or not len(array) or not np.isfinite(array).all():
            raise DataError(
                f"Latent {name!r} needs finite values of shape {('examples', *shape)}, and has "
                f"shape {array.shape}."
            )
        base = sites[name].base
        if type(base).__name__.startswith("Categorical"):
            if not np.isin(array, np.arange(class_count(base))).all():
                raise DataError(f"Latent {name!r} takes the classes 0 to {class_count(base) - 1}.")
            arrays[name] = array.astype(np.int64)
        else:
            arrays[name] = array.astype(np.float64)
    if len({len(array) for array in arrays.values()}) != 1:
        raise DataError("Pass at least one latent, and the same number of examples for each.")
    return arrays


def example_shape(site: Site, data: Admitted) -> tuple[int, ...]:
    shape = list(site.shape)
    del shape[site.row_axis(data.layout.plate)]
    return tuple(shape)


def as_data(data: Admitted, values: dict[str, np.ndarray]) -> Any:
    """Observed values in the form of the data: an array, or a tuple for several arguments.

    Where the model computes its observations from the data, they keep their own form, by site.
    """
    feeds, observed = feeds_of(data), data.layout.observed
    if not observed:
        raise ProgramError(
            "The model scores its data by a factor, which cannot be drawn. Use obs=."
        )
    if feeds.placed == set(observed):
        arrays = tuple(feed.assemble(np, values) for feed in feeds.whole.values())
        return arrays[0] if len(arrays) == 1 else arrays
    return single_or_all({name: values[name] for name in observed})


def single_or_all(values: dict[str, np.ndarray]) -> Any:
    return next(iter(values.values())) if len(values) == 1 else values


def refuse_leaks(data: Admitted, routine: str) -> None:
    for index, name in feeds_of(data).leaks.items():
        raise ProgramError(
            f"{routine} cannot draw truly: site {name!r} depends on argument {index} other than "
            "through obs=. Use the value that the sample statement returns, or pass what the "
            "model reads (a size factor, say) as an argument of its own."
        )
