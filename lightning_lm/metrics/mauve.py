"""MAUVE: how near two sets of texts are, from about 0 (nothing in common) to 1 (the same distribution).

Pillutla et al. (2021), "MAUVE: Measuring the Gap Between Neural Text and Human Text using Divergence Frontiers".
The k-means is scikit-learn's and not faiss's, so scores match the authors' only up to the noise of the clustering.
"""

import numpy as np

from lightning_lm.errors import UserError

_TEXTS_PER_CLUSTER = 10
FEWEST_TEXTS = 2 * _TEXTS_PER_CLUSTER
_KEPT_VARIANCE = 0.9
_SCALE = 5
_MIXTURES = 25


def mauve(p_features: np.ndarray, q_features: np.ndarray, seed: int = 0) -> float:
    """The score of two sets of [texts, width] features. Duplicates are kept, so that collapse shows."""
    return mauve_of_histograms(*cluster_histograms(p_features, q_features, seed))


def cluster_histograms(p_features: np.ndarray, q_features: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return how many texts of each set fall in each of the clusters found in both together."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import normalize

    fewest = min(len(p_features), len(q_features))
    if fewest < FEWEST_TEXTS:
        raise UserError(f"MAUVE was given a set of {fewest} texts: expected at least {FEWEST_TEXTS} in each.")
    points = normalize(np.concatenate([p_features, q_features]).astype(np.float64))
    clusters = min(round(fewest / _TEXTS_PER_CLUSTER), len(np.unique(points, axis=0)))
    labels = np.zeros(len(points), np.int64)
    if clusters > 1:
        reduced = PCA(_KEPT_VARIANCE, svd_solver="full").fit_transform(points)
        labels = KMeans(clusters, n_init=5, max_iter=500, random_state=seed % 2**32).fit_predict(reduced)
    p_labels, q_labels = np.split(labels, [len(p_features)])
    return np.bincount(p_labels, minlength=clusters), np.bincount(q_labels, minlength=clusters)


def mauve_of_histograms(p: np.ndarray, q: np.ndarray) -> float:
    """The area under the divergence curve, by trapezoids."""
    x, y = divergence_curve(p, q).T
    return float(((x[:-1] - x[1:]) * (y[:-1] + y[1:])).sum() / 2)


def divergence_curve(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The points (exp(−5 KL(Q‖R)), exp(−5 KL(P‖R))) as the mixture R goes from Q to P, between (1, 0) and (0, 1)."""
    p, q = p / p.sum(), q / q.sum()
    # Just inside the ends, where a divergence can be infinite.
    mixtures = [share * p + (1 - share) * q for share in np.linspace(1e-6, 1 - 1e-6, _MIXTURES)]
    divergences = np.array([(_divergence(q, mixture), _divergence(p, mixture)) for mixture in mixtures])
    return np.vstack([(1, 0), np.exp(-_SCALE * divergences), (0, 1)])


def _divergence(first: np.ndarray, second: np.ndarray) -> float:
    present = first > 0
    return max(0.0, float((first[present] * np.log(first[present] / second[present])).sum()))
