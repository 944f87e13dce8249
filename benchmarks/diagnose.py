"""`pv.diagnose` with its defaults on 200 MNIST images, compilation included."""

import time

import trained

import ppl_vae as pv

parser = trained.parser(__doc__)
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="pyro")
args = parser.parse_args()

vae, images = trained.vae(args, "default", args.backend), trained.test_images(args, 200)
started = time.perf_counter()
report = pv.diagnose(vae, images[:4] if args.quick else images, progress=False)
print(f"{report}\nIt took {time.perf_counter() - started:.0f} s on {args.backend}.")
