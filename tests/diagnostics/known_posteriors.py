"""Programs whose posteriors are known, written once for both back ends."""

import functools
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import multivariate_normal

import ppl_vae as pv
from ppl_vae.backends import get_backend

NOISE = 0.5
diagnose = functools.partial(pv.diagnose, progress=False)


def param(ppl, name, value):
    return ppl.param(name, np.asarray(value, np.float32))


def gaussian_kl(mean, covariance, true_mean, true_covariance):
    precision, shift = np.linalg.inv(true_covariance), mean - true_mean
    ratio = precision @ covariance
    squares = np.einsum("ni,ij,nj->n", shift, precision, shift)
    return (np.trace(ratio) + squares - len(ratio) - np.linalg.slogdet(ratio)[1]) / 2


@dataclass(frozen=True)
class Linear:
    """z ~ N(0, I), y ~ N(z decoder + z^2 square, NOISE^2), encoder N(y weight + bias, scale^2)."""

    decoder: np.ndarray
    square: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    scale: np.ndarray

    @classmethod
    def best(cls, decoder):
        """With the best diagonal encoder, which is exact if the decoder's rows are orthogonal."""
        precision = np.eye(len(decoder)) + decoder @ decoder.T / NOISE**2
        weight = np.linalg.solve(precision, decoder / NOISE**2).T
        return cls(decoder, 0 * decoder, weight, np.zeros(len(decoder)), np.diag(precision) ** -0.5)

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def covariance(self):
        return np.linalg.inv(np.eye(len(self.decoder)) + self.decoder @ self.decoder.T / NOISE**2)

    def mean(self, y):
        return y @ self.decoder.T @ self.covariance / NOISE**2

    def log_evidence(self, y):
        covariance = self.decoder.T @ self.decoder + NOISE**2 * np.eye(y.shape[1])
        return multivariate_normal(cov=covariance).logpdf(y)

    def gap(self, y):
        encoded = y @ self.weight + self.bias, np.diag(self.scale**2)
        return gaussian_kl(*encoded, self.mean(y), self.covariance)

    def draw(self, count, seed=0):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(count, len(self.decoder)))
        mean = z @ self.decoder + z**2 @ self.square
        return rng.normal(mean, NOISE).astype(np.float32)

    def vae(self, backend):
        """One VAE a back end, at these weights, so that its compiled code serves every test."""
        vae = _linear_vae(backend)
        vae.set_params({name: np.asarray(x, np.float32) for name, x in vars(self).items()})
        return vae


ORTHOGONAL = Linear.best(np.array([[1.0, 1, 0, 0], [0.5, -0.5, 0, 0], [0, 0, 1.2, -0.4]]))
CORRELATED = Linear.best(np.array([[1.0, 0.8, 0.2, 0], [0.9, 1.0, 0, 0.3], [0.5, 0.3, 1.0, -0.6]]))


@functools.cache
def _linear_vae(backend):
    ppl = get_backend(backend)

    def model(y):
        decoder, square = (param(ppl, name, np.zeros((3, 4))) for name in ("decoder", "square"))
        with ppl.plate("data", y.shape[0]):
            z = ppl.sample("z", ppl.dist.Normal(ppl.xp.zeros(3), 1.0).to_event(1))
            ppl.sample("y", ppl.dist.Normal(z @ decoder + z**2 @ square, NOISE).to_event(1), obs=y)

    def guide(y):
        loc = y @ param(ppl, "weight", np.zeros((4, 3))) + param(ppl, "bias", np.zeros(3))
        scale = param(ppl, "scale", np.ones(3))
        with ppl.plate("data", y.shape[0]):
            ppl.sample("z", ppl.dist.Normal(loc, scale).to_event(1))

    return pv.VAE(model, guide, backend).initialize(np.zeros((1, 4), np.float32))


def scalar_vae(backend, prior, encoder, decoder=None, name="z"):
    """One latent `name` for each example; each argument builds a distribution from `ppl` first."""
    ppl = get_backend(backend)
    decoder = decoder or (lambda ppl, z: ppl.dist.Normal(z * 1.0, 1.0))

    def model(y):
        with ppl.plate("data", y.shape[0]):
            ppl.sample("y", decoder(ppl, ppl.sample(name, prior(ppl))), obs=y)

    def guide(y):
        with ppl.plate("data", y.shape[0]):
            ppl.sample(name, encoder(ppl, y))

    return pv.VAE(model, guide, backend)
