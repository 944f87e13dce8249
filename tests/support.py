"""Small programs with known answers, and the stock libraries behind one interface."""

import contextlib

import numpy as np
from scipy import stats

import ppl_vae as pv
from ppl_vae.backends.protocol import Weighting
from ppl_vae.objectives.base import Context


def f32(x):
    return np.asarray(x, np.float32)


def bits(rows=64, shape=(3, 3), seed=0):
    """Noisy copies of two patterns, which a VAE can learn."""
    rng = np.random.default_rng(seed)
    patterns = np.random.default_rng(99).random((1, *shape)) < 0.5
    images = np.concatenate([patterns, ~patterns])[rng.integers(2, size=rows)]
    return f32(images ^ (rng.random(images.shape) < 0.05))


def scaled(ppl, scale):
    if scale is None:
        return contextlib.nullcontext()
    if ppl.name == "pyro":
        import pyro

        return pyro.poutine.scale(scale=scale)
    import numpyro

    return numpyro.handlers.scale(scale=scale)


def subsampled(ppl, name, size, rows):
    """A plate that declares the whole data's size."""
    if ppl.name == "pyro":
        return ppl.plate(name, size, subsample=ppl.xp.arange(rows))
    return ppl.plate(name, size, subsample_size=rows)


def stock(ppl, name="Trace_ELBO", **options):
    return getattr(__import__(ppl.name).infer, name)(**options)


class LinearGaussian:
    """z ~ N(0, I), y ~ N(z W, 0.7^2 I), and a diagonal guide N(y A, exp(s)^2)."""

    def __init__(self, ppl, seed=0, scale=None, size=None):
        rng = np.random.default_rng(seed)
        self.ppl, self.scale, self.size = ppl, scale, size
        self.W = f32(0.6 * rng.normal(size=(2, 3)))
        self.covariance = np.linalg.inv(np.eye(2) + self.W @ self.W.T / 0.49)
        self.A = f32(self.W.T @ self.covariance / 0.49 + 0.05 * rng.normal(size=(3, 2)))
        self.s = f32(0.5 * np.log(np.diag(self.covariance)) + 0.2)

    def plate(self, y):
        if self.size:
            return subsampled(self.ppl, "data", self.size, len(y))
        return self.ppl.plate("data", len(y))

    def model(self, y):
        ppl = self.ppl
        W = ppl.param("W", self.W)
        with self.plate(y), scaled(ppl, self.scale):
            z = ppl.sample("z", ppl.dist.Normal(ppl.xp.zeros(2), 1.0).to_event(1))
            ppl.sample("y", ppl.dist.Normal(z @ W, 0.7).to_event(1), obs=y)

    def guide(self, y):
        ppl = self.ppl
        A, s = ppl.param("A", self.A), ppl.param("s", self.s)
        with self.plate(y), scaled(ppl, self.scale):
            ppl.sample("z", ppl.dist.Normal(y @ A, ppl.xp.exp(s)).to_event(1))

    def vae(self, **options):
        return pv.VAE(self.model, self.guide, self.ppl.name, **options)

    def data(self, rows, seed=1):
        rng = np.random.default_rng(seed)
        return f32(rng.normal(size=(rows, 2)) @ self.W + 0.7 * rng.normal(size=(rows, 3)))

    def log_evidence(self, y):
        return stats.multivariate_normal(cov=self.W.T @ self.W + 0.49 * np.eye(3)).logpdf(y)

    def gap(self, y):
        precision, variance = np.linalg.inv(self.covariance), np.exp(2 * self.s)
        error = y @ self.A - y @ self.W.T @ self.covariance / 0.49
        logdets = np.linalg.slogdet(self.covariance)[1] - np.log(variance).sum()
        quadratic = np.einsum("ni,ij,nj->n", error, precision, error)
        return (np.diag(precision) @ variance + quadratic - 2 + logdets) / 2


