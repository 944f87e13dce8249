"""Watching a run while it goes on."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ppl_vae.training.history import History
from ppl_vae.vae import VAE


@dataclass
class Progress:
    """What a callback is told after each stretch of steps. A stretch ends with each epoch."""

    vae: VAE
    """With the weights of this step, not their average. Read them, and do not change them."""
    step: int
    """The number of steps that the run has taken."""
    steps: int
    recent: History
    """The steps since the last call."""
    validation_elbo: float | None
    """The held-out ELBO, if it has just been scored."""
    stopping: bool = False

    @property
    def epoch(self) -> float:
        return self.step / self.recent.steps_per_epoch

    def stop(self) -> None:
        """End the run here. With a checkpoint, the same call of `fit` resumes it."""
        self.stopping = True


Callback = Callable[[Progress], object]


class TensorBoard:
    """A callback that logs each stretch's means, for `tensorboard --logdir folder`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError as error:
            raise ImportError(
                'This callback needs `pip install "ppl_vae[tensorboard]"`.'
            ) from error
        self.open = lambda: Writer(os.fspath(folder))
        self.writer: Writer | None = None

    def __call__(self, progress: Progress) -> None:
        self.writer = self.writer or self.open()  # so that only the process that reports makes one
        recent, step = progress.recent, progress.vae.runtime.steps_trained
        taken = ~np.isnan(recent.loss)
        scalars = {name: x[taken].mean() for name, x in recent.curves().items() if taken.any()}
        scalars["skipped"] = recent.skipped
        if progress.validation_elbo is not None:
            scalars["held_out_elbo"] = progress.validation_elbo
        for name, value in scalars.items():
            self.writer.add_scalar(name, float(value), step)
        self.writer.flush()
