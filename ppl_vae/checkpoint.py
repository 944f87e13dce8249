"""A folder with checkpoint.json and one safetensors file; docs/checkpoints.md has the format."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ppl_vae.errors import CheckpointError

FORMAT, VERSION = "ppl_vae", 1
MANIFEST = "checkpoint.json"
OUR_FILES = re.compile(r"(checkpoint\.json\.partial|weights-[0-9a-f]{16}\.safetensors(\.partial)?)")


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _weights_name(digest: str) -> str:
    return f"weights-{digest[:16]}.safetensors"


def write(folder: Path, arrays: dict[str, np.ndarray], description: dict[str, Any]) -> None:
    """Replacing the manifest is the one step that changes what the folder holds."""
    if (folder / MANIFEST).exists():
        read_manifest(folder)
    elif folder.exists() and not (
        folder.is_dir() and all(OUR_FILES.fullmatch(path.name) for path in folder.iterdir())
    ):
        raise CheckpointError(f"{folder} exists and is no checkpoint. Save to a new folder.")
    content = safetensors.numpy.save({name: np.array(x, order="C") for name, x in arrays.items()})
    digest = hashlib.sha256(content).hexdigest()
    manifest = {"format": FORMAT, "version": VERSION, "sha256": digest, **description}
    text = json.dumps(manifest, indent=2)
    folder.mkdir(parents=True, exist_ok=True)
    _write_whole(folder / _weights_name(digest), content)
    _write_whole(folder / MANIFEST, text.encode())
    for path in folder.iterdir():
        if OUR_FILES.fullmatch(path.name) and path.name != _weights_name(digest):
            path.unlink()


def read_manifest(folder: Path, required: tuple[str, ...] = ()) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path} ({error.strerror}). Pass the folder that vae.save wrote."
        ) from error
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} was not written by ppl_vae. Use another folder.")
    if not isinstance(manifest.get("version"), int | float):
        raise CheckpointError(f"{path} is damaged: it has no version. Restore it from a copy.")
    if manifest["version"] != VERSION:
        raise CheckpointError(
            f"{path} has format version {manifest.get('version')!r}, and this release reads "
            f"version {VERSION}. Upgrade ppl_vae."
        )
    missing = [key for key in required if key not in manifest]
    if missing:
        raise CheckpointError(f"{path} is damaged: it lacks {missing}. Restore it from a copy.")
    return manifest


def read(folder: Path, required: tuple[str, ...]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    manifest = read_manifest(folder, ("sha256", *required))
    path = folder / Path(_weights_name(str(manifest["sha256"]))).name
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != manifest["sha256"]:
        raise CheckpointError(f"{path} is missing or damaged. Restore it from a copy.")
    return safetensors.numpy.load(content), manifest
