"""Records as tokens, and the seeded draws that make a batch of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import cycle
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.data.choosing import first_of_each, text_hashes, text_ranks
from lightning_lm.errors import UserError
from lightning_lm.metrics.words import space_between
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.editing.records import Record


class Item(NamedTuple):
    """The model reads `prompt`, and is scored on each token of `answer` with the earlier ones given."""

    prompt: list[int]
    answer: list[int]


class Contest(NamedTuple):
    """One prompt with two answers. It is won if the mean NLL of `wanted` is below that of `rival`."""

    score: str
    wanted: Item
    rival: Item


@dataclass(frozen=True)
class Case:
    """One edit, with what it is judged on. The last three come from other records."""

    record: Record
    edit: Item
    rephrasings: Sequence[Item] = ()
    neighbours: Sequence[Item] = ()
    contests: Sequence[Contest] = ()
    unrelated: Sequence[Item] = ()
    text: Sequence[Item] = ()  # An unrelated sentence, for the drawdown.
    spare: Sequence[Item] = ()  # For the baseline's KL penalty, which must not see what it is judged on.

    @property
    def contestants(self) -> list[Item]:
        return [item for contest in self.contests for item in (contest.wanted, contest.rival)]


class Groups:
    """The cases of each group are edited together. It is no list, so that Lightning leaves it as it is."""

    def __init__(self, cases: list[list[Case]]) -> None:
        self.cases = cases


class EditBatch(TypedDict):
    """A batch has a group of edits for each row. A rank with no rows gets no groups."""

    groups: Groups
    run_positions: NotRequired[Tensor]  # [rows]. The loader adds them.


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    encoder_decoder: bool
    context: int | None

    @classmethod
    def of(cls, config: Any, tokenizer: Any) -> "Encoder":
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        return cls(tokenizer, bool(config.is_encoder_decoder), context)

    @cached_property
    def start(self) -> list[int]:
        return tokenizers.start_tokens(self.tokenizer)

    def item(self, prompt: str, answer: str, place: str) -> Item:
        """Return the tokens of a prompt and its answer. With no answer, the next token alone is compared."""
        joined = space_between(prompt, answer) + answer
        read, alone, whole = tokenizers.encode(self.tokenizer, [prompt, answer, prompt + joined])
        if self.encoder_decoder:
            end = [self.tokenizer.eos_token_id]
            item = Item(self.start + read + end, alone + end)
            length = max(map(len, item))
        else:
            following = whole[len(read) :]
            if whole[: len(read)] != read:  # A token spans the two.
                following = tokenizers.encode_continuation(self.tokenizer, joined)
            item = Item(self.start + read, following if answer else [0])
            length = sum(map(len, item)) - 1
        if not read or (answer and not alone):
            raise UserError(f"{place}: the tokenizer makes nothing of {answer if read else prompt!r}. Reword it.")
        if self.context and length > self.context:
            raise UserError(
                f"{place}: the prompt {prompt[:40]!r}… and its answer have {length:,} tokens, which is beyond the "
                f"model's context of {self.context:,}. Shorten it."
            )
        return item

    def case(self, record: Record, is_scored: bool = True) -> Case:
        """Return a record's tokens. One that is only trained on needs no contests."""
        item = cache(partial(self.item, place=record.place))
        # CounterFact's three scores. Each needs a true answer that differs from the new one.
        pairs = [("efficacy", record.prompt, record.target, record.truth)]
        pairs += [("paraphrase", text, record.target, record.truth) for text in record.rephrasings]
        pairs += [("neighbourhood", text, truth, record.target) for text, truth in record.neighbours]
        return Case(
            record,
            item(record.prompt, record.target),
            [item(text, record.target) for text in record.rephrasings],
            [item(*pair) for pair in record.neighbours],
            [
                Contest(score, item(prompt, wanted), item(prompt, rival))
                for score, prompt, wanted, rival in pairs
                if is_scored and wanted and rival and wanted != rival
            ],
        )

    def statement(self, record: Record) -> tuple[Item, Item]:
        """Return a record's prompt with its true answer, and the same text with all its tokens scored."""
        item = self.item(record.prompt, record.truth or record.target, record.place)
        return item, item if self.encoder_decoder else Item(item.prompt[:1], item.prompt[1:] + item.answer)


