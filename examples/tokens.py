"""A VQ-VAE's two stages: images to tokens, and then a transformer on the tokens."""

import numpy as np
import pictures
from matplotlib.figure import Figure

import ppl_vae as pv
from ppl_vae.models import VQVAE

args = pictures.options(__doc__)
images = pictures.load(args.data)[0]
held_out, train = np.split(np.float32(images / 255), [12 if args.quick else 400])

vae = VQVAE(images.shape[1:], codes=512, likelihood="normal", backend=args.backend)
history = pv.fit(vae, train, steps=args.steps, batch_size=32)
# A transformer soon learns a few thousand images by heart, so watch some of them.
watched, rest = np.split(train, [len(held_out)])
vae.fit_prior(rest, steps=args.steps, batch_size=32, validation=watched, patience=2)

score, tokens = pv.evaluate(vae, held_out), vae.tokenize(held_out)
cost, uniform = score.kl["codes"].mean(), tokens[0].size * np.log(512)
error = np.mean((vae.detokenize(tokens) - held_out) ** 2)
print(score)
print(f"The tokens cost {cost:.0f} nats, and uniform ones {uniform:.0f}.")
print(f"{len(np.unique(tokens))} codes are in use, with squared error {error:.4f}.")

rows = {
    "held out": held_out[:12],
    "from its tokens": vae.detokenize(tokens[:12]),
    "new": vae.generate(12, mean=True),
    "new, temperature 0.8": vae.generate(12, mean=True, temperature=0.8),
}
pictures.sheet(rows, white=1).savefig(args.out / "tokens.png", bbox_inches="tight")

figure = Figure(figsize=(9, 2.6), layout="constrained")
over_time, by_code = figure.subplots(1, 2)
over_time.plot(512 * history.records["usage"], label="in use")
over_time.plot(history.records["perplexity"], label="perplexity")
over_time.set(xlabel="step", ylabel="codes", ylim=(0, 530))
over_time.legend()
by_code.stairs(np.sort(np.bincount(tokens.ravel(), minlength=512))[::-1], fill=True)
by_code.set(xlabel="codes, the commonest first", ylabel="held-out tokens", yscale="log")
figure.savefig(args.out / "usage.png")
print(f"Wrote tokens.png and usage.png to {args.out}")
