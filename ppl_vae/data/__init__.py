"""Reading users' data, and turning rows of it into a program's arguments."""

from ppl_vae.data.arrays import Columns, Signature, blank, perturbed, signature_of, to_host
from ppl_vae.data.intake import Intake
from ppl_vae.data.sources import Source, source_of, spread, take
from ppl_vae.data.suspects import Extremes

__all__ = [
    "Columns",
    "Extremes",
    "Intake",
    "Signature",
    "Source",
    "blank",
    "perturbed",
    "signature_of",
    "source_of",
    "spread",
    "take",
    "to_host",
]
