"""Data as users hold it: each form gives the rows that a plain array gives."""

import random
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from support import assert_close, bits, f32, row_counter, sgd, weights_of
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.data import Intake, take
from ppl_vae.data.images import laid_out, same_image
from ppl_vae.models import GaussianVAE
from ppl_vae.training import supply
from ppl_vae.training.plans import Planner

COUNTS = np.random.default_rng(0).poisson(0.5, (150, 6))


class Pairs(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.as_tensor(self.rows[index]), "a label"


class Examples(IterableDataset):
    def __iter__(self):
        return ((row, 0) for row in torch.as_tensor(COUNTS))


def uneven():
    yield from np.split(COUNTS, [1, 1, 70, 75])


def on_disk(folder, array):
    np.save(folder / "rows.npy", array)
    return np.load(folder / "rows.npy", mmap_mode="r")


def test_every_form_gives_the_same_rows(tmp_path):
    frame, tensor = pd.DataFrame(COUNTS), torch.as_tensor(COUNTS)
    file = h5py.File(tmp_path / "rows.h5", "w")
    dtypes = (np.uint16, np.uint32, np.uint64, np.int8, np.longdouble, object)
    forms = [COUNTS.astype(dtype) for dtype in dtypes]
    forms += [frame, frame.astype("Int64"), frame.astype("category"), frame.astype(object)]
    forms += [kind(COUNTS) for kind in (sparse.csr_matrix, sparse.csc_array, sparse.coo_array)]
    forms += [on_disk(tmp_path, COUNTS.astype(">i4")), file.create_dataset("y", data=COUNTS)]
    forms += [tensor.to_sparse(), TensorDataset(tensor, tensor[:, 0]), Pairs(COUNTS), Examples()]
    forms += [DataLoader(Pairs(COUNTS), 16), DataLoader(tensor, 16), DataLoader(Examples(), 7)]
    forms += [uneven, list(DataLoader(Pairs(COUNTS), 16)), [(row, 1) for row in COUNTS]]
    forms += [lambda: ({"counts": part, "label": part[:, 0]} for part in uneven())]
    rows = np.random.default_rng(0).integers(150, size=40)
    for form in forms:
        columns = Intake((6,), arguments=1).read(form)
        assert [column.shape for column in columns] == [(150, 6)], form
        np.testing.assert_array_equal(take(columns, rows)[0], COUNTS[rows])
        np.testing.assert_array_equal(columns[0][149], COUNTS[149])


def test_whole_numbers_do_not_wrap_round(ppl):
    assert float(ppl.store((), "family").place(np.array([2**40]))[0]) == 2**40


def test_each_row_of_a_source_counts_once_an_epoch(ppl, fit, tmp_path, monkeypatch):
    monkeypatch.setattr(supply, "MOST_BYTES_A_BLOCK", 1000)
    monkeypatch.setattr(supply, "BYTES_A_BLOCK", 1000)
    monkeypatch.setattr(supply, "RESIDENT_BYTES_ON_A_CPU", 0)
    eye = np.eye(23, dtype=np.uint8)
    forms = [sparse.csr_array(eye), DataLoader(Pairs(eye), 5, shuffle=True)]
    if ppl.name == "pyro":  # the supply is shared, and jax would compile each run
        forms += [on_disk(tmp_path, eye), Pairs(eye), lambda: np.array_split(eye, 2)]
    for form in forms:
        vae, size = row_counter(ppl), None if isinstance(form, DataLoader) else 5
        history = fit(vae, form, epochs=3, batch_size=size, optimizer=sgd(ppl))
        assert len(history.loss) == 15
        np.testing.assert_allclose(vae.params["w"], -3 / 5, rtol=1e-6)


def test_streaming_changes_no_bit(fit, tmp_path, monkeypatch):
    def trained(data):
        vae = GaussianVAE((3, 3), 2, hidden=4, binarize="dynamic")
        fit(vae, data, epochs=3, batch_size=8)
        return weights_of(vae)

    grey = (200 * bits(30)).astype(np.uint8)
    resident = trained(grey)
    monkeypatch.setattr(supply, "RESIDENT_BYTES_ON_A_CPU", 0)
    assert_close(trained(on_disk(tmp_path, grey[:, None])), resident, 0)


def test_a_sparse_matrix_is_never_dense_at_once(fit, monkeypatch):
    monkeypatch.setattr(supply, "BYTES_A_BLOCK", 2**20)
    matrix = sparse.random_array((80_000, 500), density=1e-3, format="csr", dtype=np.float32)
    vae = row_counter(get_backend("pyro"))
    fit(vae, matrix[:5], steps=1, lr=0.0)
    tracemalloc.start()
    fit(vae, matrix, epochs=1, batch_size=160, optimizer=sgd(vae.ppl))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80_000 * 500 * 4 / 4
    np.testing.assert_allclose(vae.params["w"], -matrix.sum(0) / 160, atol=1e-5)


class Augmented(Pairs):
    def __getitem__(self, index):
        flips = torch.rand(3, 3).numpy() + np.random.rand(3, 3) + random.random() < 0.7
        return f32(self.rows[index] != flips), index


def test_a_random_dataset_repeats_and_leaves_global_state_alone(fit):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    runs = []
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        vae, before = GaussianVAE((3, 3), 2, hidden=4), states()
        loader = DataLoader(Augmented(bits(20)), 8, shuffle=True)
        history = fit(vae, loader, epochs=4, callbacks=[print] * (seed - 1))
        assert (history.mode, states()) == ("traced", before)
        runs.append(weights_of(vae))
    assert_close(*runs, 0)


def test_streams_that_would_lose_rows_are_refused(fit):
    class Once:
        batches = iter([bits(70), bits(70)])

        def __iter__(self):
            return self.batches

    lengths = iter([2, 3])
    late = bits(300)
    late[250] = 7
    for data, message in [
        (iter([bits(8)]), "iterator, which is exhausted"),
        (Once(), "ended after 0 rows.*exhausted"),
        (lambda: [], "no batch"),
        (lambda: [bits(70)] * next(lengths), "more than the 140 rows"),
        (lambda: [bits(8), bits(8, (3, 4))], "later ones"),
        (lambda: [bits(8) > 0, 0.5 * bits(8)], "one dtype"),
        (Pairs(late), "observes 7 in row 250"),
    ]:
        with pytest.raises(pv.DataError, match=message):
            fit(GaussianVAE((3, 3), 2, hidden=4), data, epochs=1)


def test_an_endless_stream_trains_for_its_steps(fit):
    def endless():
        while True:
            yield np.ones((10, 2))

    vae = row_counter(get_backend("pyro"))
    fit(vae, endless, steps=12, optimizer=sgd(vae.ppl))
    np.testing.assert_allclose(vae.params["w"], -12)


def test_a_label_is_never_taken_for_a_setting(fit):
    ppl, seen = get_backend("pyro"), set()

    def model(y, anneal=0.5):
        seen.add(anneal)
        w = ppl.param("w", f32(0))
        with ppl.plate("data", len(y)):
            ppl.factor("cost", -w * y[:, 0])

    vae = pv.VAE(model, lambda y, anneal=0.5: None)
    fit(vae, DataLoader(Pairs(f32(COUNTS)), 50), steps=1, fast=False)
    assert seen == {0.5}


def test_a_frames_columns_are_matched_by_name(fit, tmp_path):
    frame = pd.DataFrame(f32(COUNTS), columns=list("abcdef"))
    vae = GaussianVAE(6, 2, "normal", hidden=4)
    fit(vae, frame, steps=1)
    vae.save(tmp_path)
    expected = vae.encode(frame.to_numpy(), mean=True)
    shuffled = frame[list("fedcab")]
    np.testing.assert_array_equal(pv.load(tmp_path).encode(shuffled, mean=True), expected)
    with pytest.raises(pv.DataError, match=r"lacks the columns \['a'\].*adds \['z'\]"):
        vae.encode(frame.rename(columns={"a": "z"}))
    with pytest.raises(pv.DataError, match="column 'c' of dtype"):
        vae.encode(frame.assign(c="text"))


@pytest.mark.parametrize("seed", range(20))
def test_layouts_keep_each_pixel(seed):
    rng = np.random.default_rng(seed)
    height, width, channels = *rng.integers(5, 9, 2).tolist(), int(rng.choice([1, 3]))
    last = rng.random((2, height, width, channels))
    forms = [last, np.moveaxis(last, -1, 1), *([last[..., 0]] if channels == 1 else [])]
    for have in forms:
        for want in forms:
            assert same_image(have.shape[1:], want.shape[1:])
            np.testing.assert_array_equal(laid_out(have, want.shape[1:]), want)
    assert not same_image((height, width + 1, channels), last.shape[1:])


@pytest.mark.parametrize("seed", range(20))
def test_processes_split_each_epoch_without_loss_or_overlap(seed):
    rng = np.random.default_rng(seed)
    examples, ranks = int(rng.integers(1, 60)), int(rng.integers(1, 5))
    size = int(rng.integers(1, examples + 1))
    width, taken = -(-size // ranks) + int(rng.integers(2)), []
    for rank in range(ranks):
        planner = Planner(examples, size, [], seed, places=range(rank * width, (rank + 1) * width))
        rows, counts = planner.rows(planner.steps_per_epoch, 2 * planner.steps_per_epoch)
        taken += rows[counts].tolist()
    assert sorted(taken) == list(range(examples))


def test_sequences_come_from_files_and_ragged_datasets(tmp_path):
    vae = pv.models.Autoregressive(9, 8, width=4, depth=1, heads=1)
    ragged = [row[: 1 + number % 6] for number, row in enumerate(COUNTS[:20])]
    for plain, held in ((COUNTS, on_disk(tmp_path, COUNTS)), (ragged, Pairs(ragged))):
        np.testing.assert_array_equal(pv.evaluate(vae, held).elbo, pv.evaluate(vae, plain).elbo)


def test_a_batch_may_be_a_list_of_examples_or_of_arguments():
    vae, images = GaussianVAE((3, 3), 2, hidden=4), torch.tensor(bits(70))
    expected = vae.encode(images, mean=True)
    listed = DataLoader(list(images[:, None]), 32, collate_fn=list)
    for data in (listed, [images, torch.zeros(70)]):
        np.testing.assert_allclose(vae.encode(data, mean=True), expected, atol=1e-6)
    with pytest.raises(pv.DataError, match="color images, or batches of 3"):
        vae.encode(list(images[:6].reshape(2, 3, 3, 3)))
    with pytest.warns(UserWarning, match=r"take \['image'\].*\['label'\] are dropped"):
        vae.encode([{"image": image, "label": 0} for image in images])


def test_masked_rows_keep_their_masks():
    masked = np.ma.masked_equal(f32([[1, -9999], [2, 3]]), -9999)
    for data in (list(masked), Rows(masked)):
        np.testing.assert_array_equal(Intake(missing=True).read(data)[0][:], [[1, np.nan], [2, 3]])
        with pytest.raises(pv.DataError, match="masked array"):
            Intake().read(data)[0][:]


class Rows(Pairs):
    def __getitem__(self, index):
        return self.rows[index]


def test_a_stream_that_shuffles_for_itself_into_one_buffer_is_read_in_one_pass():
    rng, buffer = np.random.default_rng(0), np.zeros((10, 1))

    def batches():
        for buffer[:, 0] in rng.permutation(200).reshape(-1, 10):
            yield buffer

    columns = Intake().read(batches)
    rows = [take(columns, slice(start, start + 8))[0] for start in range(0, 200, 8)]
    np.testing.assert_array_equal(np.sort(np.concatenate(rows).ravel()), np.arange(200))


def test_every_frame_is_matched_by_name(fit):
    rng = np.random.default_rng(0)
    y, x = (pd.DataFrame(rng.normal(size=(8, 2)), columns=list(names)) for names in ("ab", "uv"))
    vae = GaussianVAE(2, 1, "normal", hidden=4, condition=pv.models.Condition(covariates=2))
    fit(vae, lambda: [(y, x)], steps=3)
    expected = vae.reconstruct((y, x), mean=True)
    found = vae.reconstruct((y[["b", "a"]], x[["v", "u"]]), mean=True)
    np.testing.assert_array_equal(found, expected[:, ::-1])
    drawn = [vae.generate(covariates=frame, seed=0) for frame in (x, x[["v", "u"]])]
    np.testing.assert_array_equal(*drawn)