def value_and_gradient(vae, data, loss_of, seed=0):
    """`loss_of(admitted, programs, batch)` and its gradient in the unconstrained weights."""
    admitted, ppl = vae.runtime.admit(data), vae.ppl
    store, batch = vae.runtime.store, vae.runtime.place(admitted.batch(slice(None)))

    def loss(weights):
        return loss_of(admitted, admitted.programs(weights, store.buffers, True), batch)

    if ppl.name == "pyro":
        import torch

        from ppl_vae.backends.pyro.transforms import isolated

        with isolated(store.device, seed):
            value = loss(store.weights)
        found = torch.autograd.grad(value, list(store.weights.values()), materialize_grads=True)
        return value.item(), ppl.to_numpy(dict(zip(store.weights, found, strict=True)))
    import jax

    value, gradient = ppl.compile(jax.value_and_grad(loss), store.device)(seed, store.weights)
    return float(value), ppl.to_numpy(gradient)


def ours(vae, data, objective, seed=0, counter=0):
    ready = objective.prepared(vae.runtime.admit(data), 10**6, 1)

    def loss(admitted, programs, batch):
        xp = programs.ppl.xp
        context = Context(xp.ones(len(batch[0])), 1.0, xp.asarray(counter))
        return ready.loss_and_table(programs, batch, context)[0]

    return value_and_gradient(vae, data, loss, seed)


def theirs(vae, data, elbo, seed=0):
    def loss(admitted, programs, batch):
        return programs.store.stock_loss(
            elbo,
            lambda: programs.model(*batch),
            lambda: programs.guide(*batch),
            programs.weights,
            programs.buffers,
            Weighting(programs.plate, 1.0),
        )

    return value_and_gradient(vae, data, loss, seed)


def assert_same(first, second, tolerance=1e-4):
    """Two results of `value_and_gradient`."""
    np.testing.assert_allclose(first[0], second[0], rtol=tolerance)
    assert_close(first[1], second[1], tolerance)


def assert_close(first, second, tolerance=1e-4):
    assert first.keys() == second.keys()
    for name in first:
        ours, reference = np.asarray(first[name]), np.asarray(second[name])
        room = tolerance * max(1, np.abs(reference).max())
        np.testing.assert_allclose(ours, reference, rtol=0, atol=room, err_msg=name)


@contextlib.contextmanager
def common_noise(ppl):
    """Make every jax draw of a shape use one key; torch's one stream is common already."""
    if ppl.name == "pyro":
        yield
        return
    from unittest import mock

    import jax

    with mock.patch("jax.random.split", lambda key, num=2: jax.numpy.stack([key] * num)):
        yield


def weights_of(vae):
    return vae.ppl.to_numpy(vae.runtime.store.weights)


def row_counter(ppl):
    """The loss of a row is w . y, so SGD subtracts the rows themselves."""

    def model(y):
        w = ppl.param("w", np.zeros(y.shape[1], np.float32))
        with ppl.plate("data", len(y)):
            ppl.factor("cost", -ppl.xp.sum(y * w, axis=-1))

    return pv.VAE(model, lambda y: None, ppl.name)


def sgd(ppl, rate=1.0, momentum=0.0):
    if ppl.name == "pyro":
        import torch

        return lambda weights: torch.optim.SGD(weights, lr=rate, momentum=momentum)
    import optax

    return optax.sgd(rate, momentum or None)


def perturb(vae, size=0.3, seed=0):
    rng = np.random.default_rng(seed)
    moved = {n: f32(x + size * rng.normal(size=x.shape)) for n, x in weights_of(vae).items()}
    vae.runtime.store.assign(moved)
    return vae


def computed(ppl, fn, *arrays):
    """`fn` of NumPy arrays, run on the back end with seeded noise."""
    device = ppl.store((), "family").device
    return ppl.to_numpy(ppl.compile(fn, device)(0, *(ppl.asarray(x, device) for x in arrays)))


def in_role(vae, data, role, objective=None, seed=0):
    """`value_and_gradient` of an objective on a family's shortcut."""

    def loss(_, programs, batch):
        programs = admitted.programs(programs.weights, programs.buffers, True)
        return (objective or pv.ELBO()).loss_and_table(programs, batch, Context())[0]

    admitted = vae.runtime.admit(data, role)
    return value_and_gradient(vae, data, loss, seed)
