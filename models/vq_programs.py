"""The model and guide of van den Oord, Vinyals and Kavukcuoglu's VQ-VAE (2017)."""

import math
from typing import Any

import numpy as np
from array_api_compat import device

from ppl_vae.backends import Array, Batch
from ppl_vae.errors import ProgramError
from ppl_vae.likelihoods.averages import is_affine
from ppl_vae.models.family import Family
from ppl_vae.models.vq_enumerated import Enumerated
from ppl_vae.nets.quantizers import Quantizer, Soft, note_usage
from ppl_vae.nets.tiling import Tiling
from ppl_vae.nets.tokens import Predictor, Tokens
from ppl_vae.nets.transformer import Transformer
from ppl_vae.objectives import EMVAE


class VQPrograms(Family):
    """The programs of `VQVAE`: at each position a vector h, and the code nearest to it."""

    codes: int
    """K"""
    positions: int
    token_shape: tuple[int, ...]
    tiling: Tiling
    encoder: Any
    quantizer: Quantizer
    decoder: Any
    prior: Transformer | None
    """None in the first stage."""
    summed: Enumerated | None
    """The programs that stand in for the sampled ones, where the codes are summed out."""
    commitment: float
    temperature: float

    def sampled_model(self, y: Array, *given: Array, training: bool) -> Array:
        """P_pri(codes) P_dec(y | the codes' vectors)"""
        ppl, quantizer = self.ppl, self.bound_quantizer()
        with ppl.plate("data", y.shape[0]):
            vectors = quantizer.lookup(ppl.sample("codes", self.code_prior(y)))
            if training and self.straight_through:  # the guide's equal vectors carry a gradient
                vectors = ppl.sample("vectors", ppl.dist.Delta(vectors, event_dim=2).mask(False))
            return self.observe(self.decoded(vectors, given), self.tiling.cut(ppl.xp, y), given)

    def sampled_guide(self, y: Array, *given: Array, training: bool) -> None:
        """P_enc(codes | y): 1 at the nearest codes, or a soft encoder's Categorical at each."""
        ppl, quantizer, h = self.ppl, self.bound_quantizer(), self.encoded(y, *given)
        if self.soft:
            logits = self.soft_logits(quantizer, h)
            with ppl.plate("data", y.shape[0]):
                ppl.sample("codes", ppl.dist.Categorical(logits=logits).to_event(1))
            return
        codes = quantizer.nearest(h)
        learns = training and self.straight_through
        vectors, distances = quantizer.learn(h, codes) if learns else (None, None)
        with ppl.plate("data", y.shape[0]):
            ppl.sample("codes", ppl.dist.Delta(codes, event_dim=1))
            if learns:
                ppl.sample("vectors", ppl.dist.Delta(vectors, event_dim=2).mask(False))
                weight = self.commitment * math.prod(self.shape) / quantizer.size
                ppl.penalty("commitment", weight * ppl.xp.mean(distances, axis=1), in_guide=True)

    @property
    def soft(self) -> bool:
        return isinstance(self.quantizer, Soft)

    @property
    def affine(self) -> bool:
        """Whether one matrix product gives the mean log-likelihood over all states."""
        return is_affine(self.likelihood) and not self.missing

    @property
    def straight_through(self) -> bool:
        return not (self.soft or self.prior)

    def bound_quantizer(self) -> Any:
        quantizer = self.ppl.module("codebook", self.quantizer)
        if self.prior:
            quantizer.vectors = self.ppl.stop_gradient(quantizer.vectors)
        return quantizer

    def encoded(self, y: Array, *given: Array) -> Array:
        """h, as (rows, positions, code size)."""
        h = self.ppl.module("encoder", self.encoder)(self.features(y, given))
        size = self.quantizer.size
        if h.shape[-1] % size or math.prod(h.shape[1:]) != self.positions * size:
            wanted = ("rows", *self.token_shape, size)
            raise ProgramError(f"The encoder returns shape {tuple(h.shape)}. Return {wanted}.")
        h = h.reshape(-1, self.positions, size)
        return self.ppl.stop_gradient(h) if self.prior else h

    def soft_logits(self, quantizer: Quantizer, h: Array) -> Array:
        """ln P_enc(k | y) = ln softmax(-|h - vector k|^2 / temperature) at each position"""
        logits = self.ppl.nn.log_softmax(quantizer.closeness(h) / self.temperature)
        note_usage(self.ppl, self.ppl.xp.mean(self.ppl.xp.exp(logits), axis=(0, 1)))
        return logits

    def outputs(self, vectors: Array) -> Array:
        """The decoder's flat output for each unit, from (rows, positions, code size)."""
        own = () if self.tiling.local else self.token_shape
        inputs = vectors.reshape(-1, *own, vectors.shape[-1])
        return self.ppl.module("decoder", self.decoder)(inputs).reshape(len(inputs), -1)

    def decoded(self, vectors: Array, given: Batch) -> Any:
        """P_dec(y | codes), over what `tiling.cut` gives."""
        likelihood = self.bound_likelihood(given, positions=int(self.tiling.local))
        outputs = self.outputs(self.code(vectors, given, positions=1))
        if self.tiling.local:
            return likelihood(outputs.reshape(*vectors.shape[:2], -1), 2).to_event(1)
        return likelihood(outputs)

    def code_prior(self, like: Array) -> Any:
        """P_pri(codes): uniform, or in the second stage prod_t P(code_t | codes before it)."""
        if self.prior:
            return self.ppl.distribution(Tokens(self.predictor(), self.positions, like))
        even = self.ppl.xp.zeros(self.codes, device=device(like))
        return self.ppl.dist.Categorical(logits=even).expand((self.positions,)).to_event(1)

    def predictor(self) -> Predictor:
        return Predictor(self.ppl, self.ppl.module("prior", self.prior), self.codes, self.codes)

    def training_programs(self) -> Any:
        """The ELBO's mean over all states as one matrix product, where there is one."""
        if self.summed and self.affine:
            return self.summed.mean_model, self.summed.mean_guide
        return None

    def fit_defaults(self, steps: int, trained: int) -> dict[str, Any]:
        """The ELBO's gradient through sampled codes is too noisy to train by."""
        sampled = self.soft and not (self.summed or self.prior)
        return {"lr": 4e-3} | ({"objective": EMVAE(5, wake=0.5)} if sampled else {})

    def stored_codebook(self) -> dict[str, np.ndarray]:
        arrays = self.runtime.store.weights | self.runtime.store.buffers
        return self.ppl.to_numpy({n: arrays[n] for n in sorted(arrays) if n.startswith("codebook")})
