"""Which tokens of many requests can be computed once: a question's choices as a tree, and prompts that begin alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

Tokens = Sequence[int]

# A prefix of its own pass must have this many tokens, and spare this many in all, to pay for that pass.
_LEAST_SHARED, _LEAST_SPARED = 8, 256


class PrefixTree:
    """The tokens that a causal model reads to predict some continuations, with equal beginnings merged.

    The state of node `reads[i]` predicts `targets[i]`, for the continuation `owners[i]`. Node -1 is the context's last
    token. A continuation's own last token is never read, so choices of one token make an empty tree.
    """

    def __init__(self, continuations: Sequence[Tokens]) -> None:
        self.count = len(continuations)
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._parents: list[int] = []
        children: dict[tuple[int, int], int] = {}
        reads = []
        for continuation in continuations:
            node = -1
            for depth, token in enumerate(continuation):
                reads.append(node)
                if depth == len(continuation) - 1:
                    break
                if (node, token) not in children:
                    children[node, token] = len(self.tokens)
                    self.tokens.append(token)
                    self.depths.append(depth)
                    self._parents.append(node)
                node = children[node, token]
        self.reads = np.array(reads, np.int64)
        self.targets = np.array([token for continuation in continuations for token in continuation], np.int64)
        self.owners = np.repeat(np.arange(self.count), [len(continuation) for continuation in continuations])

    @property
    def is_chain(self) -> bool:
        """Whether it has no branches, so that the ordinary causal mask serves."""
        return not self.tokens or self.depths[-1] == len(self.tokens) - 1

    @cached_property
    def visible(self) -> np.ndarray:
        """[nodes, nodes]: each node sees itself and those that lead to it."""
        visible = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self._parents):
            if parent >= 0:
                visible[node] |= visible[parent]
        return visible


@dataclass(frozen=True)
class SharedPrefix:
    length: int
    members: list[int]


def shared_prefixes(sequences: Sequence[Tokens]) -> list[SharedPrefix]:
    """Divide sequences into the groups whose common prefixes spare the most tokens. The rest get one of length 0."""
    order = sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]))
    common = [_common_length(sequences[first], sequences[second]) for first, second in pairwise(order)]
    # Neighbours are joined into runs, those with most in common first. A run keeps its parts' groups, or becomes one.
    start_of, end_of = list(range(len(order))), list(range(len(order)))
    best: dict[int, tuple[int, list[tuple[int, int, int]]]] = {}
    for joint in sorted(range(len(common)), key=lambda joint: -common[joint]):
        if common[joint] < _LEAST_SHARED:
            break
        start, end = start_of[joint], end_of[joint + 1]
        start_of[end], end_of[start] = start, end
        (left_spared, left), (right_spared, right) = best.pop(start, (0, [])), best.pop(joint + 1, (0, []))
        as_one = common[joint] * (end - start) - _LEAST_SPARED
        if as_one > left_spared + right_spared:
            best[start] = as_one, [(common[joint], start, end)]
        else:
            best[start] = left_spared + right_spared, left + right
    groups = [SharedPrefix(length, order[start : end + 1]) for _, own in best.values() for length, start, end in own]
    grouped = {index for group in groups for index in group.members}
    rest = [index for index in order if index not in grouped]
    return [*groups, SharedPrefix(0, rest)] if rest else groups


def _common_length(first: Tokens, second: Tokens) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
