"""Conversations as examples on disk.

An example is one sequence in a token store, where a token that is learned is kept as its bitwise complement. For an
encoder-decoder, the part that is not learned is the source and the rest is the target.
"""

import datetime
import json
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from lightning_lm.data import tokenizers
from lightning_lm.data.cache import cached_folder, digest
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.chunks import map_conversations
from lightning_lm.data.conversations.layouts import Conversation
from lightning_lm.data.conversations.left_out import Tally, UnfitRowError
from lightning_lm.data.conversations.messages import is_learned, reasoning_of
from lightning_lm.data.sources import Source
from lightning_lm.data.store import TokenStore, sequence_hash, write_store
from lightning_lm.errors import UserError

# Part of the cache's key: raise it when the same rows should give other examples.
_ENCODING_VERSION = 3


@dataclass(frozen=True)
class ModelNeeds:
    """What the module tells the data module before its weights are loaded."""

    encoder_decoder: bool = False
    can_pack: bool = True
    room: int | None = None  # The most tokens of an example.
    date: datetime.date | None = None  # The chat template's today.
    added_tokens: tuple[str, ...] = ()
    is_pretrained: bool = True  # Otherwise the data chooses the tokenizer.


@dataclass(frozen=True)
class Examples:
    store: TokenStore
    conversation: np.ndarray  # For each example, a hash of its conversation, which repeated rows share.
    notes: list[str]
    # A row for each answer: its example's place, and a hash of that example's tokens up to the answer's end.
    answers: np.ndarray

    def overlaps(self, places: np.ndarray, train: "Examples", trained: np.ndarray) -> np.ndarray:
        """Return, for the examples at `places`, whether each is one of `trained`, or the first turns of one.

        Conversations are compared as wholes, since many may share a long system prompt.
        """
        last_answers = np.searchsorted(self.answers[:, 0], places, side="right") - 1
        trained_answers = train.answers[np.isin(train.answers[:, 0], trained), 1]
        same_tokens = np.isin(self.answers[last_answers, 1], trained_answers)
        return same_tokens | np.isin(self.conversation[places], train.conversation[trained])


class _Example(NamedTuple):
    sequence: np.ndarray
    fate: str  # What `block_size` did to it.
    conversation_hash: int
    answer_hashes: list[int]


@dataclass(frozen=True)
class Encoder:
    chat: ChatFormat
    block_size: int
    encoder_decoder: bool

    @property
    def key(self) -> list[Any]:
        chat = self.chat
        tokenizer = [tokenizers.tokenizer_fingerprint(chat.tokenizer), sorted(tokenizers.special_ids(chat.tokenizer))]
        return [_ENCODING_VERSION, tokenizer, chat.template, chat.written_date, self.block_size, self.encoder_decoder]

    def examples(self, source: Source) -> Examples:
        from lightning_lm.data.datamodule import skipped_notes  # Here, so that workers need not import Lightning.

        def build(folder: Path) -> None:
            skipped: Counter[str] = Counter()
            fates: Counter[str] = Counter()
            tally = Tally()
            hashes, answers = array("q"), array("q")
            unknown, unspelled = self.chat.tokenizer.unk_token_id, 0
            unknown = None if unknown in self.chat.stop_tokens else unknown

            def sequences() -> Iterator[np.ndarray]:
                nonlocal unspelled
                conversations = map_conversations(self._of_conversation, source, skipped, tally)
                for examples in tqdm(conversations, f"Encoding {source}", leave=False, delay=2):
                    for example in examples:
                        fates[example.fate] += 1
                        unspelled += unknown is not None and bool((example.sequence == ~unknown).any())
                        for answer_hash in example.answer_hashes:
                            answers.extend([len(hashes), answer_hash])
                        if example.answer_hashes:
                            hashes.append(example.conversation_hash)
                            yield example.sequence

            write_store(folder, sequences())
            tally.require_few_left_out()
            notes = skipped_notes(skipped, source) + tally.notes(source)
            notes += [f"{n:,} of {fates.total():,} examples of {source} {fate}." for fate, n in fates.items() if fate]
            if unspelled:
                notes.append(f"{unspelled:,} examples of {source} learn the unknown token in place of a character.")
            if not hashes:
                raise UserError(f"{source} has no example to learn from. {' '.join(notes)} Give it one.")
            np.save(folder / "conversations.npy", hashes)
            np.save(folder / "answers.npy", np.reshape(answers, (-1, 2)))
            (folder / "notes.json").write_text(json.dumps(notes))

        folder = cached_folder("conversations", [source.fingerprint, str(source), self.key], build)
        notes = json.loads((folder / "notes.json").read_bytes())
        return Examples(
            TokenStore(folder), np.load(folder / "conversations.npy"), notes, np.load(folder / "answers.npy")
        )

    def _of_conversation(self, conversation: Conversation, tally: Tally) -> list[_Example]:
        encoded = list(self._encoded(conversation, tally))
        conversation_hash = int(digest(conversation.messages)[:15], 16)
        return [_Example(sequence, fate, conversation_hash, _answer_hashes(sequence)) for sequence, fate in encoded]

    def _encoded(self, conversation: Conversation, tally: Tally) -> Iterator[tuple[np.ndarray, str]]:
        """Yield each example, and what `block_size` did to it."""
        limit, cut = self.block_size, f"are longer than block_size={self.block_size} and were cut"
        tally.unread_columns |= {f"a turn's {key}" for key in self.chat.writer.unread_keys(conversation.messages)}
        if self.encoder_decoder:
            for source, target in self._pairs(conversation):
                sequence = np.r_[source[-limit:], ~np.array(target[:limit])]
                yield sequence, cut if max(len(source), len(target)) > limit else ""
            return
        written, escape = self.chat.write(conversation.messages, conversation.tools)
        if written.drops_reasoning:
            tally.remarks["have reasoning in an earlier turn, which the chat template drops"] += 1
        tokens, learned = self.chat.tokenize(written, escape)
        plain = np.array(tokens)
        sequence = np.where(learned, ~plain, plain)[: len(learned) - learned[::-1].index(True)]
        if not any(learned[:limit]):
            cut = f"have no answer within block_size={limit} and were dropped"
        yield sequence[:limit], cut if len(sequence) > limit else ""

    def _pairs(self, conversation: Conversation) -> Iterator[tuple[list[int], list[int]]]:
        """One for each of the assistant's turns: an encoder that read the whole conversation would read the answers."""
        tokenizer, messages = self.chat.tokenizer, conversation.messages
        for turn, message in enumerate(messages):
            if is_learned(message):
                if message.get("tool_calls") or reasoning_of(message):
                    cause = "an encoder-decoder cannot learn tool calls, nor reasoning apart from the answer's text"
                    raise UnfitRowError(cause, "Write them into the answer's text, or tune a causal model.")
                source = self.chat.prompt(messages[:turn], tools=conversation.tools)
                target = self.chat.text(message["content"])
                yield [*source, tokenizer.eos_token_id], [*target, tokenizer.eos_token_id]


def _answer_hashes(sequence: np.ndarray) -> list[int]:
    """Return a hash of the tokens up to the end of each answer."""
    learned = sequence < 0
    ends = np.flatnonzero(learned & ~np.append(learned[1:], False)) + 1
    return [sequence_hash(sequence[:end]) >> 1 for end in ends]
