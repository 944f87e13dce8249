"""A character model of a text, as the chain whose encoder deletes the last character."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import ppl_vae as pv
from ppl_vae.models import Autoregressive

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a text file; by default Python's language reference")
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="pyro")
parser.add_argument("--out", type=Path, default=Path("out"))
parser.add_argument("--steps", type=int, default=1500)
parser.add_argument("--quick", action="store_true", help="a short run, to see that it works")
args = parser.parse_args()

text = args.data.read_text(encoding="utf-8") if args.data else "".join(topics.values())
symbols, tokens = np.unique(list(text[:2000] if args.quick else text), return_inverse=True)
train, held_out = np.split(tokens, [len(tokens) * 9 // 10])
length = 64

vae = Autoregressive(len(symbols), length, backend=args.backend)
windows = np.lib.stride_tricks.sliding_window_view(train, length)[::7]
pv.fit(vae, windows, steps=2 if args.quick else args.steps, batch_size=16)
print(pv.evaluate(vae, np.split(held_out, range(length, len(held_out), length))))

drawn = vae.generate(
    3, prompt=held_out[:20], length=70 if args.quick else 300, temperature=0.8, top_k=20
)
args.out.mkdir(parents=True, exist_ok=True)
(args.out / "text.txt").write_text("\n\n".join("".join(row) for row in symbols[drawn]), "utf-8")
print(f"Wrote text.txt to {args.out}")
