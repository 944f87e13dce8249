"""A folder with checkpoint.json and safetensors files; docs/checkpoints.md has the format."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ppl_vae.errors import CheckpointError

FORMAT, VERSION, READABLE = "ppl_vae", 2, (1, 2)
MANIFEST = "checkpoint.json"
HASH_KEYS = {"weights": "sha256", "run": "run_sha256"}
OUR_FILES = re.compile(
    r"checkpoint\.json\.partial|(weights|run)-[0-9a-f]{16}\.safetensors(\.partial)?"
)
Arrays = dict[str, np.ndarray]


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _sync_names(folder: Path) -> None:
    """Or a power cut could keep a later renaming or removal, and lose an earlier one."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _file_name(part: str, manifest: dict[str, Any]) -> str:
    return Path(f"{part}-{str(manifest.get(HASH_KEYS[part]))[:16]}.safetensors").name


def existing(folder: Path) -> dict[str, Any] | None:
    """The manifest in a folder that is about to be written to, which must be ours or empty."""
    if (folder / MANIFEST).exists():
        return read_manifest(folder)
    if folder.exists() and not (
        folder.is_dir() and all(OUR_FILES.fullmatch(path.name) for path in folder.iterdir())
    ):
        raise CheckpointError(f"{folder} exists and is no checkpoint. Save to a new folder.")
    return None


def write(folder: Path, description: dict[str, Any], **parts: Arrays) -> None:
    """Write the "weights", and a "run". Replacing the manifest is the one step that counts."""
    before = existing(folder) or {}
    manifest = {"format": FORMAT, "version": VERSION, **description}
    folder.mkdir(parents=True, exist_ok=True)
    for part, arrays in parts.items():
        content = safetensors.numpy.save({n: np.array(x, order="C") for n, x in arrays.items()})
        manifest[HASH_KEYS[part]] = hashlib.sha256(content).hexdigest()
        if "run" not in parts and "run_sha256" in before:
            if before["sha256"] == manifest["sha256"]:  # the run still ends in these weights
                manifest |= {key: before.get(key) for key in ("run_sha256", "unfinished")}
            elif before.get("unfinished"):
                raise CheckpointError(
                    f"{folder} holds an unfinished run, which other weights would replace. Save "
                    "to a new folder, or delete this one."
                )
        _write_whole(folder / _file_name(part, manifest), content)
    _sync_names(folder)
    _write_whole(folder / MANIFEST, json.dumps(manifest, indent=2).encode())
    _sync_names(folder)
    kept = {_file_name(part, manifest) for part in HASH_KEYS}
    for path in folder.iterdir():
        if OUR_FILES.fullmatch(path.name) and path.name not in kept:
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
    if manifest["version"] not in READABLE:
        raise CheckpointError(
            f"{path} has format version {manifest.get('version')!r}, and this release reads "
            f"versions up to {VERSION}. Upgrade ppl_vae."
        )
    missing = [key for key in required if key not in manifest]
    if missing:
        raise CheckpointError(f"{path} is damaged: it lacks {missing}. Restore it from a copy.")
    return manifest


def read(
    folder: Path, required: tuple[str, ...], part: str = "weights"
) -> tuple[Arrays, dict[str, Any]]:
    manifest = read_manifest(folder, (HASH_KEYS[part], *required))
    path = folder / _file_name(part, manifest)
    try:
        content = path.read_bytes()
    except OSError:
        if read_manifest(folder) != manifest:  # a run has just saved a newer one
            return read(folder, required, part)
        content = b""
    if hashlib.sha256(content).hexdigest() != manifest[HASH_KEYS[part]]:
        raise CheckpointError(f"{path} is missing or damaged. Restore it from a copy.")
    return safetensors.numpy.load(content), manifest
