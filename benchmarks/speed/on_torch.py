"""The ways to train a workload in torch. Each takes a task, and returns the loop to be timed."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from measure import Lap, fit_with
from torch.nn import functional
from workloads import NORM_GROUPS, Task, programs

import ppl_vae as pv

Train = Callable[[Lap], object]


class Net(torch.nn.Module):
    def __init__(self, workload: Any, device: str, contiguous: bool = False) -> None:
        super().__init__()
        self.device, self.held = device, {}
        self.encoder, self.decoder = torch.nn.ParameterDict(), torch.nn.ParameterDict()
        for name, start in workload.weights().items():
            weight = torch.tensor(start, device=device)
            weight = weight.permute(0, 3, 1, 2) if weight.ndim == 4 else weight  # channels last
            weight = weight.contiguous() if contiguous else weight
            self.held[name] = getattr(self, name[:7])[name] = torch.nn.Parameter(weight)

    def registered(self, side: str) -> "Net":
        for name in [side] if side else ["encoder", "decoder"]:
            pyro.module(name, getattr(self, name))
        return self

    def of(self, name: str) -> tuple[Any, Any]:
        return self.held[name], self.held[f"{name}_bias"]

    def linear(self, name: str, x: Any) -> Any:
        return functional.linear(x, *self.of(name))

    def conv(self, name: str, x: Any, stride: int = 1) -> Any:
        return functional.conv2d(x.movedim(3, 1), *self.of(name), stride, 1).movedim(1, 3)

    def norm(self, name: str, x: Any) -> Any:
        return functional.group_norm(x.movedim(3, 1), NORM_GROUPS, *self.of(name)).movedim(1, 3)

    def act(self, name: str, x: Any) -> Any:
        return x.exp() if name == "exp" else getattr(functional, name)(x)

    def zeros(self, *shape: int) -> Any:
        return torch.zeros(shape, device=self.device)


def pyro_programs(workload: Any, device: str, stock: bool = True) -> tuple[Any, Any]:
    """Stock Pyro trains only contiguous weights."""
    return programs(workload, pyro, pyro.distributions, Net(workload, device, stock).registered)


def loop(task: Task, data: Any, make_step: Callable[[], Callable[[Any], Any]]) -> Train:
    """`step(batch)` gives the loss for one example."""
    data = torch.as_tensor(data, device=task.device)
    torch.manual_seed(0)

    def train(lap: Lap) -> None:
        step = make_step()
        for _ in range(task.epochs):
            order = torch.randperm(len(data), device=task.device).split(task.batch)
            lap(sum(step(data[rows]) for rows in order) / task.steps)

    return train


def by_adam(task: Task, weights: Any, loss_of: Callable[[Any], Any]) -> Callable[[Any], Any]:
    optimizer = torch.optim.Adam(weights, task.lr, fused=True)

    def step(y: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(y)
        loss.backward()
        optimizer.step()
        return loss.detach().clone()  # a CUDA graph would overwrite it

    return step


def compiled(fn: Any, device: str) -> Any:
    return torch.compile(fn, mode="reduce-overhead" if device == "cuda" else None)


def svi(task: Task, elbo: str = "Trace_ELBO", ours: bool = False) -> Train:
    """Trace_ELBO runs at its defaults, and JitTrace_ELBO without validation."""
    pyro.enable_validation(elbo == "Trace_ELBO")

    def make_step() -> Any:
        kind, adam = pv.SVI if ours else pyro.infer.SVI, pyro.optim.Adam({"lr": task.lr})
        loss = getattr(pyro.infer, elbo)(ignore_jit_warnings=True)
        svi = kind(*pyro_programs(task.workload, task.device, not ours), adam, loss)
        return lambda y: svi.step(y) / task.batch

    return loop(task, task.data(), make_step)


def wake_sleep(task: Task, particles: int) -> Train:
    """Its sleep phase cannot take this guide, so it does the work of `wake=1`."""
    pyro.enable_validation(False)

    def make_step() -> Any:
        pair = pyro_programs(task.workload, task.device)
        loss = pyro.infer.ReweightedWakeSleep(particles, 1.0, True, 1, max_plate_nesting=1)
        svi = pyro.infer.SVI(*pair, pyro.optim.Adam({"lr": task.lr}), loss)
        return lambda y: svi.step(y)[0] / task.batch

    return loop(task, task.data(), make_step)


def by_hand(task: Task, compile: bool = False, bf16: bool = False) -> Train:
    workload, net = task.workload, Net(task.workload, task.device)

    def loss_of(y: Any) -> Any:
        costs = []

        def draw(name: str, prior: Any, posterior: Any) -> Any:
            p_loc, p_scale, loc, scale = (x.float() for x in (*prior, *posterior))
            ratio = scale / p_scale
            costs.append(((ratio**2 + ((loc - p_loc) / p_scale) ** 2 - 1) / 2 - ratio.log()).sum())
            return loc + scale * torch.randn_like(loc)

        with torch.autocast(task.device, torch.bfloat16, enabled=bf16):
            logits = workload.logits(net, workload.descend(net, workload.features(net, y), draw))
        costs.append(
            functional.binary_cross_entropy_with_logits(logits.float(), y, reduction="sum")
        )
        return sum(costs) / len(y)

    loss = compiled(loss_of, task.device) if compile else loss_of
    return loop(task, task.data(), lambda: by_adam(task, net.parameters(), loss))


def pythae_vae(workload: Any, device: str) -> Any:
    from pythae.models import VAE, VAEConfig
    from pythae.models.base.base_utils import ModelOutput
    from pythae.models.nn import BaseDecoder, BaseEncoder

    net = Net(workload, device)

    class Encoder(BaseEncoder):
        def forward(self, y: Any) -> Any:
            loc, log_scale = workload.features(net, y).chunk(2, -1)
            return ModelOutput(embedding=loc, log_covariance=2 * log_scale)

    class Decoder(BaseDecoder):
        def forward(self, z: Any) -> Any:
            return ModelOutput(reconstruction=workload.logits(net, z).sigmoid())

    config = VAEConfig(input_dim=(784,), latent_dim=workload.latent, reconstruction_loss="bce")
    vae = VAE(config, Encoder(), Decoder())
    vae.net = net
    return vae


def pythae(task: Task) -> Train:
    """Its model in a bare loop, which spares it its trainer's data loader."""
    vae = pythae_vae(task.workload, task.device)
    return loop(
        task, task.data(), lambda: by_adam(task, vae.parameters(), lambda y: vae({"data": y}).loss)
    )


def our_vae(workload: Any, device: str) -> pv.VAE:
    return pv.VAE(*pyro_programs(workload, device, stock=False))


def fit(task: Task, objective: Any = None, **options: Any) -> Train:
    data, options = task.data(), task.options() | options
    return lambda lap: fit_with(
        lap, our_vae(task.workload, task.device), data, objective, **options
    )
