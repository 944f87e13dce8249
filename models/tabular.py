"""A VAE over the columns of a table, after Nazabal, Olmos, Ghahramani and Valera (2020)."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl_vae.backends import Array, Batch
from ppl_vae.core.admitted import Admitted
from ppl_vae.data import Columns
from ppl_vae.data.arrays import is_frame
from ppl_vae.errors import DataError, require_count
from ppl_vae.likelihoods import Likelihood, Poisson, get_likelihood
from ppl_vae.nets.classes import joined
from ppl_vae.nets.heads import normal_head
from ppl_vae.nets.pairs import Networks
from ppl_vae.nets.priors import MixturePrior
from ppl_vae.nets.shifts import make_shift, shifted_mixture
from ppl_vae.vae import VAE

if TYPE_CHECKING:  # these import pandas
    from ppl_vae.data.fields import Field


class Group(NamedTuple):
    """Columns under one likelihood: one argument of the programs, and one site."""

    site: str
    fields: tuple[Field, ...]
    likelihood: Likelihood

    @property
    def width(self) -> int:
        return len(self.fields) * (self.likelihood.depth + 1)


class TabularVAE(VAE):
    """P_gen(row, z) = P_pri(z) prod_j P_dec(column j | z), over the values that a row has.

    P_pri(z) is a learned mixture of Normals, and P_enc(z | row) a diagonal Normal that sees which
    values are missing. Construct it by `from_frame`.
    """

    missing = True

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        likelihoods: Mapping[Any, str | Likelihood | None] | None = None,
        condition: Sequence[Any] = (),
        latent: int | None = None,
        components: int = 10,
        hidden: int | Sequence[int] = (64, 64),
        activation: str = "silu",
        backend: str = "pyro",
        seed: int = 0,
    ) -> TabularVAE:
        """An untrained VAE for a DataFrame's columns, with their scales and classes.

        Args:
            likelihoods: by column, in place of the one that its dtype suggests; None leaves it out.
            condition: columns that the prior, encoder and decoder see, and that are not scored.
            latent: the length of z; by default about half the number of columns.
            components: the Normals in the learned prior of z, which lets rows form clusters.
            hidden: the encoder's widths; the decoder mirrors them.
        """
        from ppl_vae.data.schema import read_schema

        chosen = {name: _as_json(spec) for name, spec in (likelihoods or {}).items()}
        fields = [dataclasses.asdict(field) for field in read_schema(frame, chosen)]
        modeled = sum(field["likelihood"] is not None for field in fields)
        latent = min(32, max(2, (modeled + 1) // 2)) if latent is None else latent
        condition = [condition] if isinstance(condition, str | int) else list(condition)
        return cls(fields, condition, latent, components, hidden, activation, backend, seed)

    def __init__(
        self,
        fields: Sequence[dict[str, Any]],
        condition: Sequence[Any],
        latent: int,
        components: int,
        hidden: int | Sequence[int],
        activation: str,
        backend: str,
        seed: int,
    ) -> None:
        from ppl_vae.data.fields import Field

        self.fields = tuple(Field(**field) for field in fields)
        modeled = [field for field in self.fields if field.likelihood]
        for name in set(condition) - {field.name for field in modeled}:
            raise DataError(f"condition= names {name!r}, which is no column that can be modeled.")
        self.scored = _grouped([field for field in modeled if field.name not in condition])
        self.given = _grouped([field for field in modeled if field.name in condition])
        if not self.scored:
            raise DataError("condition= leaves no column to model. Name fewer.")
        self.latent = require_count("latent", latent)
        own, extra = (sum(group.width for group in part) for part in (self.scored, self.given))
        networks = Networks((own + extra,), "mlp", hidden, activation, seed)
        self.encoder = networks.encoder(2 * latent)
        self.outputs = [math.prod(group.likelihood.output_shape) for group in self.scored]
        self.decoder = networks.decoder(latent + extra, (sum(self.outputs),))
        self.prior = MixturePrior(networks.rng, latent, require_count("components", components))
        self.shift = make_shift(networks.rng, extra, components)
        example = tuple(np.zeros(len(group.fields), np.float32) for group in self.groups)
        super().__init__(self.model, self.guide, backend, example=example, seed=seed)

    @property
    def groups(self) -> tuple[Group, ...]:
        """The programs' arguments in order: the scored columns, and then the conditions."""
        return (*self.scored, *self.given)

    @property
    def likelihoods(self) -> dict[Any, str]:
        """Each column's likelihood, or why it has none."""
        return {f.name: f.likelihood["name"] if f.likelihood else f.kind for f in self.fields}

    def model(self, *columns: Array) -> None:
        """P_pri(z) prod_j P_dec(column j | z), with one site for each group of like columns"""
        ppl, given = self.ppl, columns[len(self.scored) :]
        decoder = ppl.module("decoder", self.decoder)
        prior = ppl.module("prior", self.prior)
        if self.shift:
            vector = self._features(self.given, given)
            prior = shifted_mixture(prior, ppl.module("prior.shift", self.shift)(vector))
        with ppl.plate("data", columns[0].shape[0]):
            z = ppl.sample("z", prior())
            output, start = decoder(joined(ppl, z, vector) if given else z), 0
            for group, y, size in zip(self.scored, columns, self.outputs, strict=False):
                likelihood = ppl.module(f"likelihood.{group.site}", group.likelihood)
                likelihood.observe(group.site, output[:, start : start + size], y, missing=True)
                start += size

    def guide(self, *columns: Array) -> None:
        """P_enc(z | row) = N(loc(row), scale(row)^2)"""
        ppl = self.ppl
        output = ppl.module("encoder", self.encoder)(self._features(self.groups, columns))
        with ppl.plate("data", columns[0].shape[0]):
            ppl.sample("z", normal_head(ppl, output, self.latent))

    def _features(self, groups: Sequence[Group], columns: Batch) -> Array:
        pairs = zip(groups, columns, strict=True)
        parts = [g.likelihood.encoded(y, missing=True).reshape(len(y), -1) for g, y in pairs]
        return self.ppl.xp.concat(parts, axis=-1)

    def adapt(self, data: Any) -> Any:
        import pandas as pd

        from ppl_vae.data.schema import require_frame

        if type(data) is list and data and all(map(is_frame, data)):
            data = pd.concat(data)
        if isinstance(data, tuple) and not any(map(is_frame, data)):  # encoded already
            return data
        data = data[0] if isinstance(data, tuple) and len(data) == 1 else data
        require_frame(data)
        for field in self.fields:
            if field.likelihood and field.name not in data.columns:
                raise field.refuse("is not in the DataFrame. Add it, as NaN if it is unknown.")
            if field.kind == "constant" and field.name in data.columns:
                field.check_constant(data[field.name])
        encoded = ([f.encode(data[f.name]) for f in group.fields] for group in self.groups)
        return tuple(np.stack(columns, 1, dtype=np.float32) for columns in encoded)

    def clean(self, columns: Columns) -> Columns:
        if [x.shape[1:] for x in columns] != [(len(group.fields),) for group in self.groups]:
            raise DataError("A TabularVAE takes a DataFrame with the columns of from_frame's.")
        return columns

    def present(self, examples: Any, like: Admitted) -> Any:
        """A DataFrame of all of the columns."""
        import pandas as pd

        drawn = examples if isinstance(examples, tuple) else (examples,)
        values = self._by_column((*drawn, *(x[:] for x in like.columns[len(drawn) :])))
        columns = {}
        for field in self.fields:
            own = values.get(field.name, np.zeros(len(like)))
            holes = np.isnan(own)  # a condition may have some
            column = field.decode(np.where(holes, 0, own))
            columns[field.name] = column.mask(holes) if holes.any() else column
        return pd.DataFrame(columns)

    def _by_column(self, arrays: Columns) -> dict[Any, np.ndarray]:
        pairs = zip(self.groups, arrays, strict=False)
        return {f.name: x[:, i] for group, x in pairs for i, f in enumerate(group.fields)}

    def generate(self, n: int | None = None, *, like: Any = None, **options: Any) -> Any:
        """New rows. `like` is a DataFrame with the columns of `condition`, and gives its index."""
        if like is None and self.given:
            names = [field.name for group in self.given for field in group.fields]
            raise DataError(f"Pass like=, a DataFrame with the conditioning columns {names}.")
        if not is_frame(like):
            return super().generate(n, like=like, **options)
        padded = like.copy()
        for field in (field for group in self.scored for field in group.fields):
            padded[field.name] = np.nan
        frame = super().generate(n, like=padded, **options)
        rows = np.arange(len(frame)) % len(like)
        for field in (field for group in self.given for field in group.fields):
            frame[field.name] = like[field.name].iloc[rows].reset_index(drop=True)
        return frame.set_axis(like.index) if len(frame) == len(like) else frame

    def reconstruct(self, y: Any, **options: Any) -> Any:
        """As `VAE.reconstruct`, as a DataFrame. Columns that are not modeled keep their values."""
        frame = super().reconstruct(y, **options)
        if not is_frame(y):
            return frame
        for name in (f.name for f in self.fields if not f.likelihood and f.name in y.columns):
            frame[name] = y[name].reset_index(drop=True)
        return frame.set_axis(y.index)

    def impute(
        self, y: Any, *, draws: int = 1000, mean: bool = True, seed: int | None = None
    ) -> Any:
        """A copy of the DataFrame with the holes of its modeled and constant columns filled.

        A hole gets E[value | the rest of its row], or its likeliest class; see `VAE.impute`.
        """
        from ppl_vae.data.schema import require_frame

        require_frame(y)
        values, filled = self._by_column(self._imputed(y, draws, mean, seed)[1]), y.copy()
        for field in (field for field in self.fields if field.name in y.columns):
            if field.name in values or field.kind == "constant":
                guesses = field.decode(values.get(field.name, np.zeros(len(y))))
                filled[field.name] = field.filled(y[field.name], guesses)
        return filled


def _as_json(spec: str | Likelihood | None) -> dict[str, Any] | None:
    if spec is None:
        return None
    if getattr(spec, "size_factor", False):
        raise ValueError("A column takes no size factor. Name the column of sizes in condition=.")
    return spec.to_json() if isinstance(spec, Likelihood) else {"name": spec}


def _grouped(fields: list[Field]) -> tuple[Group, ...]:
    alike: dict[str, list[Field]] = {}
    for field in fields:
        alike.setdefault(json.dumps(field.likelihood, sort_keys=True), []).append(field)
    groups: list[Group] = []
    for key, members in alike.items():
        spec = json.loads(key)
        if members[0].kind == "real":
            spec["unit"] = [field.unit for field in members]
            spec["floor"] = [max(field.floor, spec.get("floor", 0)) for field in members]
        likelihood = get_likelihood(spec, (len(members),))
        if isinstance(likelihood, Poisson):
            means = [field.center + 0.01 for field in members]
            likelihood.log_rate = np.log(means, dtype=np.float32)
        twins = sum(group.likelihood.name == likelihood.name for group in groups)
        site = f"{likelihood.name}_{twins + 1}" if twins else likelihood.name
        groups.append(Group(site, tuple(members), likelihood))
    return tuple(groups)
