"""Building a VAE again from its checkpoint."""

import os
from pathlib import Path

from ppl_vae import checkpoint, models  # noqa: F401 (importing the families registers them)
from ppl_vae.errors import CheckpointError
from ppl_vae.vae import VAE


def load(path: str | os.PathLike[str], backend: str | None = None) -> VAE:
    """Load a family's checkpoint, on the back end that saved it or on the other one.

    Code is never saved: for your own programs or networks, construct the VAE and call
    `vae.load_weights(path)`.
    """
    saved = checkpoint.read_manifest(Path(path), ("family", "arguments", "backend"))
    family, arguments = VAE.families.get(str(saved["family"])), saved["arguments"]
    if family is None or arguments is None:
        raise CheckpointError(
            f"{path} holds a {saved['family']} with code of your own, and code is never saved. "
            "Construct the VAE as before, and call vae.load_weights(path)."
        )
    try:
        vae = family(**arguments | {"backend": backend or saved["backend"]})
    except TypeError as error:
        raise CheckpointError(
            f"The arguments in {path} do not fit {saved['family']} ({error}). Construct the VAE "
            "yourself, and call vae.load_weights(path)."
        ) from error
    return vae.load_weights(path)
