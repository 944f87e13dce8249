"""EM-VAE, from McAllester's lecture: the wake-sleep objective of Hinton et al. (1995)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ppl_vae.backends import Array, Batch
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.ownership import SIDES, Ownership
from ppl_vae.core.programs import Programs
from ppl_vae.core.table import Table, gradient_only, sum_to_plate, tabulate, total
from ppl_vae.errors import ProgramError, require_count
from ppl_vae.objectives.base import Context, Objective, normalized_weights, require_counter
from ppl_vae.objectives.dreams import Dreamer, ToArguments, make_dreamer

PHASES = {"joint": SIDES, "M": ("generator",), "E": ("encoder",)}


@dataclass(frozen=True)
class EMVAE(Objective):
    """E step: the encoder minimizes E_{(y, z) ~ P_gen} [-ln P_enc(z | y)].
    M step: the generator minimizes E_{y ~ Pop, z ~ P_enc} [-ln P_gen(y, z)].

    No gradient passes through a draw, so any latent will do. The loss is the sum of both steps'.

    Args:
        particles: the M step weighs this many draws of z by P_gen(y, z) / P_enc(z | y),
            normalized for each example (Bornschein and Bengio 2015).
        wake: the share of the E step that uses those weighted draws in place of dreams.
        dreams: dreams for each row of the batch.
        phases: "joint" takes both steps on each batch; "M" or "E" takes that step alone; a pair
            (m, e) alternates m M steps with e E steps.
        to_arguments: `(observed values by site, *real arguments) -> dreamed arguments`, where
            the model transforms its arguments before it observes them.
        encoder_owns: prefixes of weights that the model uses and the E step trains.
    """

    particles: int = 1
    wake: float = 0.0
    dreams: int = 1
    phases: str | tuple[int, int] = "joint"
    to_arguments: ToArguments | None = None
    encoder_owns: Sequence[str] = ()
    _owners: Ownership = field(default=Ownership((), (), (), False), repr=False, compare=False)
    _dreamer: Dreamer | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_count("particles", self.particles)
        require_count("dreams", self.dreams)
        if not 0 <= self.wake <= 1:
            raise ValueError(f"wake is a share of the E step, from 0 to 1, not {self.wake!r}.")
        if self.wake and self.particles == 1:
            raise ValueError("wake= weighs draws against each other. Pass particles=2 or more.")
        if isinstance(self.phases, tuple) and len(self.phases) == 2:
            for count in self.phases:
                require_count("Each entry of phases", count)
        elif not (isinstance(self.phases, str) and self.phases in PHASES):
            raise ValueError(
                f"phases must be one of {list(PHASES)} or a tuple, not {self.phases!r}."
            )
        prefixes = [self.encoder_owns] if isinstance(self.encoder_owns, str) else self.encoder_owns
        object.__setattr__(self, "encoder_owns", tuple(prefixes))

    @property
    def sides(self) -> tuple[str, ...]:
        return PHASES[self.phases] if isinstance(self.phases, str) else SIDES

    @property
    def needs_data(self) -> bool:
        return self.phases != "E" or self.wake > 0

    def groups(self) -> dict[str, tuple[str, ...]]:
        owned = self._owners._asdict()
        return {side: owned[side] for side in self.sides if owned[side]}

    def active(self, side: str, counter: Array) -> Array | None:
        if isinstance(self.phases, str):
            return None
        in_m_phase = counter % sum(self.phases) < self.phases[0]
        return in_m_phase if side == "generator" else ~in_m_phase

    def prepared(self, data: Admitted, steps: int | None, batch_size: int) -> Objective:
        data.layout.require_per_example("pv.EMVAE")
        data.require_replay("pv.EMVAE")
        if isinstance(self.phases, tuple):
            require_counter("Alternating", steps, "Use two SVIs, with phases='M' and phases='E'")
        owners, trains_encoder = data.ownership(tuple(self.encoder_owns)), "encoder" in self.sides
        if trains_encoder and not owners.encoder:
            raise ProgramError(
                "The E step has nothing to train: the guide has no weights that the model does "
                "not use. Declare some by encoder_owns=, or take the M step alone, by phases='M'."
            )
        if self.phases == "M" and not owners.generator:
            raise ProgramError("The M step has nothing to train: the model has no weights.")
        for name, site in data.layout.run.guide.of_kind("latent").items():
            if (site.point_mass or site.auxiliary) and trains_encoder:
                raise ProgramError(
                    f"The E step needs the guide's density of each latent, and site {name!r} is a "
                    "point or auxiliary. Use a TransformedDistribution, or pass phases='M'."
                )
        dreamer = None
        if trains_encoder and self.wake < 1:
            dreamer = make_dreamer(data, self.to_arguments)
        return replace(self, _owners=owners, _dreamer=dreamer)

    def loss_and_table(
        self, programs: Programs, batch: Batch, context: Context
    ) -> tuple[Array, Table]:
        ppl, xp, owners = programs.ppl, programs.ppl.xp, self._owners
        programs = replace(
            programs,
            detached_draws=True,
            detached_in_guide=[name for name in owners.shared if name in owners.generator],
            detached_in_model=[name for name in owners.shared if name in owners.encoder],
            resting={"M": "guide", "E": "model"}.get(str(self.phases)),
        )
        if self._dreamer and not self.needs_data:  # the batch only gives shapes and conditioning
            batch = self._dreamer.dream(programs, batch)[0]
        table = tabulate(programs, batch, self.particles)
        weights, parts = normalized_weights(table), table.importance
        losses = []
        if "generator" in self.sides and self.particles == 1:
            losses.append(-total(table.terms(table.model).values())[0])
        elif "generator" in self.sides:
            losses.append(-xp.sum(weights * parts.model, axis=0))
        if "encoder" in self.sides and self.wake:
            # The unweighted score has mean zero, and cancels the noise as the encoder nears the
            # posterior.
            baseline = gradient_only(ppl, xp.mean(total(table.terms(table.guide).values()), axis=0))
            weighted = xp.sum(weights * (parts.drawn + parts.summed), axis=0)
            losses.append(-self.wake * (weighted - baseline))
        if self._dreamer:
            losses.append(-(1 - self.wake) * self.sleep(programs, batch, self._dreamer))
        return context.sum_rows(table, total(losses)) + context.side_terms(table, self.sides), table

    def sleep(self, programs: Programs, batch: Batch, dreamer: Dreamer) -> Array:
        """ln P_enc(z | y) for each row, as a mean over its dreams."""
        xp = programs.ppl.xp

        def one(_: object) -> Array:
            guide = programs.trace(programs.guide, *dreamer.dream(programs, batch))
            return total(
                sum_to_plate(xp, site, site.log_density[None], programs.plate)[0]
                for site in guide.of_kind("latent").values()
            )

        return xp.mean(programs.ppl.vectorize(one, {}, self.dreams, "different"), axis=0)
