"""Conversations as documents, for a workflow that learns from all of a text and not only from the answers."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from lightning_lm.data import tokenizers
from lightning_lm.data.conversations.chat_format import ChatFormat, marker_template
from lightning_lm.data.conversations.chunks import map_conversations
from lightning_lm.data.conversations.layouts import Conversation, read_conversations
from lightning_lm.data.conversations.left_out import Tally, UnfitRowError
from lightning_lm.data.reader import read_rows
from lightning_lm.data.sources import Source
from lightning_lm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LISTS = ("messages", "conversations")
# For a template that writes today's date. The same file must give the same documents on every day.
_TODAY = datetime.date(2025, 1, 1)
_WAY_OUT = "Fix these rows or remove them, or use a tokenizer whose chat template can write them."


def holds_conversations(source: Source, column: str | None) -> bool:
    """Return whether the first row has a list of turns, and no column that is read as text or token ids."""
    wanted = _LISTS if column is None else tuple(name for name in _LISTS if name == column.strip().casefold())
    declared = {name.casefold() for name in source.hub.declared_columns} if source.hub else set()
    if not wanted or (declared and declared.isdisjoint(wanted)):
        return False
    try:
        _, row = next(read_rows(source, wanted, Counter()), ("", {}))
    except UserError:  # It is no table, or has no such column.
        return False
    names = {name for name in row if name}
    if names.isdisjoint(wanted) or (column is None and names & {"text", "input_ids"}):
        return False
    is_table = any(file.format in ("csv", "tsv") for file in source.files)
    if column is None and (len(names) > 1 or is_table):
        return True
    # A column that is named, or is the only one, is read as text wherever it holds a text.
    return not any(isinstance(row.get(name), str) for name in wanted)


def marked_texts(source: Source) -> Iterator[str]:
    """Yield each conversation with the role markers, for a tokenizer to be learned from."""
    for conversation in read_conversations(source, Counter(), answered=False):
        yield "".join(f"<|{turn['role']}|>\n{turn['content'].strip()}\n" for turn in conversation.messages)


def document_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the tokenizer's chat template, or the role markers if it has none."""
    if tokenizer.chat_template:
        return tokenizer.get_chat_template()
    if tokenizer.eos_token is None:  # BERT's tokenizers call it the separator.
        return "{% set eos_token = sep_token %}" + marker_template(tokenizer)
    return marker_template(tokenizer)


def conversation_tokens(source: Source, tokenizer: PreTrainedTokenizerBase, notes: list[str]) -> Iterator[list[int]]:
    """Yield each conversation's tokens, without the tokenizer's start token. What was left out goes into `notes`."""
    try:
        chat = ChatFormat(tokenizer, document_template(tokenizer), _TODAY)
    except UserError as error:
        raise UserError(
            f"{source} holds conversations, which this tokenizer cannot write: expected a valid chat template that "
            "ends an answer with a special token, or else an end token. Use another tokenizer, or a column of text."
        ) from error
    start = tokenizers.start_tokens(tokenizer)
    skipped: Counter[str] = Counter()
    tally, count = Tally(), 0
    for tokens in map_conversations(partial(_tokens, chat), source, skipped, tally, answered=False):
        count += 1
        yield tokens[len(start) :] if tokens[: len(start)] == start else tokens
    tally.require_few_left_out()
    if not count:
        raise UserError(f"{source} has only empty conversations; expected one with a turn. Fill it, or leave it out.")
    notes += [f"Skipped {number:,} × {kind} of {source}." for kind, number in skipped.items()]
    notes += tally.notes(source)


def _tokens(chat: ChatFormat, conversation: Conversation, tally: Tally) -> list[int]:
    try:
        written, escape = chat.write(conversation.messages, conversation.tools)
    except UnfitRowError as error:
        raise UnfitRowError(error.description, _WAY_OUT) from error
    if written.drops_reasoning:
        tally.remarks["have reasoning in an earlier turn, which the chat template leaves out"] += 1
    return chat.tokenize(written, escape).tokens