def _with_unjudged_spares(cases: list[Case]) -> list[Case]:
    """Return the cases, with each spare prompt that judges another case replaced by one that judges none."""
    judged = {tuple(item.prompt) for case in cases for item in (*case.neighbours, *case.unrelated)}
    free = [[item for item in case.spare if tuple(item.prompt) not in judged] for case in cases]
    others = cycle(filter(None, free))
    return [replace(case, spare=own or next(others, [])) for case, own in zip(cases, free, strict=True)]


class EditRows:
    """A row is a group of `together` of the `edited` records. Unrelated rows are drawn from all `records`.

    In training, the groups and the draws change with each epoch, and a case keeps one rephrasing and one neighbour.
    """

    def __init__(
        self, split: str, records: Sequence[Record], edited: np.ndarray, encoder: Encoder, seed: int, together: int = 1
    ) -> None:
        self.split, self.records, self.edited = split, records, edited
        self.encoder, self.seed, self.together = encoder, seed, together
        self._topic = text_ranks(record.topic for record in records)
        self._sizes = np.bincount(self._topic)
        self._by_topic, self._starts = np.argsort(self._topic, kind="stable"), self._sizes.cumsum() - self._sizes
        self._order: tuple[int, np.ndarray] = -1, edited
        if len(self._sizes) <= together:
            raise UserError(
                f"{split} has too few records to draw unrelated ones from: expected at least {together + 1} different "
                f"subjects or prompts, and it has {len(self._sizes)}. Give it more, or change "
                f"{'test' if split == 'test' else 'val'}_share."
            )

    def __len__(self) -> int:
        return -(-len(self.edited) // self.together)

    def batch(self, rows: np.ndarray) -> EditBatch:
        return self.batch_at(rows, rows)

    def batch_at(self, rows: np.ndarray, run_positions: np.ndarray) -> EditBatch:
        groups = []
        for row, position in zip(rows.tolist(), run_positions.tolist(), strict=True):
            order = self._epoch_order(position // len(self))
            groups.append(self.group(order[row * self.together : (row + 1) * self.together], position))
        return {"groups": Groups(groups)}

    @cached_property
    def compatible(self) -> np.ndarray:
        """Return the first edit of each fact. Two edits of one fact cannot both hold."""
        facts = text_hashes(f"{self._topic[index]} {self.records[index].truth}" for index in self.edited)
        return self.edited[first_of_each(facts)]

    def can_group(self, together: int) -> bool:
        return together <= len(self.compatible) and together < len(self._sizes)

    def group(self, members: np.ndarray, key: int) -> list[Case]:
        rng, cases = numpy_rng(self.seed, self.split, key), []
        prompts = {self.records[index].prompt for index in members}
        for index in members:
            record = self.records[index]
            rephrasings = record.rephrasings
            neighbours = tuple(one for one in record.neighbours if one[0] not in prompts)
            if self.split == "train":
                rephrasings = tuple(rephrasings[at] for at in rng.permutation(len(rephrasings))[:1])
                neighbours = tuple(neighbours[at] for at in rng.permutation(len(neighbours))[:1])
            case = self.encoder.case(
                replace(record, rephrasings=rephrasings, neighbours=neighbours), self.split != "train"
            )
            other = self._unrelated(members, rng)
            unrelated, text = self.encoder.statement(self.records[other])
            spare = None if self.split == "train" else self._unrelated(np.r_[members, other], rng, otherwise=other)
            spares = [] if spare is None else [self.encoder.statement(self.records[spare])[0]]
            cases.append(replace(case, unrelated=[unrelated], text=[text], spare=spares))
        return _with_unjudged_spares(cases)

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if self.together > 1 and self._order[0] != epoch:
            self._order = epoch, numpy_rng(self.seed, "groups", epoch).permutation(self.edited)
        return self._order[1]

    def _unrelated(self, members: np.ndarray, rng: np.random.Generator, otherwise: int = -1) -> int:
        """Return a record of another topic than the members'. One draw suffices, by skipping their sorted records."""
        topics = np.unique(self._topic[members])
        if not (free := len(self.records) - self._sizes[topics].sum()):
            return otherwise
        place = rng.integers(free)
        for topic in topics:
            place += self._sizes[topic] * (place >= self._starts[topic])
        return int(self._by_topic[place])
