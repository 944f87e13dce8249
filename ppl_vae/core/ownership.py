"""Which side each weight belongs to."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from ppl_vae.backends import Array, Arrays, Batch
from ppl_vae.core.programs import Programs
from ppl_vae.errors import ProgramError

SIDES = ("generator", "encoder")


class Ownership(NamedTuple):
    generator: tuple[str, ...]
    encoder: tuple[str, ...]
    shared: tuple[str, ...]
    """Those that both programs use, whichever side owns them."""
    noisy: bool
    """Whether a network draws noise of its own, as dropout does."""


def find_owners(
    at: Callable[[Arrays], Programs], weights: Arrays, batch: Batch, encoder_owns: Collection[str]
) -> Ownership:
    """The generator owns what the model's density depends on, apart from `encoder_owns`.

    Use decides, not registration: programs often register one module that holds both networks.
    """
    ppl, device = at(weights).ppl, at(weights).store.device

    def latents(weights: Arrays, batch: Batch) -> Arrays:
        run = at(weights).run(batch, score=False)
        found = run.model.values("latent") | run.guide.values("latent")
        return run.model.subsamples | run.guide.subsamples | found

    def densities(sides: slice) -> Callable[..., list[Array]]:
        def of(weights: Arrays, batch: Batch, given: Arrays) -> list[Array]:
            traces = list(at(weights).run(batch, given))[sides]
            return [site.log_density for trace in traces for site in trace.scored.values()]

        return of

    given = ppl.compile(latents, device, hasty=True)(0, weights, batch)
    given = {name: ppl.stop_gradient(value) for name, value in given.items()}
    by_model = ppl.usage(densities(slice(1, 2)), device, weights, batch, given)
    by_guide = ppl.usage(densities(slice(1)), device, weights, batch, given)
    for prefix in encoder_owns:
        if not any(name.startswith(prefix) for name in weights):
            raise ProgramError(f"encoder_owns: no name starts with {prefix!r} in {list(weights)}.")
    generator = [
        n for n in weights if n in by_model.weights and not n.startswith(tuple(encoder_owns))
    ]
    encoder = [n for n in weights if n in by_guide.weights and n not in generator]
    shared = [n for n in weights if n in by_guide.weights & by_model.weights]
    return Ownership(
        tuple(generator), tuple(encoder), tuple(shared), by_model.noise or by_guide.noise
    )
