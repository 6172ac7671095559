"""Causal tracing (Meng et al. 2022): which MLP outputs bring a fact back, once noise has hidden its subject?

The paper restores windows of ten of 48 layers at every token, under ten draws of noise. Here a window is that share
of the layers, and four tokens are restored under four draws.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_lm.errors import UserError
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.randomness import derive_seed
from lightning_lm.workflows.editing.cases import Encoder
from lightning_lm.workflows.editing.locating.blocks import Blocks
from lightning_lm.workflows.editing.locating.facts import subject_span, tokens_through
from lightning_lm.workflows.editing.records import Record

PLACES = ("first subject token", "last subject token", "next token", "last token")
_SUBJECT = PLACES.index("last subject token")
NOISE = 3.0  # Standard deviations of the embeddings.
DRAWS = 4
_MOST_FACTS, _LEAST_FACTS = 24, 3


class Known(NamedTuple):
    """A prompt after which the model's likeliest token is the true answer's first."""

    prompt: list[int]
    subject: range
    answer: int

    @property
    def positions(self) -> tuple[int, ...]:
        """Return where each of `PLACES` is."""
        last = len(self.prompt) - 1
        return self.subject[0], self.subject[-1], min(self.subject[-1] + 1, last), last


@dataclass(frozen=True)
class Trace:
    """`effects[place, layer]` is the mean probability that the answer regains."""

    effects: Tensor
    facts: int

    @property
    def is_weak(self) -> bool:
        return bool(self.effects[_SUBJECT].max() < 0.01)

    def best_layers(self, count: int) -> list[int]:
        """Return the run of layers that restores most at the subject's last token. The last layer is no choice."""
        first = int(self.effects[_SUBJECT, :-1].unfold(0, count, 1).sum(1).argmax())
        return list(range(first, first + count))

    def rows(self) -> list[dict[str, Any]]:
        by_place = zip(PLACES, self.effects.tolist(), strict=True)
        return [{"token": place, "effects": effects, "facts": self.facts} for place, effects in by_place]


def trace(blocks: Blocks, encoder: Encoder, records: Sequence[Record], seed: int) -> Trace:
    known = list(islice(_known(blocks, encoder, records), _MOST_FACTS))
    if len(known) < _LEAST_FACTS:
        raise UserError(
            f"The model knows {len(known)} of the {len(records):,} facts to trace: expected at least {_LEAST_FACTS} "
            "rows with a prompt, a subject, and a ground_truth that it gives. Name easier facts, or leave out trace."
        )
    generator = torch.Generator().manual_seed(derive_seed(seed, "trace"))
    table = blocks.model.get_input_embeddings()
    with torch.no_grad():
        subjects = torch.tensor([token for one in known for token in one.prompt[one.subject.start : one.subject.stop]])
        deviation = float(table(subjects.to(blocks.device)).float().std())
    effects = []
    for fact in tqdm(known, "Causal tracing", leave=False, unit="fact", delay=2):
        noise = torch.randn(DRAWS, len(fact.subject), table.weight.shape[1], generator=generator)
        effects.append(fact_effects(blocks, fact, NOISE * deviation * noise))
    return Trace(torch.stack(effects).mean(0), len(known))


@torch.no_grad()
def fact_effects(blocks: Blocks, fact: Known, noise: Tensor) -> Tensor:
    """Return the [places, layers] effects for one fact, with [draws, subject tokens, width] noise."""
    clean: dict[int, Tensor] = {}
    with ExitStack() as hooks:
        for layer, matrix in enumerate(blocks.matrices):
            hooks.enter_context(matrix.register_forward_hook(partial(_remember, clean, layer)))
        _last_logits(blocks, [fact.prompt])
    positions = sorted(set(fact.positions))
    nowhere = (-1, 0)
    trials = list(product([nowhere, *product(positions, range(len(blocks)))], range(len(noise))))
    size = rows_per_pass(blocks.model, len(fact.prompt))
    found = [_restored(blocks, fact, noise, clean, trials[at : at + size]) for at in range(0, len(trials), size)]
    means = torch.cat(found).view(-1, len(noise)).mean(1)
    effects = (means[1:] - means[0]).view(len(positions), len(blocks))
    return effects[[positions.index(position) for position in fact.positions]]


def _restored(
    blocks: Blocks, fact: Known, noise: Tensor, clean: dict[int, Tensor], trials: list[tuple[tuple[int, int], int]]
) -> Tensor:
    """Return the answer's probability in each trial: a position and middle layer to restore, and a draw of noise."""
    positions, middles = torch.tensor([restored for restored, _ in trials]).T
    at_position = positions[:, None] == torch.arange(len(fact.prompt))
    reach = round(len(blocks) * 5 / 48 - 0.5)

    def corrupt(_: nn.Module, __: Any, embeddings: Tensor) -> None:
        embeddings[:, fact.subject.start : fact.subject.stop] += noise[[draw for _, draw in trials]].to(embeddings)

    def restore(layer: int, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        chosen = (at_position & ((middles - layer).abs() <= reach)[:, None]).to(output.device)
        return torch.where(chosen[:, :, None], clean[layer], output.view(*chosen.shape, -1)).view_as(output)

    with ExitStack() as hooks:
        hooks.enter_context(blocks.model.get_input_embeddings().register_forward_hook(corrupt))
        for layer, matrix in enumerate(blocks.matrices):
            hooks.enter_context(matrix.register_forward_hook(partial(restore, layer)))
        return _last_logits(blocks, [fact.prompt] * len(trials)).softmax(-1)[:, fact.answer].cpu()


def _remember(outputs: dict[int, Tensor], layer: int, _: nn.Module, __: Any, output: Tensor) -> None:
    outputs[layer] = output.flatten(0, -2)


@torch.no_grad()
def _last_logits(blocks: Blocks, prompts: list[list[int]]) -> Tensor:
    states, _ = blocks.split.states(input_ids=torch.tensor(prompts, device=blocks.device), use_cache=False)
    return blocks.split.logits(states[:, -1])


def _known(blocks: Blocks, encoder: Encoder, records: Sequence[Record]) -> Iterator[Known]:
    for record in {record.prompt: record for record in records if record.truth}.values():
        prompt, answer = encoder.item(record.prompt, record.truth, record.place)
        first, end = subject_span(record)
        if int(_last_logits(blocks, [prompt]).argmax()) == answer[0]:
            through_first, through_last = (tokens_through(encoder, record.prompt, at) for at in (first + 1, end))
            start = len(encoder.start)
            yield Known(prompt, range(start + through_first - 1, start + through_last), answer[0])
