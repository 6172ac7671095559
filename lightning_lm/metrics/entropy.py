"""Sample entropy, which shows the repetition that a judge's perplexity rewards.

Zheng et al. (2024), "Masked Diffusion Models are Secretly Time-Agnostic Masked Models and Exploit Inaccurate
Categorical Sampling".
"""

import math
from collections import Counter
from collections.abc import Sequence


def token_entropy(tokens: Sequence[int]) -> float:
    """−Σ f ln f over one sequence's token frequencies: at most ln(length), and 0 for no tokens."""
    return math.fsum(count / len(tokens) * math.log(len(tokens) / count) for count in Counter(tokens).values())
