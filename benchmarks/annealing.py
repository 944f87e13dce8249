"""Annealed importance sampling alone: 1,000 images x 16 chains x 1,000 temperatures x 10 leapfrogs.

The VAE is 784-200-200-50 with tanh. This size is meant for a GPU; --quick suits a CPU.
"""

from timeit import timeit

import trained

from ppl_vae.diagnostics.annealing import Annealing
from ppl_vae.diagnostics.subject import Subject

parser = trained.parser(__doc__)
parser.add_argument("--backend", choices=["pyro", "numpyro"], default="numpyro")
args = parser.parse_args()

examples, temperatures = (50, 20) if args.quick else (1000, 1000)
vae = trained.vae(args, "deep", args.backend)
subject = Subject.of(vae.runtime.admit(trained.test_images(args, examples)), 0, progress=False)
compiling = timeit(lambda: Annealing(2, 16, 10).log_weights(subject), number=1)
running = timeit(lambda: Annealing(temperatures, 16, 10).log_weights(subject), number=1)
print(
    f"{examples} images x 16 chains x {temperatures} temperatures x 10 leapfrog steps on "
    f"{vae.ppl.describe(vae.runtime.store.device)}: {running:.2f} s, after {compiling:.1f} s of "
    "compilation"
)
