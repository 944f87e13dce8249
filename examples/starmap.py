"""Sparse gene counts, conditioned on their batch, under three likelihoods.

The STARmap cells of the mouse cortex are by Wang et al. (2018): pass the path of an .npz file with
`counts` and `batch`. A cell's total is its size factor, so each evidence is given that total.
"""

import argparse

import numpy as np
from scipy import sparse

import ppl_vae as pv
from ppl_vae.likelihoods import NegativeBinomial, Poisson, ZeroInflatedNegativeBinomial
from ppl_vae.models import Condition, GaussianVAE


def made_up(cells: int = 500, genes: int = 20) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    batch = rng.integers(3, size=cells)
    means = np.exp(1 + rng.normal(size=(3, genes)))[batch]
    return {"counts": rng.poisson(means * rng.exponential(size=means.shape)), "batch": batch}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("npz", nargs="?")
    parser.add_argument("--backend", default="pyro")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--quick", action="store_true", help="a short run on made-up data")
    args = parser.parse_args()
    if not (args.npz or args.quick):
        parser.error("give the path of an .npz file, or --quick")
    epochs, draws = (10, 20) if args.quick else (args.epochs, args.draws)

    file = np.load(args.npz) if args.npz else made_up()
    counts, batch = sparse.csr_array(file["counts"]), file["batch"]
    order = np.random.default_rng(0).permutation(len(batch))
    test, validation, train = (
        (counts[rows], batch[rows], counts[rows].sum(axis=1))
        for rows in np.split(order, [len(order) // 5, 3 * len(order) // 10])
    )
    # The prior does not see the batch, so that z holds what the batches have in common.
    condition = Condition(labels=batch.max() + 1, parts=("encoder", "decoder"))
    evidence = {}
    for kind in (Poisson, NegativeBinomial, ZeroInflatedNegativeBinomial):
        vae = GaussianVAE(
            counts.shape[1], 10, kind(size_factor=True),
            hidden=128, condition=condition, backend=args.backend,
        )  # fmt: skip
        pv.fit(vae, train, epochs=epochs, validation=validation, patience=30, progress=False)
        own = evidence[kind] = pv.evaluate(vae, test, draws=draws, progress=False).log_evidence
        gain = own - evidence[Poisson]
        print(
            f"{kind.name:32} held-out log evidence {own.mean():8.2f}, above Poisson by "
            f"{gain.mean():.2f} ± {gain.std() / len(gain) ** 0.5:.2f}"
        )
    print("A new cell of batch 0:", vae.generate(1, label=0, size=400)[0, :12].astype(int))


if __name__ == "__main__":
    main()
