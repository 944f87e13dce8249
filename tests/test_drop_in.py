"""`pv.SVI` takes the steps that `pyro.infer.SVI` takes."""

import copy
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from support import assert_close
from torch import nn

import ppl_vae as pv
from ppl_vae.models import GaussianVAE

Y = torch.as_tensor(np.random.default_rng(0).random((30, 16, 9)) < 0.4).float()


class Programs(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(9, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        self.head, self.decoder, self.idle = nn.Linear(8, 4), nn.Linear(2, 9), nn.Linear(1, 1)
        self.beta, self.bend = 1.0, torch.tanh

    def model(self, y, weight=1.0):
        y = y["y"] if isinstance(y, dict) else y
        pyro.module("all", self)
        spread = pyro.param("spread", torch.ones(2), constraint=dist.constraints.positive)
        with pyro.plate("data", len(y)):
            with pyro.poutine.scale(scale=weight * self.beta):
                z = pyro.sample("z", dist.Normal(0.0, spread).to_event(1))
            pyro.sample("y", dist.Bernoulli(logits=self.decoder(self.bend(z))).to_event(1), obs=y)

    def guide(self, y, weight=1.0):
        y = y["y"] if isinstance(y, dict) else y
        loc, log_scale = self.head(self.encoder(y)).chunk(2, -1)
        with pyro.plate("data", len(y)), pyro.poutine.scale(scale=weight * self.beta):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


def adam():
    return pyro.optim.Adam({"lr": 0.01, "weight_decay": 0.01})


def both(step, optim=adam, loss=pyro.infer.Trace_ELBO, steps=30, make=Programs):
    """Run `step(svi, programs, i)` under each SVI, require equal runs, and count traced steps."""
    runs, traced = [], 0
    for kind in (pyro.infer.SVI, pv.SVI):
        pyro.clear_param_store()
        torch.manual_seed(0)
        programs, losses = make(), []
        svi = kind(programs.model, programs.guide, optim(), loss())
        for index in range(steps):
            losses.append(step(svi, programs, index))
            traced += getattr(svi, "mode", None) == "traced"
        arrays = dict(pyro.get_param_store().items())
        arrays |= programs.state_dict() if isinstance(programs, nn.Module) else {}
        arrays |= {"losses": torch.tensor(losses), "next draw": torch.rand(1)}
        runs.append({name: x.numpy(force=True) for name, x in arrays.items()})
    assert_close(*runs, 2e-4)
    return traced


def plain(svi, programs, index):
    return svi.step(Y[index % len(Y)])


@pytest.mark.parametrize(
    "optim",
    [
        adam,
        lambda: pyro.optim.Adam(lambda name: {"lr": 0.02 if "head" in name else 0.001}),
        lambda: pyro.optim.Adam({"amsgrad": True}),
        lambda: pyro.optim.Adam({}, {"clip_norm": 0.1}),
        lambda: pyro.optim.ClippedAdam({"lr": 0.01, "clip_norm": 0.5, "lrd": 0.9}),
    ],
)
def test_losses_weights_statistics_and_noise_equal_the_stock_ones(optim):
    assert both(plain, optim) == 22


def test_a_scheduler_and_the_optimizers_state_carry_over():
    def scheduled():
        options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.05}, "gamma": 0.8}
        return pyro.optim.ExponentialLR(options)

    def step(svi, programs, index):
        loss = svi.step(Y[index])
        svi.optim.step()
        return loss

    def count(svi, programs, index):
        svi.step(Y[index])
        return float(svi.optim.get_state()["spread"]["state"][0]["step"])

    assert both(step, scheduled) == both(count) == 22


@pytest.mark.parametrize(
    ("step", "traced"),
    [
        (lambda svi, _, i: svi.step(Y[i], weight=(i + 1) / 30), 22),
        (lambda svi, _, i: svi.step(Y[i], 0.5 if i < 15 else 0.9), 22),
        (lambda svi, _, i: svi.step({"y": Y[i]}), 22),
        (lambda svi, _, i: svi.step(Y[i, : 16 - i % 2]), 14),
        (lambda svi, _, i: svi.step(Y[i]) + svi.evaluate_loss(Y[0]), 22),
        (lambda svi, _, i: pyro.poutine.scale(svi.step, 1.0 + (i > 20))(Y[i]), 0),
    ],
)
def test_arguments_may_change_from_step_to_step(step, traced):
    assert both(step) == traced


