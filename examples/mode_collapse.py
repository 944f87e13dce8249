"""Does EM-VAE avoid the mode collapse of the ELBO, as McAllester's lecture claims? Two trials.

1. y ~ N(sin(2.5 z), 0.15^2) gives z a posterior with several modes. Only the encoder is trained.
2. A mixture of 20 Gaussians is learned from data, encoder and generator together.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import logsumexp, softmax
from scipy.stats import norm

import ppl_vae as pv
from ppl_vae.backends import get_backend
from ppl_vae.nets import MLP

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="pyro")
parser.add_argument("--out", type=Path, default=Path("out"))
parser.add_argument("--quick", action="store_true")
args = parser.parse_args()
ppl = get_backend(args.backend)
seeds, steps = (range(1), 10) if args.quick else (range(10), 1000)
options = {"steps": steps, "lr": 0.02, "schedule": "cosine", "progress": False}

# Trial 1. The latent is a fine grid, so the encoder can take any shape and every figure is exact.
GRID = np.linspace(-3, 3, 120, dtype=np.float32)
Y = 0.5
log_posterior = norm.logpdf(GRID) + norm(np.sin(2.5 * GRID), 0.15).logpdf(Y)
posterior = softmax(log_posterior)
basin = np.floor((2.5 * GRID + np.pi / 2) / np.pi)  # one stretch of the sine holds one mode
modes = [b for b in np.unique(basin) if posterior[basin == b].sum() > 0.02]


def bumps(seed):
    """The encoder is a mixture of 8 Gaussian bumps, which could cover every mode."""
    net = MLP(np.random.default_rng(seed), (1,), (32,), (3, 8), "tanh")
    grid = ppl.xp.asarray(GRID)

    def model(y):
        with ppl.plate("data", len(y)):
            z = grid[ppl.sample("z", ppl.dist.Categorical(logits=-(grid**2) / 2))]
            ppl.sample("y", ppl.dist.Normal(ppl.xp.sin(2.5 * z), 0.15), obs=y)

    def guide(y):
        out = ppl.module("encoder", net)(y[:, None])[..., None]
        share, loc, log_scale = out[:, 0], out[:, 1], ppl.xp.tanh(out[:, 2]) * 2 - 1
        density = ppl.xp.exp(share - log_scale - ((grid - loc) / ppl.xp.exp(log_scale)) ** 2 / 2)
        logits = ppl.xp.log(ppl.xp.sum(density, axis=1) + 1e-12)
        with ppl.plate("data", len(y)):
            ppl.sample("z", ppl.dist.Categorical(logits=logits), infer={"enumerate": "parallel"})

    return pv.VAE(model, guide, args.backend, example=np.float32(0), seed=seed)


def first_trial(objective, seed):
    vae = bumps(seed)
    pv.fit(vae, vae.generate(2000), objective, batch_size=32, **options)
    encoder = np.bincount(vae.encode(np.full(5000, Y)), minlength=len(GRID)) / 5000
    kept = sum(encoder[basin == b].sum() > posterior[basin == b].sum() / 4 for b in modes)
    return kept, encoder


# Trial 2.
CENTERS = np.stack(np.meshgrid(np.arange(5) - 2, np.arange(4) - 1.5), -1).reshape(20, 2)
rng = np.random.default_rng(0)
points = CENTERS[rng.integers(20, size=6000)] + 0.1 * rng.normal(size=(6000, 2))
train, test = points[:4000], points[4000:]


def mixture(seed):
    rng = np.random.default_rng(seed)
    net, start = MLP(rng, (2,), (64,), (20,), "tanh"), rng.normal(size=(20, 2)).astype(np.float32)

    def model(y):
        means, logits = ppl.param("means", start), ppl.param("logits", np.zeros(20, np.float32))
        scale = ppl.xp.exp(ppl.param("log_scale", np.full(1, -1, np.float32)))
        with ppl.plate("data", len(y)):
            k = ppl.sample("k", ppl.dist.Categorical(logits=logits))
            ppl.sample("y", ppl.dist.Normal(means[k], scale).to_event(1), obs=y)

    def guide(y):
        logits = ppl.module("encoder", net)(y)
        with ppl.plate("data", len(y)):
            ppl.sample("k", ppl.dist.Categorical(logits=logits), infer={"enumerate": "parallel"})

    return pv.VAE(model, guide, args.backend, seed=seed)


def second_trial(objective, seed):
    vae = mixture(seed)
    pv.fit(vae, train, objective, **options | {"steps": 3 * steps})
    w = ppl.to_numpy(vae.params)
    shares = softmax(w["logits"])
    near = np.linalg.norm(CENTERS[:, None] - w["means"], axis=-1) < 0.2
    density = norm(w["means"], np.exp(w["log_scale"])).logpdf(test[:, None]).sum(-1)
    evidence = logsumexp(density, b=shares, axis=1).mean()
    return (near @ shares > 0.0125).sum(), evidence, w["means"][shares > 0.005]


figure, axes = plt.subplots(2, 3, figsize=(12, 6.5), layout="constrained", sharey="row")
trials = {
    "ELBO": (pv.ELBO(), pv.ELBO()),
    "EM-VAE": (pv.EMVAE(phases="E"), pv.EMVAE()),
    "weighted EM-VAE": (pv.EMVAE(2, wake=0.5, phases="E"), pv.EMVAE(2, wake=0.5)),
}
for (name, objectives), (top, bottom) in zip(trials.items(), axes.T, strict=True):
    kept, encoders = zip(*(first_trial(objectives[0], seed) for seed in seeds), strict=True)
    found, evidence, means = zip(
        *(second_trial(objectives[1], seed) for seed in seeds), strict=True
    )
    print(
        f"{name}: {np.mean(kept):.1f} of {len(modes)} posterior modes kept ({min(kept)} to "
        f"{max(kept)}); {np.mean(found):.1f} of 20 components found ({min(found)} to "
        f"{max(found)}); held-out log evidence {np.mean(evidence):.2f}"
    )
    top.fill_between(GRID, posterior, color="0.8", label=f"posterior at y = {Y}")
    top.plot(GRID, np.transpose(encoders), color="C0", alpha=0.5, linewidth=1)
    top.set(title=f"{name}: each seed's encoder", xlabel="z")
    bottom.scatter(*test.T, s=1, color="0.8")
    bottom.scatter(*means[0].T, color="C1", marker="x")
    bottom.set(title=f"{name}: components, seed 0", aspect="equal")
axes[0, 0].legend()
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "mode_collapse.png", dpi=90)
