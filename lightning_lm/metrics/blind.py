"""How well two sets of texts can be told apart with no model at all.

Das et al. 2024, "Blind Baselines Beat Membership Inference Attacks for Foundation Models". Ours counts tokens and not
words, so it serves any script and sees punctuation and white space. It also sees each text's length.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_lm.metrics.intervals import NORMAL_QUANTILE
from lightning_lm.metrics.membership import auroc_interval
from lightning_lm.metrics.memorization import auroc

Text = Sequence[Sequence[int]]  # The tokens of each of its parts, such as an answer and its prompt.

FOLDS = 5
# In cross-validation a pair of texts counts twice, once with each as the tested one. That doubles the variance.
_WIDENING = math.sqrt(2)
_LENGTH_SCALE = 0.2  # A text's vector of tokens has length 1.


class Blind(NamedTuple):
    auroc: float
    low: float
    high: float
    separates: bool  # The AUROC is further above 0.5 than chance takes it in 1 case of 40.
    length_auroc: float  # Of the first part's length alone.


def blind_baseline(suspects: Iterable[Text], controls: Iterable[Text], rng: np.random.Generator) -> Blind:
    """Return the result of a logistic regression on the texts' tokens, cross-validated by text."""
    from scipy import sparse
    from sklearn.feature_extraction import FeatureHasher
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    part_lengths: list[list[int]] = []

    def counted(text: Text) -> Counter[str]:
        part_lengths.append(list(map(len, text)))
        return Counter(f"{number} {token}" for number, part in enumerate(text) for token in part)

    hasher = FeatureHasher(alternate_sign=False, dtype=np.float32)
    sets = [hasher.transform(map(counted, texts)) for texts in (suspects, controls)]
    sizes = [own.shape[0] for own in sets]
    counts, is_suspect = sparse.vstack(sets, "csr"), np.repeat([True, False], sizes)
    counts = counts[:, np.unique(counts.indices)]
    lengths = np.log1p(part_lengths)
    scaled = _LENGTH_SCALE * (lengths - lengths.mean(0)) / np.maximum(lengths.std(0), 1e-3)
    features = sparse.hstack([TfidfTransformer(sublinear_tf=True).fit_transform(counts), scaled], "csr")

    folds = StratifiedKFold(min(FOLDS, *sizes), shuffle=True, random_state=int(rng.integers(2**31)))
    classifier = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
    scores = cross_val_predict(classifier, features, is_suspect, cv=folds, method="decision_function")
    value = auroc(scores[is_suspect], scores[~is_suspect])
    ends = np.array(auroc_interval(scores[is_suspect], scores[~is_suspect], rng))
    low, high = np.clip(value + _WIDENING * (ends - value), 0, 1).tolist()
    deviation_by_chance = _WIDENING * math.sqrt((sum(sizes) + 1) / (12 * math.prod(sizes)))
    separates = value > 0.5 + NORMAL_QUANTILE * deviation_by_chance or value == 1
    return Blind(value, low, high, separates, auroc(lengths[is_suspect, 0], lengths[~is_suspect, 0]))
