"""VQVAE on Fashion-MNIST, beside vector-quantize-pytorch's layer in the same networks.

Both take the same likelihood, commitment weight, batches, schedule and initial weights.
"""

import argparse
import time
from pathlib import Path

import idx
import numpy as np
import pyro
import torch

import ppl_vae as pv
from ppl_vae.models import VQVAE
from ppl_vae.training.plans import read_schedule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the gzipped IDX files of images")
parser.add_argument("who", nargs="+", choices=["nearest", "fsq", "peer", "tuned-peer"])
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="pyro")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--prior-steps", type=int, default=0)
parser.add_argument("--commitment", type=float, default=0.25)
args = parser.parse_args()

BATCH, RATE, CODES = 64, 4e-3, 512
train, test = (np.float32(idx.images(args.folder, split) / 255) for split in ("train", "t10k"))


def build(**options):
    return VQVAE((28, 28), CODES, "normal", commitment=args.commitment, **options)


def ours(quantizer):
    vae = build(quantizer=quantizer, backend=args.backend)
    options = {"batch_size": BATCH, "progress": False}
    pv.fit(vae, train, steps=args.steps, lr=RATE, schedule="cosine", **options)
    tokens = vae.tokenize(test)
    if args.prior_steps:
        vae.fit_prior(train, steps=args.prior_steps, **options)
        cost, uniform = pv.evaluate(vae, test).kl["codes"].mean(), vae.positions * np.log(CODES)
        print(f"The tokens cost {cost:.1f} nats, {1 - cost / uniform:.1%} below {uniform:.1f}.")
    return tokens, vae.detokenize(tokens)


def peer(**settings):
    from vector_quantize_pytorch import VectorQuantize

    torch.manual_seed(0)
    pyro.clear_param_store()
    nets = build()
    encoder, decoder, likelihood = (
        nets.ppl.module(name, getattr(nets, name)) for name in ("encoder", "decoder", "likelihood")
    )
    weight = args.commitment * 784
    layer = VectorQuantize(nets.quantizer.size, CODES, commitment_weight=weight, **settings)
    optimizer = torch.optim.Adam(pyro.get_param_store()._params.values())
    images, rng = torch.tensor(train), np.random.default_rng(0)
    order = np.concatenate(
        [rng.permutation(60_000) for _ in range(args.steps * BATCH // 60_000 + 1)]
    )

    def through(y):
        vectors, tokens, commitment = layer(encoder(y).flatten(1, 2))
        return likelihood(decoder(vectors)), tokens, commitment

    for step, rate in enumerate(
        read_schedule(RATE, "cosine", args.steps, RATE)(np.arange(args.steps))
    ):
        y = images[order[step * BATCH :][:BATCH]]
        decoded, _, commitment = through(y)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (commitment - decoded.log_prob(y).mean()).backward()
        optimizer.step()
    layer.eval()
    with torch.no_grad():
        parts = [through(y) for y in torch.tensor(test).split(250)]
    return np.concatenate([p[1] for p in parts]), np.concatenate([p[0].mean for p in parts])


for who in args.who:
    started = time.process_time()
    if who.endswith("peer"):
        tuned = {"kmeans_init": True, "dead_code_threshold_ratio": 0.1, "decay": 0.98}
        tokens, decoded = peer(**tuned if who == "tuned-peer" else {})
    else:
        tokens, decoded = ours(who)
    print(
        f"{who:10} squared error {np.mean((decoded - test) ** 2):.5f}, "
        f"{len(np.unique(tokens)) / CODES:.1%} of codes in use, "
        f"{time.process_time() - started:.0f} s of CPU time",
        flush=True,
    )
