"""Undoing noise: from a denoiser's output to an estimate of the signal, and to a cleaner level."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_vae.backends import Array, Backend
from ppl_vae.backends.site import pad_right
from ppl_vae.errors import ProgramError
from ppl_vae.nets.arithmetic import clipped, constant, straight_through
from ppl_vae.nets.schedules import signal_and_noise


@dataclass(frozen=True)
class Reverse:
    """A registered denoiser. It predicts "noise", eps, or "v" = signal eps - noise x."""

    ppl: Backend
    net: Any
    prediction: str
    bounded: bool
    labels: Array | None = None
    guidance: float = 1.0
    """The output is unconditional + guidance (conditional - unconditional) (Ho and Salimans)."""

    def output(self, z: Array, log_snr: Array) -> Array:
        """`log_snr` is one number, or one for each row."""
        xp = self.ppl.xp
        inputs = [z, xp.broadcast_to(log_snr, z.shape[:1])]
        inputs += [] if self.labels is None else [self.labels]
        if self.guidance != 1:
            unconditional = (*inputs[:2], xp.full_like(inputs[2], -1))
            inputs = [xp.concat(pair) for pair in zip(inputs, unconditional, strict=True)]
        output = self.net(*inputs)
        if getattr(output, "shape", None) != inputs[0].shape:
            raise ProgramError(
                f"The denoiser returns {getattr(output, 'shape', type(output).__name__)} for z of "
                f"shape {tuple(inputs[0].shape)}. Return an array of that shape."
            )
        if self.guidance == 1:
            return output
        return self.guidance * output[: len(z)] + (1 - self.guidance) * output[len(z) :]

    def target(self, x: Array, eps: Array, log_snr: Array) -> Array:
        """The output of a perfect denoiser."""
        signal, noise = signal_and_noise(self.ppl, log_snr, x)
        return signal * eps - noise * x if self.prediction == "v" else eps

    def estimate(self, z: Array, log_snr: Array, output: Array) -> Array:
        signal, noise = signal_and_noise(self.ppl, log_snr, z)
        if self.prediction == "v":
            return signal * z - noise * output
        return (z - noise * output) / signal

    def in_range(self, x: Array) -> Array:
        """Clipping an estimate to the data's range can only bring it nearer.

        The decoder takes it unclipped: through a clip, its gradient would push on for ever.
        """
        return straight_through(self.ppl, clipped(self.ppl.xp, x, -1, 1), x) if self.bounded else x

    def step(
        self, z: Array, x: Array, log_snr: Array, rise: Array, ancestral: bool = True
    ) -> tuple[Array, Array]:
        """The loc and scale of z at a log-SNR higher by `rise`, given an estimate x.

        Ancestral, it is the encoder's own posterior; otherwise DDIM's (Song, Meng and Ermon 2021),
        which keeps all of the noise that it finds.
        """
        xp, rise = self.ppl.xp, pad_right(rise, z.ndim - rise.ndim)
        signal, noise = signal_and_noise(self.ppl, log_snr, z)
        next_signal, next_noise = signal_and_noise(self.ppl, log_snr + rise, z)
        x = self.in_range(x)
        forgotten = rise if ancestral else 0 * rise
        kept = xp.exp(-forgotten / 2) * next_noise / noise
        loc = next_signal * x + kept * (z - signal * x)
        return loc, next_noise * xp.sqrt(-xp.expm1(-forgotten))

    def run(self, z: Array, log_snr: np.ndarray, ancestral: bool) -> Array:
        """Step through rising log-SNRs, the first of which is z's; return the last estimate."""
        ppl = self.ppl
        table = constant(ppl, np.c_[log_snr, np.r_[np.diff(log_snr), 0]], z)

        def advance(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            z, (at, rise) = state[0], ppl.nn.embed(table, index)
            x = self.estimate(z, at, self.output(z, at))
            loc, scale = self.step(z, x, at, rise, ancestral)
            return loc + scale * ppl.normal(z) if ancestral else loc, x

        with ppl.in_tf32():
            return ppl.loop(len(log_snr), advance, (z, z))[1]