@pytest.mark.parametrize(
    "change",
    [
        lambda programs: setattr(programs, "beta", 0.1),
        lambda programs: setattr(programs, "bend", torch.sin),
        lambda programs: programs.eval(),
        lambda programs: programs.head.requires_grad_(False),
        lambda programs: pyro.get_param_store().__delitem__("spread"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*was not registered")
def test_a_change_between_steps_takes_effect_at_once(change):
    def step(svi, programs, index):
        if index == 15:
            change(programs)
        return svi.step(Y[index])

    assert both(step) == 14


def test_what_cannot_be_traced_takes_stock_steps_and_says_why_once():
    def annealed(svi, programs, index):
        programs.beta = (index + 1) / 100
        return plain(svi, programs, index)

    class Branching(Programs):
        def model(self, y):
            super().model(y if y.sum() > 0 else 1 - y)

    for why, options in {
        "self.beta keeps changing": {"step": annealed, "steps": 70},
        "TraceMeanField_ELBO": {"step": plain, "loss": pyro.infer.TraceMeanField_ELBO, "steps": 12},
        "reads a tensor's value": {"step": plain, "make": Branching, "steps": 12},
    }.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert both(**options) == 0
        assert [why in str(w.message) for w in caught if w.category is pv.EagerWarning] == [True]


@pytest.mark.parametrize("loss", [pv.ELBO(), pv.IWAE(3), pv.EMVAE(3, wake=0.5)])
def test_our_objectives_and_families_are_traced(loss):
    assert both(plain, loss=lambda: loss, steps=14, make=lambda: GaussianVAE(9, 2, hidden=8)) == 6


class Reading(Programs):
    """`read(y, weight)` gives the KL's weight."""

    def __init__(self, read):
        super().__init__()
        self.read = read

    def model(self, y, weight):
        super().model(y, self.read(y, weight))

    def guide(self, y, weight):
        super().guide(y, self.read(y, weight))


@pytest.mark.parametrize(
    "read",
    [
        lambda y, weight: torch.tensor([weight]),
        lambda y, weight: torch.Tensor([weight]),
        lambda y, weight: round(weight, 2),
        lambda y, weight: weight if isinstance(weight, float) else 1.0,
        lambda y, weight: float(y.numpy().mean()),
    ],
)
def test_a_value_that_a_trace_would_freeze_means_stock_steps(read):
    def step(svi, _, index):
        return svi.step(Y[index], 1 + index / 4)

    with pytest.warns(pv.EagerWarning):
        assert both(step, make=lambda: Reading(read), steps=12) == 0


def test_two_losses_share_one_optimizer():
    others = {}

    def step(svi, programs, index):
        def aside(y):
            with pyro.plate("data", len(y)):
                loc = pyro.module("all", programs).idle(y[:, :1])[:, 0]
                pyro.sample("second", dist.Normal(loc, 1.0), obs=y[:, 1])

        if svi not in others:
            others[svi] = type(svi)(aside, lambda y: None, svi.optim, pyro.infer.Trace_ELBO())
        return svi.step(Y[index]) + others[svi].step(Y[index])

    assert both(step, steps=16) == 8


def test_its_parts_may_be_replaced_and_it_may_be_copied():
    def step(svi, programs, index):
        if index == 10:
            svi.optim = pyro.optim.SGD({"lr": 0.001})
        return svi.step(Y[index])

    assert both(step, steps=20) == 4
    programs = Programs()
    svi = pv.SVI(programs.model, programs.guide, adam())
    for y in Y[:10]:
        svi.step(y)
    assert copy.deepcopy(svi).model.__self__ is not programs


@pytest.mark.parametrize("value", [0.5, np.nan])
def test_data_that_goes_bad_is_refused_and_changes_no_weight(value):
    programs = Programs()
    svi = pv.SVI(programs.model, programs.guide, adam(), pyro.infer.Trace_ELBO())
    for y in Y[:10]:
        svi.step(y)
    before = programs.decoder.weight.clone()
    with pytest.raises(ValueError, match="Expected"):
        svi.step(Y[0].index_fill(0, torch.tensor(3), value))
    assert torch.equal(programs.decoder.weight, before)


@pytest.mark.parametrize("loss", [pyro.infer.Trace_ELBO, pv.ELBO])
def test_weights_train_and_reach_the_store_whatever_their_layout(loss):
    runs = []
    for kind, layout in ((pyro.infer.SVI, lambda x: x), (pv.SVI, lambda x: x.T.contiguous().T)):
        pyro.clear_param_store()
        torch.manual_seed(0)
        programs = Programs()
        programs.decoder.weight.data = layout(programs.decoder.weight.data)
        svi = kind(programs.model, programs.guide, adam(), loss())
        for y in Y:
            svi.step(y)
        stored = pyro.param("all$$$decoder.weight")
        runs.append(
            {"stored": stored.numpy(force=True), "held": programs.decoder.weight.numpy(force=True)}
        )
    assert_close(*runs, 2e-4)


def test_the_store_holds_the_module_that_is_trained_and_not_an_earlier_one():
    for programs in (Programs(), Programs()):
        svi = pv.SVI(programs.model, programs.guide, adam(), pyro.infer.Trace_ELBO())
        for y in Y:
            svi.step(y)
        assert torch.equal(pyro.param("all$$$decoder.weight"), programs.decoder.weight)
