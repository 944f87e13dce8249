"""One pass against the chain of prefixes, and the sampler against the probabilities."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_same, in_role, perturb, stock, theirs

import ppl_vae as pv
from ppl_vae.models import Autoregressive

ALL = np.array(list(itertools.product(range(3), repeat=3)))


def tiny(backend="pyro", length=3, **options):
    return perturb(Autoregressive(3, length, width=8, depth=2, heads=2, backend=backend, **options))


def frequencies(drawn):
    return np.bincount(drawn @ [9, 3, 1], minlength=27) / len(drawn)


def test_one_pass_is_the_stock_elbo_of_the_chain(backend):
    vae, y = tiny(backend), np.array([[0, 2, 1], [1, 1, -1], [2, -1, -1]])
    assert_same(in_role(vae, y, "training"), theirs(vae, y, stock(vae.ppl)))


def test_the_likelihood_is_exact_and_the_cache_draws_from_it(backend):
    vae = tiny(backend)
    p = np.exp(pv.evaluate(vae, ALL).log_evidence)
    assert p.sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(frequencies(vae.generate(20_000, seed=0)), p, atol=0.01)
    prompted = np.where(ALL[:, 0] == 2, p, 0)
    drawn = vae.generate(20_000, prompt=[2], seed=0)
    np.testing.assert_allclose(frequencies(drawn), prompted / prompted.sum(), atol=0.012)
    # The last token, at a temperature and among the two likeliest.
    last = np.where(p[3:6] > p[3:6].min(), p[3:6] ** 0.5, 0)
    drawn = vae.generate(20_000, prompt=[0, 1], temperature=2, top_k=2, seed=0)
    np.testing.assert_allclose(frequencies(drawn)[3:6], last / last.sum(), atol=0.012)

    # A shorter sequence is the event that one starts with it.
    score = pv.evaluate(vae, [[2], [0, 1], [0, 1, 2]])
    np.testing.assert_allclose(np.exp(score.elbo), [prompted.sum(), p[3:6].sum(), p[5]], rtol=1e-4)
    np.testing.assert_allclose(score.bits_per_dim, -score.elbo / np.log(2) / [1, 2, 3])
    report = pv.diagnose(vae, ALL)
    assert not report.gap.any() and report.score.draws == 1
    np.testing.assert_allclose(report.log_evidence, np.log(p), rtol=1e-5)


def test_the_chain_draws_the_same_sequences():
    vae = tiny()
    joint = vae.generator_joint(20_000, seed=0)
    p = np.exp(pv.evaluate(vae, ALL).elbo)
    np.testing.assert_allclose(frequencies(joint["y"].astype(int)), p, atol=0.01)
    for name, prefix in vae.encode(joint["y"]).items():
        np.testing.assert_array_equal(prefix, joint[name])
    np.testing.assert_array_equal(vae.reconstruct([[2, 1]])[0, [0, 2]], [2, -1])


def test_it_learns_a_cycle_and_goes_on_past_its_length(fit):
    y = (np.arange(40) + np.arange(3)[:, None]) % 3
    vae = Autoregressive(3, 40, width=16, depth=1, heads=2, dropout=0.1)
    fit(vae, y, steps=60)
    drawn = vae.generate(prompt=[[1], [2, 0]], length=95, temperature=0)
    np.testing.assert_array_equal(drawn, (np.arange(95) + np.array([[1], [2]])) % 3)
    assert pv.diagnose(vae, y).log_evidence.mean() == pytest.approx(-np.log(3), abs=0.5)


def test_a_decoder_of_ones_own():
    bigram = torch.nn.Embedding(3, 3)
    vae = Autoregressive(3, 3, decoder=bigram, start=1)
    table = bigram.weight.softmax(1).detach().numpy()
    p = table[1, ALL[:, 0]] * table[ALL[:, 0], ALL[:, 1]] * table[ALL[:, 1], ALL[:, 2]]
    np.testing.assert_allclose(np.exp(pv.evaluate(vae, ALL).elbo), p, rtol=1e-5)
    np.testing.assert_allclose(frequencies(vae.generate(20_000, seed=0)), p, atol=0.012)


class Peeking(torch.nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens.roll(-1, 1))


def test_a_decoder_that_sees_ahead_is_refused():
    with pytest.raises(pv.ProgramError, match="not causal"):
        Autoregressive(3, 3, decoder=Peeking(3, 3), start=0)
    with pytest.raises(ValueError, match="needs start="):
        Autoregressive(3, 3, decoder=Peeking(3, 3))


def test_sequences_as_users_hold_them():
    expected = pv.evaluate(tiny(), [[0, 1], [1]]).elbo
    for pad, y in [
        (-1, np.array([[0.0, 1], [1, -1]])),
        (255, np.uint8([[0, 1, 255, 255], [1, 255, 255, 255]])),
        (2, torch.tensor([[0, 1, 2], [1, 2, 2]])),
        (-100, [torch.tensor([0, 1, -100]), np.array([1])]),
    ]:
        np.testing.assert_allclose(pv.evaluate(tiny(pad=pad), y).elbo, expected, rtol=1e-6)


def test_a_padding_token_within_the_vocabulary():
    vae, plain = tiny(pad=0), tiny()
    expected = pv.evaluate(plain, [[1, 2], [2], []]).elbo
    np.testing.assert_allclose(pv.evaluate(vae, [[1, 2, 0], [2, 0, 0], [0, 0, 0]]).elbo, expected)
    assert expected[-1] == 0
    drawn, free = vae.generate(200, seed=0), plain.generate(200, seed=0)
    np.testing.assert_array_equal(drawn, free * np.cumprod(free != 0, axis=1))
    np.testing.assert_array_equal(
        plain.generate(5, length=1, temperature=0), plain.generate(5, temperature=0)[:, :1]
    )


def test_bad_tokens_are_an_error(backend, fit):
    vae = Autoregressive(3, 40, width=2, depth=1, heads=1, backend=backend)
    faults = {
        "Row 1 holds 3.* at position 0": [[0], [3]],
        "holds -2": [[-2]],
        "holds 0.5": [[0.5]],
        "holds nan": [[np.nan]],
        "padding before a token": [[-1, 0]],
        "over 40 tokens": [[0] * 41],
        "cut one long text": np.zeros(9),
    }
    for message, y in faults.items():
        with pytest.raises(pv.DataError, match=message):
            fit(vae, y, steps=1)
    with pytest.raises(pv.DataError, match="holds 7"):
        vae.generate(prompt=[7])
