"""Gaussian, hierarchical and diffusion models of the same binary images, in the same units.

It also declares a new chain, from one encoder step and one decoder step.
"""

import numpy as np
import pictures

import ppl_vae as pv
from ppl_vae.models import NVAE, Chain, Diffusion, GaussianVAE, HierarchicalVAE
from ppl_vae.nets import MLP
from ppl_vae.nets.heads import normal_head, standard_normal


class Funnel(Chain):
    """Each level is a vector half as long as the one below."""

    def __init__(self, shape, levels=3, **options):
        rng, self.sizes = np.random.default_rng(0), [32 // 2**n for n in range(levels)]
        inputs = [shape, *((size,) for size in self.sizes)]
        outputs = [shape, *((2 * size,) for size in self.sizes)]
        self.up = [MLP(rng, inputs[n], [200], outputs[n + 1], "silu") for n in range(levels)]
        self.down = [MLP(rng, inputs[n + 1], [200], outputs[n], "silu") for n in range(levels)]
        super().__init__(levels, example=np.zeros(shape), **options)

    def prior(self, like):
        return standard_normal(self.ppl, self.sizes[-1], like)

    def encoder_step(self, level, below):
        output = self.ppl.module(f"up{level}", self.up[level - 1])(below)
        return normal_head(self.ppl, output, self.sizes[level - 1])

    def decoder_step(self, level, above):
        output = self.ppl.module(f"down{level}", self.down[level])(above)
        if level == 0:
            return self.ppl.dist.Bernoulli(logits=output).to_event(output.ndim - 1)
        return normal_head(self.ppl, output, self.sizes[level - 1])


args = pictures.options(__doc__)
images = pictures.load(args.data)[0]
held_out, train = np.split(images, [4 if args.quick else 200])

rows = {"held out": held_out[:12] / 255}
for family in (GaussianVAE, HierarchicalVAE, Funnel, NVAE, Diffusion):
    vae = family(images.shape[1:], binarize="dynamic", backend=args.backend)
    pv.fit(vae, train, steps=args.steps, batch_size=32)
    score = pv.evaluate(vae, held_out, draws=2 if args.quick else 100)
    print(f"{family.__name__}: {score}")
    levels = {"steps": 2 if args.quick else 200} if family is Diffusion else {}
    rows[f"{family.__name__}\nELBO {score.elbo.mean():.1f}"] = vae.generate(12, **levels)

pictures.sheet(rows, white=1).savefig(args.out / "hierarchies.png", bbox_inches="tight")
print(f"Wrote hierarchies.png to {args.out}")
