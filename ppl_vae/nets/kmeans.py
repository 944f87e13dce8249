"""A codebook's start: k-means++ (Arthur and Vassilvitskii 2007), and then Lloyd's steps."""

import numpy as np
import scipy

LLOYD_STEPS = 10
POINTS_A_CENTER, FEWEST_POINTS = 4, 2**13
DISTANCES_A_PASS = 2**22


def kmeans(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` centers. Where the distinct points run out, they repeat."""
    points = rng.permutation(points)[: max(FEWEST_POINTS, POINTS_A_CENTER * count)]
    mean = points.mean(axis=0)
    points = points - mean
    squares, nearest = np.sum(points**2, axis=1), np.full(len(points), np.inf)
    chosen = [0]
    for u in rng.random(count - 1):
        distances = squares - 2 * (points @ points[chosen[-1]]) + squares[chosen[-1]]
        nearest = np.minimum(nearest, np.maximum(distances, 0))
        edges = np.cumsum(nearest)
        chosen.append(int(np.searchsorted(edges, u * edges[-1])))
    centers = points[chosen]
    parts = np.array_split(points, -(-len(points) * count // DISTANCES_A_PASS))
    for _ in range(LLOYD_STEPS):
        codes = np.concatenate([scipy.cluster.vq.vq(part, centers)[0] for part in parts])
        sums, counts = np.zeros_like(centers), np.bincount(codes, minlength=count)[:, None]
        np.add.at(sums, codes, points)
        centers = np.where(counts > 0, sums / np.maximum(counts, 1), centers).astype(points.dtype)
    return centers + mean
