"""What every objective shares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ppl_vae.backends import Array, Batch
from ppl_vae.backends.site import Site, pad_right
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.programs import Programs
from ppl_vae.core.table import Table


@dataclass(frozen=True)
class Context:
    """What a loss may know beyond the programs and the batch."""

    row_mask: Array
    """1 for each row that counts, and 0 for padding."""
    outside: Array
    """The weight of terms outside the data plate."""
    counter: Array
    """The number of steps that the VAE has taken."""

    def weigh(self, table: Table, site: Site, term: Array) -> Array:
        """Weigh an array shaped like the site's log-density."""
        plate = site.plate(table.plate)
        return term * (pad_right(self.row_mask, -1 - plate.dim) if plate else self.outside)


class Objective(ABC):
    def prepared(self, data: Admitted, steps: int, batch_size: int) -> "Objective":
        """Refuse programs that the objective cannot train; return it ready for these."""
        return self

    @abstractmethod
    def loss_and_table(
        self, programs: Programs, batch: Batch, context: Context
    ) -> tuple[Array, Table]:
        """The loss, summed over the batch as Trace_ELBO's is, and the table of its run."""
