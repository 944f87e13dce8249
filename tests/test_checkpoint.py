"""Saving is whole or not at all, and loading trusts nothing."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_close, perturb, weights_of

import ppl_vae as pv
from ppl_vae.likelihoods import Normal
from ppl_vae.models import GaussianVAE


@pytest.fixture
def vae():
    return perturb(GaussianVAE(3, 2, Normal(floor=0.5), hidden=4))


@pytest.mark.parametrize("failing_write", [1, 2, 3])
def test_a_failed_save_leaves_the_old_checkpoint(vae, tmp_path, monkeypatch, failing_write):
    vae.save(tmp_path)
    old, writes = weights_of(vae), []

    def fsync(file):
        writes.append(file)
        if len(writes) == failing_write:
            raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="disk full"):
        perturb(vae).save(tmp_path)
    assert_close(weights_of(pv.load(tmp_path)), old, 0)
    vae.save(tmp_path)
    loaded = pv.load(tmp_path)
    assert_close(weights_of(loaded), weights_of(vae), 0)
    assert loaded.likelihood.floor == 0.5
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("name", ["notes.txt", "checkpoint.json"])
def test_a_folder_of_other_files_is_left_alone(vae, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(pv.CheckpointError, match="folder"):
        vae.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def edit(folder, **changes):
    path = folder / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("weights*")).write_bytes(b"x"), "damaged"),
        (lambda folder: (folder / "checkpoint.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "Cannot read"),
        (lambda folder: edit(folder, version=99), "Upgrade"),
        (lambda folder: edit(folder, family="os.system"), "code is never saved"),
        (lambda folder: edit(folder, arguments={"shape": 4}), "in the checkpoint"),
    ],
)
def test_damage_is_reported(vae, tmp_path, damage, message):
    vae.save(tmp_path)
    damage(tmp_path)
    with pytest.raises(pv.CheckpointError, match=message):
        pv.load(tmp_path)


def test_own_networks_are_restored_into_a_constructed_vae(tmp_path):
    first, second = (GaussianVAE(3, 2, hidden=4, decoder=torch.nn.Linear(2, 3)) for _ in range(2))
    first.save(tmp_path)
    with pytest.raises(pv.CheckpointError, match="load_weights"):
        pv.load(tmp_path)
    assert_close(weights_of(second.load_weights(tmp_path)), weights_of(first), 0)


def test_a_version_1_checkpoint_keeps_its_meaning(backend):
    folder = Path(__file__).parent / "checkpoints"
    expected = json.loads((folder / "version_1.json").read_text())
    table = pv.log_densities(pv.load(folder / "version_1", backend), expected["y"], expected["z"])
    assert table.log_weights[0] == pytest.approx(expected["log_weights"], rel=1e-5)


SAVED_FAMILIES = Path(__file__).parent / "checkpoints" / "families"


@pytest.mark.parametrize("name", sorted(path.stem for path in SAVED_FAMILIES.glob("*.json")))
def test_a_familys_saved_weights_keep_their_meaning(name):
    saved = json.loads((SAVED_FAMILIES / f"{name}.json").read_text())
    y = pd.DataFrame(saved["y"]) if isinstance(saved["y"], dict) else np.array(saved["y"])
    table = pv.log_densities(pv.load(SAVED_FAMILIES / name), y, saved["z"])
    assert_close(table.model, saved["model"])
    assert_close(table.guide, saved["guide"])
