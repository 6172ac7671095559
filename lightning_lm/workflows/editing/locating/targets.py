"""The search for δ: what to add to the state at a subject's last token, so that the model gives the new answer.

The loss is that of Meng et al. (2022, 2023), who search for one edit at a time with whole forward passes. Here each
edit is one row of a batch, in which a mask keeps its contexts apart. Only the tokens from the subject's last on, in
the layers above the edit, can depend on δ, so all else is computed once. Adam's rate is relative to the state's size,
which differs a hundredfold between models.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_lm.errors import require_at_least
from lightning_lm.models.batching import length_batches
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.split_model import additive_mask
from lightning_lm.workflows.editing.locating.blocks import Blocks, hidden_of, with_hidden
from lightning_lm.workflows.editing.locating.facts import Fact
from lightning_lm.workflows.editing.objective import divergence

GOOD_ENOUGH = 0.05  # The loss below which an edit's search ends.


@dataclass(frozen=True)
class TargetSearch:
    """The settings of the search. With h the state before the edit:

    Args:
        steps: The most steps of Adam.
        rate: Its rate, as a share of the root mean square of h.
        clip: ‖δ‖ is at most this multiple of ‖h‖.
        prefixes: How many copies of each prompt stand behind a sentence that the model writes.
        kl_weight: The weight on KL(edited ‖ unedited) of the token after the subject alone.
        decay: The weight on ‖δ‖ / ‖h‖².
    """

    steps: int = 10
    rate: float = 0.3
    clip: float = 0.75
    prefixes: int = 2
    kl_weight: float = 0.0625
    decay: float = 0.5

    def __post_init__(self) -> None:
        require_at_least(1, steps=self.steps)
        require_at_least(1e-6, rate=self.rate, clip=self.clip)
        require_at_least(0, prefixes=self.prefixes, kl_weight=self.kl_weight, decay=self.decay)

    def deltas(self, blocks: Blocks, facts: Sequence[Fact], layer: int, sizes: Tensor) -> Tensor:
        """Return each fact's δ at the output of a block. `sizes` are the norms of the states h."""
        rows = [_Row.of(fact) for fact in facts]
        lengths, budget = [len(row.moving) for row in rows], MemoryBudget(blocks.split)
        found: dict[int, Tensor] = {}

        def search(members: Sequence[int]) -> Tensor:
            return self._search(_Batch(blocks, [rows[index] for index in members], layer), sizes[list(members)])

        with tqdm(None, "Editing", len(facts), leave=False, unit="edit", delay=2) as bar:
            for members in length_batches(lengths, rows_per_pass(blocks.model, 1) // 2):
                width = max(len(rows[index].fixed) + lengths[index] for index in members)
                kept_for_gradient = lengths[members[0]] * (len(blocks) - layer - 1)
                found.update(zip(members, budget.map(search, members, width + kept_for_gradient, width), strict=True))
                bar.update(len(members))
        return torch.stack([found[index] for index in range(len(facts))])

    @torch.enable_grad()
    def _search(self, batch: "_Batch", sizes: Tensor) -> Tensor:
        width = batch.hidden.shape[-1]
        scale = sizes[:, None] / width**0.5
        relative = torch.zeros(len(sizes), width, device=sizes.device, requires_grad=True)
        optimizer = torch.optim.Adam([relative], lr=self.rate)
        searching = torch.arange(len(sizes), device=sizes.device)
        for _ in range(self.steps):
            deltas = (relative * scale)[searching]
            summed_nll, nll, kl = batch.losses(searching, deltas)
            penalty = self.kl_weight * kl + self.decay * deltas.norm(dim=1) / sizes[searching] ** 2
            searching = searching[nll + penalty >= GOOD_ENOUGH]
            if not len(searching):
                break
            optimizer.zero_grad()
            (summed_nll + penalty.sum()).backward(inputs=[relative])
            before = relative.detach().clone()
            optimizer.step()
            with torch.no_grad():
                clipped = relative.renorm(2, 0, self.clip * width**0.5)
                relative.copy_(before.index_copy(0, searching, clipped[searching]))
        return (relative * scale).detach()


def state_sizes(blocks: Blocks, facts: Sequence[Fact], layer: int, of_mlp: bool = False) -> Tensor:
    """Return ‖h‖ at each subject, of a block's output or its MLP's.

    A text's first token has a state of tens of times the usual size, so a subject there is measured behind a prefix.
    """
    heads = [next((one.head for one in fact.contexts if len(one.head) > 1), fact.contexts[0].head) for fact in facts]
    if not of_mlp:
        return blocks.states(heads, layer).norm(dim=1)
    matrix: Any = blocks.matrices[layer]
    with torch.no_grad():
        return matrix(blocks.keys(heads, layer).to(matrix.weight)).float().norm(dim=1).to(blocks.device)


class _Token(NamedTuple):
    id: int
    context: int  # Counted from 1, since 0 is padding's.
    position: int
    is_subject: bool = False
    predicts: int = 0
    share: float = 0.0  # Its weight in the edit's mean NLL.


class _Row(NamedTuple):
    """A fact's tokens before the subject's last, and those from it on. The first of those is of the subject alone."""

    fixed: list[_Token]
    moving: list[_Token]

    @classmethod
    def of(cls, fact: Fact) -> "_Row":
        row = cls([], [])
        share = 1 / (len(fact.contexts) * len(fact.answer))
        texts = [(fact.subject, [], []), *((head, tail, fact.answer) for head, tail in fact.contexts)]
        for number, (head, tail, answer) in enumerate(texts, start=1):
            ids = head + tail + answer[:-1]
            predicted = dict(enumerate(answer, start=len(head + tail) - 1))
            for at, token in enumerate(ids):
                part = row.fixed if at < len(head) - 1 else row.moving
                scored = (predicted[at], share) if at in predicted else ()
                part.append(_Token(token, number, at, at == len(head) - 1, *scored))
        return row


class _Batch:
    """Holds what does not depend on δ: the block's states, and the keys and values of the earlier tokens."""

    @torch.no_grad()
    def __init__(self, blocks: Blocks, rows: Sequence[_Row], layer: int) -> None:
        from transformers import DynamicCache

        self.blocks, self.layer = blocks, layer
        fixed, moving = _columns([row.fixed for row in rows]), _columns([row.moving for row in rows])
        self.tokens = {name: column.to(blocks.device) for name, column in moving.items()}
        ids, contexts, positions = (
            torch.cat([fixed[name], moving[name]], 1).to(blocks.device) for name in ("id", "context", "position")
        )
        visible = (contexts[:, :, None] == contexts[:, None]) & (positions[:, :, None] >= positions[:, None])
        mask = additive_mask(visible[:, None], blocks.model.dtype)
        self.fixed_width = fixed["id"].shape[1]
        self.mask = mask[:, :, self.fixed_width :]

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            self.hidden = hidden_of(output)[:, self.fixed_width :]
            self.output = with_hidden(output, self.hidden)

        self.cache = DynamicCache()
        with blocks.blocks[layer].register_forward_hook(keep):
            inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            states, _ = blocks.split.states(**inputs, cache=self.cache, use_cache=True)
        self.after_subject = blocks.split.logits(states[:, self.fixed_width])

    def losses(self, rows: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For some rows, return the sum of their mean NLLs, each of those with no gradient, and each one's KL."""
        from lightning_lm.models.key_value_cache import read_only

        split, tokens = self.blocks.split, {name: column[rows] for name, column in self.tokens.items()}
        added = tokens["is_subject"][:, :, None] * deltas[:, None]
        hidden = self.hidden[rows.to(self.hidden.device)] + added.to(self.hidden)
        cache = read_only(self.cache, rows, self.fixed_width)
        inputs = {"input_ids": tokens["id"], "attention_mask": self.mask[rows], "position_ids": tokens["position"]}
        with self.blocks.starting_after(self.layer, with_hidden(self.output, hidden)):
            states = split.states(**inputs, cache=cache, use_cache=True)[0]
        scored = (tokens["share"] > 0).to(states.device)
        targets, shares = (tokens[name].to(states.device)[scored] for name in ("predicts", "share"))
        summed, by_token = split.cross_entropy(states[scored], targets, shares)
        nll = shares.new_zeros(len(rows)).index_add(0, scored.nonzero()[:, 0], by_token * shares)
        kl = divergence(split.logits(states[:, 0]), self.after_subject[rows.to(states.device)])
        return summed.to(rows.device), nll.to(rows.device), kl.to(rows.device)


def _columns(rows: Sequence[Sequence[_Token]]) -> dict[str, Tensor]:
    """Return each field of the tokens as a [rows, positions] tensor, with at least one position."""
    padded = [torch.tensor(row or [_Token(0, 0, 0)], dtype=torch.float64) for row in rows]
    fields = nn.utils.rnn.pad_sequence(padded, batch_first=True).unbind(2)
    return {
        name: column.float() if name == "share" else column.long()
        for name, column in zip(_Token._fields, fields, strict=True)
    }
