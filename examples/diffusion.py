"""Class-conditional diffusion on 8-bit images: the bound, the samplers, and where the bits go."""

import numpy as np
import pictures

import ppl_vae as pv
from ppl_vae.models import Diffusion

args = pictures.options(__doc__)
images, labels = pictures.load(args.data)
cut, steps = (4, 2) if args.quick else (100, 100)
held_out = images[:cut], labels[:cut]

vae = Diffusion(images.shape[1:], likelihood="logistic_mixture", classes=10, backend=args.backend)
pv.fit(vae, (images[cut:], labels[cut:]), steps=args.steps, batch_size=32)
print(pv.evaluate(vae, held_out, draws=steps // 2))

each = {"label": np.arange(10), "seed": 0}
rows = {
    "held out": images[:10],
    "ancestral": vae.generate(steps=steps, **each),
    "with guidance 3": vae.generate(steps=steps, guidance=3, **each),
    "DDIM, a quarter\nof the steps": vae.generate(
        steps=steps // 4 + 1, method="ddim", guidance=3, **each
    ),
}
pictures.sheet(rows, white=255).savefig(args.out / "diffusion.png", bbox_inches="tight")
vae.noise_profile(held_out).plot().savefig(args.out / "bits.png")
print(f"Wrote diffusion.png and bits.png to {args.out}")
