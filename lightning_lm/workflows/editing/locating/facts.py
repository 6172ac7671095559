"""An edit as tokens, cut at its subject's last token, alone and behind prefixes that the model writes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError
from lightning_lm.metrics.words import is_unspaced
from lightning_lm.models.answering import answer_tokens, seeded_choice
from lightning_lm.models.decoding import Sampling
from lightning_lm.workflows.editing.cases import Encoder
from lightning_lm.workflows.editing.locating.blocks import Blocks
from lightning_lm.workflows.editing.records import Record

_OPENINGS = ("The", "Therefore", "Because", "I", "You")
_PREFIX_TOKENS = 10


class Context(NamedTuple):
    """`head` ends with the subject's last token, and `tail` is the rest of the prompt."""

    head: list[int]
    tail: list[int]


class Fact(NamedTuple):
    contexts: list[Context]  # The bare prompt, and then its copies behind prefixes.
    answer: list[int]
    subject: list[int]  # The subject alone. What the model expects after it should not change.


def has_subject(record: Record) -> bool:
    try:
        subject_span(record)
    except UserError:
        return False
    return True


def subject_span(record: Record) -> tuple[int, int]:
    """Return where the subject stands in the prompt, as whole words and in any letter case."""
    if not record.subject:
        raise UserError(
            f"{record.place} has no subject, which this method needs: expected the words of the prompt that the fact "
            "is about, in a column `subject` or as --subject. The method finetune needs none."
        )
    text = re.escape(record.subject)
    patterns = [rf"(?<!\w){text}(?!\w)", rf"(?i)(?<!\w){text}(?!\w)"]
    # Scripts without capitals join words or their endings, and a name of several words is no chance part of another.
    if record.subject.lower() == record.subject.upper() or " " in record.subject or is_unspaced(record.prompt):
        patterns.append(rf"(?i){text}")
    for pattern in patterns:
        if found := re.search(pattern, record.prompt):
            return found.span()
    raise UserError(
        f"{record.place} has the subject {record.subject!r}, which is not in its prompt {record.prompt!r}. "
        "Spell it as the prompt does."
    )


def tokens_through(encoder: Encoder, text: str, end: int) -> int:
    """Return how many of a text's tokens begin before the character `end`."""
    found = encoder.tokenizer(text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True)
    return sum(start < end for start, _ in found["offset_mapping"])


def written_prefixes(blocks: Blocks, encoder: Encoder, count: int, seed: int) -> list[list[int]]:
    """Return sentences of the model's own. Behind them, an edit does not depend on the subject's place in the text."""
    tokenizer, prefixes = encoder.tokenizer, []
    full_stop, ends = tokenizers.encode_continuation(tokenizer, "."), list(tokenizers.special_ids(tokenizer))
    for number in range(count):
        [opening] = tokenizers.encode(tokenizer, [_OPENINGS[number % len(_OPENINGS)]])
        choose = seeded_choice(Sampling(top_k=5), len(tokenizer), seed + number)
        length = max(1, _PREFIX_TOKENS - len(opening))
        [written] = answer_tokens(blocks.split, encoder.start + opening, 1, length, ends, choose)
        prefixes.append(opening + written + full_stop)
    return prefixes


def encoded_fact(record: Record, encoder: Encoder, prefixes: Sequence[list[int]] = ()) -> Fact:
    (first, end), start = subject_span(record), encoder.start
    prompt, answer = encoder.item(record.prompt, record.target, record.place)
    cut = len(start) + tokens_through(encoder, record.prompt, end)
    contexts = [Context(prompt[:cut], prompt[cut:])]

    spaced, subject = tokenizers.encode(encoder.tokenizer, [f" {record.prompt}", record.prompt[first:end]])
    cut = tokens_through(encoder, f" {record.prompt}", end + 1)
    room = (encoder.context or 2**31) - len(start + spaced + answer[:-1])
    if room >= 0:
        contexts += [Context(start + prefix[:room] + spaced[:cut], spaced[cut:]) for prefix in prefixes]
    return Fact(contexts, answer, start + subject)


def mean_keys(blocks: Blocks, facts: Sequence[Fact], layer: int) -> Tensor:
    """Return each fact's key: half its bare prompt's, and half the mean of those behind prefixes."""
    heads = [context.head for fact in facts for context in fact.contexts]
    by_fact = blocks.keys(heads, layer).split([len(fact.contexts) for fact in facts])
    return torch.stack([(keys[0] + keys[1:].mean(0)) / 2 if len(keys) > 1 else keys[0] for keys in by_fact])


def bare_states(blocks: Blocks, facts: Sequence[Fact], layer: int) -> Tensor:
    return blocks.states([fact.contexts[0].head for fact in facts], layer)
