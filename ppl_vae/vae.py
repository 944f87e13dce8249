"""A VAE: a model, a guide, and the weights of both."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ppl_vae import checkpoint
from ppl_vae.backends import Backend, get_backend
from ppl_vae.backends.protocol import Program
from ppl_vae.core import imputation, sampling
from ppl_vae.core.admitted import Admitted
from ppl_vae.core.exposed import Exposed, data_arguments
from ppl_vae.core.runtime import Runtime
from ppl_vae.core.settings import CODE, read_settings
from ppl_vae.data import Columns, Intake, blank
from ppl_vae.data.frames import in_given_order, like_frame
from ppl_vae.data.images import laid_out
from ppl_vae.errors import CheckpointError, require_choice, require_count


class Bound(NamedTuple):
    """Programs whose ELBO is a family's own lower bound on log p(y), and what to call it."""

    label: str
    model: Program
    guide: Program


class VAE:
    """P_gen(y, z) as a model and P_enc(z | y) as a guide, both functions of a batch.

    Args:
        model: a plain Pyro or NumPyro program, which observes the data.
        guide: one with the same arguments, which draws the model's latents.
        backend: "pyro" or "numpyro".
        params: trained values for all parameters, such as NumPyro's `svi.get_params(state)`.
        kwargs: keyword arguments for both programs.
        eval_kwargs: those that replace them outside training, such as `{"train": False}`.
        binarize: "dynamic" redraws each value of the first argument as a Bernoulli on each use;
            "threshold" cuts it at a half.
        training_only: sites that enter the loss and no reported score.
        encoder_owns: prefixes of weights that the model uses and the encoder's step trains.
        example: one example of each argument; the VAE is then ready before it sees data.
        seed: fixes the initial weights and all later noise.

    A family is a subclass that passes its own `model` and `guide` methods, and may override the
    members whose docstrings start with "Hook".
    """

    families: ClassVar[dict[str, type[VAE]]] = {}
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    exact_encoder: bool = False
    """Hook: the guide is the model's true posterior, so the gap is zero."""
    footprint: int = 0
    """Hook: the values that its networks hold at once for one example, which sizes the blocks."""
    refusal: str | None = None
    """Hook: why only the shortcuts below can be run, and what to do instead."""
    frozen: tuple[str, ...] = ()
    """Hook: prefixes of the weights and running state that `fit` leaves as they are."""
    missing: bool = False
    """Hook: its programs take NaN in the first argument for a missing value."""
    given_shape: tuple[int, ...] | None = None
    """Hook: the layout in which users want an example back, if the programs use another."""

    def training_programs(self) -> tuple[Program, Program] | None:
        """Hook: a cheaper model and guide with the same expected ELBO, for `fit`."""
        return None

    def bound(self) -> Bound | None:
        """Hook: what `evaluate` reports where importance sampling does not apply."""
        return None

    def sampler(self) -> Program | None:
        """Hook: a function from a batch to as many new examples, for `generate`."""
        return None

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """Hook: the `objective`, peak `lr`, `clip` or `average` of a run that names none."""
        return {}

    def start(self, batch: Columns) -> None:
        """Hook: set weights from a sample of the data, before the first training step."""

    def adapt(self, data: Any) -> Any:
        """Hook: turn what users hold, or a batch of it, into arrays, if there is an `example`."""
        return data

    def clean(self, columns: Columns) -> Columns:
        """Hook: check the data and put it in order, for a family that has an `example`."""
        return columns

    def present(self, examples: Any, like: Admitted) -> Any:
        """Hook: put new examples into the form in which users hold theirs."""
        if isinstance(examples, tuple):
            return (self.present(examples[0], like), *examples[1:])
        fits = isinstance(examples, np.ndarray) and examples.shape[1:] == like.intake.shape
        return laid_out(examples, like.given_shape) if fits else examples

    def __init_subclass__(cls) -> None:
        VAE.families[_family_name(cls)] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        vae = super().__new__(cls)
        vae._arguments = args, kwargs
        return vae

    def __init__(
        self,
        model: Program,
        guide: Program,
        backend: str = "pyro",
        *,
        params: Mapping[str, Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        eval_kwargs: Mapping[str, Any] | None = None,
        binarize: str | None = None,
        training_only: Iterable[str] = (),
        encoder_owns: Iterable[str] = (),
        example: Any = None,
        seed: int = 0,
    ) -> None:
        if not (callable(model) and callable(guide)):
            raise TypeError("model and guide must be functions of a batch, such as model(y).")
        require_choice("binarize", binarize, [None, "dynamic", "threshold"])
        self.backend, self.encoder_owns = backend, _names(encoder_owns)
        bound = self.bound()
        pairs = {
            "full": (model, guide),
            "training": self.training_programs(),
            "bound": bound and bound[1:],
        }
        arguments, open_ended = data_arguments(model, kwargs or {})
        intake = Intake(binarize=binarize, arguments=None if open_ended else arguments or None)
        if example is not None:
            parts = example if isinstance(example, tuple) else (example,)
            example = tuple(np.asarray(part)[None] for part in parts)
            floats = tuple(i for i, part in enumerate(example) if part.dtype.kind == "f")
            intake = Intake(
                example[0].shape[1:], binarize, floats, self.clean, self.adapt,
                max(arguments, len(example)), self.missing,
            )  # fmt: skip
        self.runtime = Runtime(
            backend,
            {role: pair for role, pair in pairs.items() if pair},
            "user" if type(self) is VAE else "family",
            require_count("seed", seed, least=0),
            intake,
            kwargs,
            eval_kwargs,
            frozenset(_names(training_only)),
            self.encoder_owns,
            footprint=self.footprint,
            refusal=self.refusal,
        )
        # Stock handlers and SVI get programs that read and train this VAE's weights.
        self.model: Program = Exposed(self.runtime, model)
        self.guide: Program = Exposed(self.runtime, guide)
        if params is not None:
            self.runtime.store.set_params(params, complete=True)
        if example is not None:
            self.runtime.admit(example, "training")

    @property
    def ppl(self) -> Backend:
        """The back end: the statements `sample`, `plate`, `param` and `module`, `dist` and `xp`."""
        return get_backend(self.backend)

    def initialize(self, data: Any) -> Self:
        """Find the weights of users' programs by running them. Any call with data does this."""
        self.runtime.admit(data, "training")
        return self

    def to(self, device: str | None = None) -> Self:
        """Move the weights to "cpu", "cuda" or "cuda:1"; by default, to the GPU if there is one."""
        self.runtime.move(None if device == "all" else device)
        return self

    @property
    def params(self) -> dict[str, Any]:
        """A copy of each parameter's constrained value, and of running state, by site name."""
        if not (self.runtime.discovered or self.runtime.store.params()):
            self.initialize(self.runtime.stand_in("params"))
        return self.runtime.store.params()

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Take values in the form of `params`, or of NumPyro's `svi.get_params(state)`."""
        self.runtime.store.set_params(params, complete=False)

    def generate(
        self, n: int | None = None, *, like: Any = None, mean: bool = False, seed: int | None = None
    ) -> Any:
        """Draw new examples from P_gen(y), by z ~ P_pri(z) and then y ~ P_dec(y | z).

        Args:
            n: their number; by default, one for each row of `like`, or else one.
            like: a batch that supplies shapes and conditioning; its rows repeat up to `n`.
            mean: give E[y | z] for each drawn z.
            seed: fixes the draw. Without it, each call draws afresh.
        """
        data, sampler = self._template("generate", like, n), self.sampler()
        if sampler and not mean:
            drawn = self._over(data, sampling.run_sampler, (sampler,), {}, seed)["sample"]
            return self.present(drawn, data)
        return self._like_data(self._decode(data, {}, mean, seed), data, like)

    def encode(self, y: Any, *, mean: bool = False, seed: int | None = None) -> Any:
        """Draw z from P_enc(z | y), or give its mean. Several latents come as a dictionary."""
        data = self._admit(y)
        latents = tuple(data.layout.latents(local=True))
        means = (*data.layout.run.guide.sites, *latents) if mean else ()
        draw = sampling.run_guide if sampling.guide_suffices(data.layout) else sampling.encode
        values = self._over(data, draw, (means,), {}, seed)
        return sampling.single_or_all({name: values[name] for name in latents})

    def decode(
        self, z: Any, *, like: Any = None, mean: bool = False, seed: int | None = None
    ) -> Any:
        """Draw y from P_dec(y | z), or give its mean. Latents left out come from the prior."""
        latents = sampling.read_latents(self._template("decode", like), z)
        data = self._template("decode", like, len(next(iter(latents.values()))))
        return self._like_data(self._decode(data, latents, mean, seed), data, like)

    def reconstruct(self, y: Any, *, mean: bool = False, seed: int | None = None) -> Any:
        """Draw z from the encoder and a new y from the decoder, or take the mean of each."""
        data = self._admit(y)
        sampling.refuse_leaks(data, "reconstruct")
        means = tuple(data.layout.run.guide.sites | data.layout.observed) if mean else ()
        settings = (means, tuple(data.layout.run.model.of_kind("latent")), ())
        drawn = self._over(data, sampling.decode, settings, {}, seed)
        return self._like_data(drawn, data, y)

    def impute(
        self, y: Any, *, draws: int = 1000, mean: bool = True, seed: int | None = None
    ) -> Any:
        """A copy of `y` whose missing values are filled, from `draws` weighted draws of z.

        A hole gets E[y | observed values], or its likeliest class. With `mean=False` a row's holes
        get one joint draw, so that repeated calls give multiple imputations.
        """
        data, filled = self._imputed(y, draws, mean, seed)
        result = self.present(filled if len(filled) > 1 else filled[0], data)
        return like_frame(result, y, self.runtime.column_names)

    def _imputed(
        self, y: Any, draws: int, mean: bool, seed: int | None
    ) -> tuple[Admitted, Columns]:
        data, draws = self._admit(y), require_count("draws", draws)
        return data, imputation.impute(data, draws, mean, self._seed(seed))

    def generator_joint(
        self, n: int | None = None, *, like: Any = None, seed: int | None = None
    ) -> dict[str, np.ndarray]:
        """Draw from P_gen(y, z) = P_pri(z) P_dec(y | z), by site name."""
        return self._decode(self._template("generator_joint", like, n), {}, False, seed)

    def encoder_joint(self, y: Any, *, seed: int | None = None) -> dict[str, np.ndarray]:
        """Draw from P_enc(y, z) = Pop(y) P_enc(z | y), by site name."""
        return self._over(self._admit(y), sampling.encode, ((),), {}, seed)

    def apply(self, program: Program, *arrays: np.ndarray, seed: int | None = None) -> Any:
        """Run a function of batches on this VAE's weights, in evaluation mode, over all rows.

        It may use `ppl.module` and ambient noise, and returns an array or a dictionary of them.
        It is compiled once for each `program` that compares equal.
        """
        known = self.runtime.admit(self.runtime.stand_in("apply"), "bound")
        data = replace(known, columns=arrays, intake=Intake())
        return self._apply(program, data, seed)

    def _apply(self, program: Program, data: Admitted, seed: int | None) -> Any:
        data = replace(data, layout=replace(data.layout, marked=()))  # nothing is enumerated
        return sampling.single_or_all(self._over(data, sampling.run_sampler, (program,), {}, seed))

    def _like_data(self, drawn: dict[str, np.ndarray], data: Admitted, given: Any) -> Any:
        examples = self.present(sampling.as_data(data, drawn), data)
        return in_given_order(examples, given, self.runtime.column_names)

    def _admit(self, y: Any) -> Admitted:
        data = self.runtime.admit(y)
        data.check_values()
        data.check_coupling(scoring=True)
        return data

    def _template(self, routine: str, like: Any, rows: int | None = None) -> Admitted:
        data = self.runtime.admit(self.runtime.stand_in(routine) if like is None else like)
        if like is None and self.given_shape:
            data = replace(data, given_shape=self.given_shape)
        if not (routine == "generate" and self.sampler()):
            sampling.refuse_leaks(data, routine)
        return sampling.template(data, routine, like is not None, rows)

    def _decode(
        self, data: Admitted, latents: dict[str, np.ndarray], mean: bool, seed: int | None
    ) -> dict[str, np.ndarray]:
        layout, axes = data.layout, sampling.row_axes(data, latents)
        # Latents that all examples share have been learned: they come from the guide.
        settings = (
            tuple(layout.observed) if mean else (),
            tuple(layout.latents(local=False)),
            axes,
        )
        return self._over(data, sampling.decode, settings, latents, seed)

    def _over(
        self, data: Admitted, fn: Any, settings: Any, latents: Any, seed: int | None
    ) -> dict[str, np.ndarray]:
        return sampling.over_rows(data, fn, settings, latents, self._seed(seed))

    def _seed(self, seed: int | None) -> int:
        return self.runtime.next_seed() if seed is None else require_count("seed", seed, least=0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint folder. An earlier one there is replaced whole or not at all.

        Of processes that have trained together, only the first one writes.
        """
        runtime, store = self.runtime, self.runtime.store
        if not runtime.discovered:
            self.initialize(runtime.stand_in("save"))
        if runtime.rank == 0:
            arrays = self.ppl.to_numpy(store.weights | store.buffers | store.constants)
            checkpoint.write(Path(path), self.description(), weights=arrays)

    def description(self) -> dict[str, Any]:
        """What a checkpoint says of this VAE, beside its weights."""
        settings = self.settings()
        return {
            "family": _family_name(type(self)),
            "arguments": None if CODE in settings.values() else settings,
            "backend": self.backend,
            "signature": self.runtime.signature,
            "column_names": self.runtime.column_names,
            "steps_trained": self.runtime.steps_trained,
        }

    def load_weights(self, path: str | os.PathLike[str]) -> Self:
        """Restore a checkpoint into this VAE, whose weights must match in name and shape."""
        self._restore(*checkpoint.read(Path(path), ("signature", "steps_trained")))
        return self

    def _restore(self, arrays: checkpoint.Arrays, saved: dict[str, Any]) -> None:
        if not self.runtime.discovered:
            self.initialize(blank(saved["signature"]))
        store = self.runtime.store
        ours = store.weights | store.buffers | store.constants
        for name in sorted(ours.keys() | arrays.keys()):
            shapes = [tuple(x[name].shape) if name in x else "absent" for x in (arrays, ours)]
            if shapes[0] != shapes[1]:
                raise CheckpointError(
                    f"Weight {name!r} is {shapes[0]} in the checkpoint and {shapes[1]} in this "
                    "VAE. Construct the VAE as it was when it was saved."
                )
        store.assign(arrays)
        self.runtime.steps_trained = saved["steps_trained"]
        self.runtime.column_names = saved.get("column_names") or {}

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments as JSON, defaults included; `CODE` stands for the rest."""
        return read_settings(self, *self._arguments)


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _family_name(cls: type) -> str:
    built_in = cls.__module__.startswith("ppl_vae.")
    return cls.__name__ if built_in else f"{cls.__module__}.{cls.__qualname__}"
