"""`Diffusion` beside diffusers, both around diffusers' U-Net on 32 x 32 x 3, from one start.

Training takes the plain squared error of the noise. Sampling takes DDIM's last steps from one z.
"""

import functools
import math
from typing import Any

import numpy as np
from measure import Job, Lap, Row, Settings, Table, fit_with, of_calls, of_training
from workloads import Task, bits

from ppl_vae.models import Diffusion

SHAPE = (3, 32, 32)
WAYS: dict[str, dict[str, Any]] = {
    "diffusers": {},
    "diffusers, compiled": {"compile": True},
    "**Diffusion**": {"precision": "float32"},
    "**Diffusion**, fused": {"precision": "float32", "fuse": True},
    "diffusers, bf16": {"bf16": True},
    "**Diffusion**, bf16": {"precision": "bf16"},
}


def denoiser(settings: Settings) -> Any:
    import torch
    from diffusers import UNet2DModel

    class Denoiser(UNet2DModel):
        def forward(self, z: Any, log_snr: Any) -> Any:
            return super().forward(z.contiguous(memory_format=torch.channels_last), log_snr).sample

    torch.manual_seed(0)
    widths, depth = settings.pick(((32, 32), 1), ((32, 64), 1), ((64, 128, 128), 2))
    net = Denoiser(
        32,
        block_out_channels=widths,
        layers_per_block=depth,
        down_block_types=["DownBlock2D"] * len(widths),
        up_block_types=["UpBlock2D"] * len(widths),
    )
    return net.to(settings.device, memory_format=torch.channels_last)


def peer(net: Any, task: Task, compile: bool = False, bf16: bool = False) -> tuple[Any, Any]:
    import on_torch
    import torch
    from diffusers import DDIMScheduler

    scheduler = DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(1000)
    log_snr = scheduler.alphas_cumprod.double().logit().float().to(task.device)
    predict = on_torch.compiled(net, task.device) if compile else net

    def loss_of(y: Any) -> Any:
        noise, levels = torch.randn_like(y), torch.randint(1000, y.shape[:1], device=y.device)
        with torch.autocast(task.device, torch.bfloat16, enabled=bf16):
            guess = predict(scheduler.add_noise(y, noise, levels), log_snr[levels])
        return ((guess - noise) ** 2).mean() * math.prod(SHAPE) / 2

    @torch.no_grad()
    def sample(z: Any, steps: int) -> Any:
        z = torch.tensor(z, device=task.device)
        for level in range(steps - 1, -1, -1):
            z = scheduler.step(predict(z, log_snr[level].expand(len(z))), level, z).prev_sample
        return z.numpy(force=True)

    data = bits(task.batch * task.steps, SHAPE)
    step = functools.partial(on_torch.by_adam, task, net.parameters(), loss_of)
    return on_torch.loop(task, data, step), sample


def ours(net: Any, task: Task, **options: Any) -> tuple[Any, Any]:
    kind = {"schedule": "linear", "prediction": "noise", "loss": "simple"}
    vae = Diffusion(SHAPE, 1000, "normal", denoiser=net, **kind)
    data = bits(task.batch * task.steps, SHAPE)

    def train(lap: Lap) -> None:
        fit_with(lap, vae, data, clip=0, average=0, **task.options(), **options)

    return train, lambda z, steps: vae.denoise(z, steps, method="ddim", mean=True)


def _rows(name: str, settings: Settings) -> list[Row]:
    batch, steps = settings.pick((2, 2), (8, 5), (128, 20))
    task, net = Task(None, batch, steps, 4, settings.device, 1e-4), denoiser(settings)
    train, sample = (ours if name.startswith("*") else peer)(net, task, **WAYS[name])
    size, rows = f"A U-Net of {net.num_parameters() / 1e6:.1f}M weights", []
    if not name.endswith(("bf16", "fused")):
        count, levels = settings.pick((2, 3), (8, 10), (64, 100))
        z = np.random.default_rng(0).normal(size=(count, *SHAPE)).astype(np.float32)
        table = Table(f"{size}, sampling {count}", "a step", 1e-3)
        rows.append(of_calls(table, name, lambda: np.abs(sample(z, levels) - z).mean(), levels))
    table = Table(f"{size}, training at batch {batch}", "a step", 0.25)
    return [*rows, of_training(table, name, train, steps)]


def jobs(settings: Settings) -> list[Job]:
    names = [name for name in WAYS if settings.device == "cuda" or "fused" not in name]
    return [Job(name, functools.partial(_rows, name, settings)) for name in names]
