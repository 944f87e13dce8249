"""Diffusion's schedules and sampler steps beside diffusers', with one denoiser and one noise."""

from unittest import mock

import numpy as np
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from ppl_vae.models import Diffusion

torch.manual_seed(0)
start, noise = torch.randn(2, 8, 6)


class Denoiser(torch.nn.Linear):
    def forward(self, z, log_snr):
        return 0.3 * super().forward(z).tanh() + z * torch.sigmoid(-log_snr)[:, None]


net = Denoiser(6, 6)
for schedule, beta_schedule in {"linear": "linear", "cosine": "squaredcos_cap_v2"}.items():
    for prediction, prediction_type in {"noise": "epsilon", "v": "v_prediction"}.items():
        vae = Diffusion(6, 1000, "normal", schedule=schedule, prediction=prediction, denoiser=net)
        settings = {"beta_schedule": beta_schedule, "prediction_type": prediction_type}
        errors = {}
        # Both visit every level, or the levels 1000, 889, ..., 1.
        for method, kind, steps in [
            ("ancestral", DDPMScheduler, 1000),
            ("ancestral", DDPMScheduler, 10),
            ("ddim", DDIMScheduler, 1000),
        ]:
            peer = kind(clip_sample=False, timestep_spacing="linspace", **settings)
            peer.set_timesteps(steps)
            kept, z = peer.alphas_cumprod, start
            errors["schedule"] = np.abs(kept.numpy() * (1 + np.exp(-vae.log_snr)) - 1).max()
            patched = "diffusers.schedulers.scheduling_ddpm.randn_tensor"
            with torch.no_grad(), mock.patch(patched, return_value=noise):
                for t in peer.timesteps:
                    z = peer.step(
                        net(z, kept[t].double().logit().float().expand(8)), t, z
                    ).prev_sample
            with mock.patch("torch.randn_like", lambda like: noise[: len(like)]):
                ours = vae.denoise(start, 1000, steps=steps, method=method, mean=True)
            errors[f"{method} {steps}"] = np.abs(ours - z.numpy()).max() / z.abs().max().item()
        print(f"{schedule:7}{prediction:6}", ", ".join(f"{k} {x:.0e}" for k, x in errors.items()))
        assert max(errors.values()) < 1e-3
