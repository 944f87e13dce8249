"""What the families over arrays share: layouts, missing values, conditions and size factors."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Batch
from ppl_vae.backends.site import pad_right
from ppl_vae.data import Columns, to_host
from ppl_vae.data.arrays import is_frame
from ppl_vae.data.frames import in_order
from ppl_vae.data.images import channels_last
from ppl_vae.errors import DataError
from ppl_vae.likelihoods import Bernoulli, Likelihood, get_likelihood
from ppl_vae.models.conditions import Condition
from ppl_vae.nets import MLP, Linear
from ppl_vae.nets.arguments import read_sizes
from ppl_vae.nets.classes import joined
from ppl_vae.nets.pairs import Networks
from ppl_vae.nets.shifts import make_shift
from ppl_vae.vae import VAE

WIDEST_AT_A_HIGH_RATE = 512
Conditioning = int | dict[str, Any] | Condition | None


class Family(VAE):
    """Its programs take `(y, *given)`, where `given` is the condition and then any size factor.

    A subclass calls `declare`, builds its networks, and calls `assemble`. Its guide reads the data
    through `features`, and its model ends in `observe`.
    """

    given_shape: tuple[int, ...]

    bears_high_rate = False

    def declare(
        self,
        shape: int | Sequence[int],
        likelihood: str | Likelihood,
        missing: bool = False,
        condition: Conditioning = None,
        axes: int = 0,
    ) -> None:
        """Read the arguments that all families share.

        The networks convolve over `axes` axes. With 2, an image's channels go last inside.
        """
        self.given_shape = read_sizes("shape", shape)
        self.shape = channels_last(self.given_shape) if axes == 2 else self.given_shape
        self.likelihood = get_likelihood(likelihood, self.shape)
        self.missing, self.condition, self.axes = bool(missing), Condition.of(condition), axes
        self.given = self.condition.example()
        if getattr(self.likelihood, "size_factor", False):
            self.given["size"] = np.ones((), np.float32)

    def assemble(self, backend: str, seed: int, *own: np.ndarray, **options: Any) -> None:
        """End the constructor: make the VAE, with `options` as for `VAE`.

        `own` are examples of the family's own arguments between y and `given`.
        """
        example = (np.zeros(self.shape, np.float32), *own, *self.given.values())
        model, guide = options.pop("programs", None) or (self.model, self.guide)
        VAE.__init__(self, model, guide, backend, example=example, seed=seed, **options)

    @property
    def encoder_shape(self) -> tuple[int, ...]:
        """What `features` gives for one example."""
        depth, extra = self.likelihood.depth + self.missing, self.condition.width("encoder")
        if depth == 1 and not extra:
            return self.shape
        return (*self.shape[: self.axes], math.prod(self.shape[self.axes :]) * depth + extra)

    def networks(
        self, network: str, hidden: Any, activation: str, seed: int, ours: bool = True
    ) -> Networks:
        """The maker of its networks; they are not all `ours` if the user brings one."""
        networks = Networks(self.shape, network, hidden, activation, seed)
        narrow = (
            ours and network == "mlp" and max(networks.widths, default=0) <= WIDEST_AT_A_HIGH_RATE
        )
        self.bears_high_rate = narrow and isinstance(self.likelihood, Bernoulli)
        return networks

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """Narrow MLPs on bits bear twice the usual rate, and gain nats by it in a short run."""
        return {"lr": 4e-3} if self.bears_high_rate else {}

    def encoders(self, networks: Networks, hidden: int | Sequence[int] | None = None) -> Networks:
        """Networks from `features`, on the same stream of random numbers."""
        encoders = dataclasses.replace(
            networks, shape=self.encoder_shape, hidden=networks.hidden if hidden is None else hidden
        )
        encoders.rng = networks.rng
        return encoders

    def features(self, y: Array, given: Batch) -> Array:
        """The data, its mask and the condition; further channels of an image, or one vector."""
        x = self.likelihood.encoded(y, self.missing)
        if self.encoder_shape == self.shape:
            return x
        grid = self.encoder_shape[:-1]
        x = x.reshape(len(y), *grid, -1)
        if not self.condition.width("encoder"):
            return x
        vector = self.condition.vector(self.ppl, given)
        return joined(self.ppl, x, vector.reshape(len(y), *[1] * len(grid), -1))

    def code(self, z: Array, given: Batch, positions: int = 0) -> Array:
        """Latent vectors on a grid of `positions` axes, each with the decoder's condition."""
        if not self.condition.width("decoder"):
            return z
        vector = self.condition.vector(self.ppl, given)
        return joined(self.ppl, z, vector.reshape(len(vector), *[1] * positions, -1))

    def prior_shift(self, rng: np.random.Generator, outputs: int) -> Linear | None:
        """A layer from the condition to the prior's parameters, if the prior sees it."""
        return make_shift(rng, self.condition.width("prior"), outputs)

    def shifted(self, parameters: Array, shift: Linear | None, given: Batch) -> Array:
        """The prior's `parameters` + shift(condition), for a layer from `prior_shift`."""
        if shift is None:
            return parameters
        vector = self.condition.vector(self.ppl, given)
        return parameters + self.ppl.module("prior.shift", shift)(vector)

    def bound_likelihood(self, given: Batch, positions: int = 0) -> Likelihood:
        """The likelihood with its weights and sizes, for outputs at `positions` further axes."""
        likelihood = self.ppl.module("likelihood", self.likelihood)
        if "size" in self.given:
            log_size = self.ppl.xp.log(given[-1] + 1e-30)  # a blank stand-in has size 0
            likelihood.log_size = pad_right(log_size, positions + len(likelihood.shape))
        return likelihood

    def observe(self, output: Any, y: Array, given: Batch, batch_dims: int = 1) -> Array:
        """Inside the data plate, the site "y" for a decoder's output or distribution."""
        return self.bound_likelihood(given).observe("y", output, y, self.missing, batch_dims)

    def draw_or_mean(self, decoder: Any, mean: bool) -> Array:
        """In a sampler, a draw of y from P_dec, or its mean."""
        return self.ppl.point_estimate(decoder) if mean else self.ppl.sample("y", decoder)

    def adapt(self, data: Any) -> Any:
        if self.condition.classes and isinstance(data, tuple) and len(data) > 1:
            return (data[0], self.condition.numbered(data[1]), *data[2:])
        return data

    def clean(self, columns: Columns) -> Columns:
        return (columns[0], *self.clean_given(columns[1:], ("y",)))

    def clean_given(self, given: Columns, before: tuple[str, ...]) -> Columns:
        if len(given) != len(self.given):
            raise DataError(
                f"This VAE's data is ({', '.join([*before, *self.given])}), and it was given "
                f"{len(before) + len(given)} arrays. Pass those, or change its condition=."
            )
        return tuple(map(self.condition.checked, self.given, given))

    def last_decoder(self) -> tuple[str, Any]:
        """The network whose output the likelihood reads, after its module's name."""
        return "decoder", getattr(self, "decoder", None)

    def start(self, batch: Columns) -> None:
        """Without the data's mean in its last bias, a decoder spends latents on learning that."""
        y, size = batch[0], batch[-1] if "size" in self.given else None
        values = {f"likelihood.{name}": x for name, x in self.likelihood.start(y, size).items()}
        (module, net), store = self.last_decoder(), self.runtime.store
        if isinstance(net, MLP) and (resting := self.likelihood.resting_output(y)) is not None:
            bias = f"{module}.layers.{len(net.layers) - 1}.bias"
            if bias in store.weights and store.weights[bias].shape == (resting.size,):
                values[bias] = resting.ravel()
        for name, value in values.items():
            if not self.ppl.to_numpy(store.weights[name]).any():  # or it has been trained
                store.assign({name: value})

    def generate(
        self, n: int | None = None, *, like: Any = None, mean: bool = False,
        seed: int | None = None, **given: Any,
    ) -> Any:  # fmt: skip
        """As `VAE.generate`, with `label=`, `covariates=` and `size=`: one entry, or one a row."""
        return super().generate(n, like=self._like(like, given, n), mean=mean, seed=seed)

    def decode(
        self, z: Any, *, like: Any = None, mean: bool = False, seed: int | None = None, **given: Any
    ) -> Any:
        """As `VAE.decode`, with the conditions of `generate`."""
        rows = len(next(iter(z.values()), ()) if isinstance(z, dict) else z) if given else None
        return super().decode(z, like=self._like(like, given, rows), mean=mean, seed=seed)

    def condition_examples(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """The arguments after y that a call of `generate` must have; it may add to `given`."""
        return self.given

    def conditions(self, given: dict[str, Any], rows: int | None) -> Columns:
        """The arguments after y, from those of `generate`; for `rows` examples, if that is set."""
        like = self._like(None, given, rows)
        arrays = self.clean_given(like[1:], ("y",)) if like else ()
        return tuple(x[np.arange(rows or len(x)) % len(x)] for x in arrays)

    def _like(self, like: Any, given: dict[str, Any], rows: int | None) -> Any:
        given = {name: value for name, value in given.items() if value is not None}
        wanted = self.condition_examples(given)
        if not given and (like is not None or not wanted):
            return like
        if like is not None or given.keys() != wanted.keys():
            raise DataError(
                f"This VAE is conditioned on {list(wanted)}, and was given {list(given)}. Pass "
                f"each by its name{'' if like is None else ', and leave like= out'}."
            )
        arrays = []
        for index, (name, example) in enumerate(wanted.items(), 1):
            value = given[name]
            if is_frame(value):
                value = in_order(value, dict(self.runtime.column_names), index)
            value = [value] if np.ndim(value) == 0 else value
            value = to_host(self.condition.numbered(value) if name == "label" else value, name)
            arrays.append(value[None] if example.size > 1 and value.ndim == 1 else value)
        longest = max(map(len, arrays))
        if any(len(x) not in (1, longest) for x in arrays) or longest > (rows or longest):
            raise DataError(f"Pass one entry of each of {list(given)}, or one for each example.")
        blank = np.broadcast_to(np.float32(0), (longest, *(self.given_shape)))
        return (blank, *(np.broadcast_to(x, (longest, *x.shape[1:])) for x in arrays))


def refuse(family: str, option: str, asked: object, reason: str) -> None:
    if asked:
        raise ValueError(f"{family} takes no {option}: {reason}.")
