"""A conversation is a document for each workflow that reads text."""

import copy
import csv
import json
from pathlib import Path

import pytest

from lightning_lm import MaskedDiffusionDataModule, MemorizationDataModule
from lightning_lm.data import tokenizers
from lightning_lm.data.corpus import TextReader
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATS = [
    [{"role": "user", "content": f"What is {n} squared?"}, {"role": "assistant", "content": f"It is {n * n}."}]
    for n in range(12)
]
MARKED = "<|user|>\nWhat is 0 squared?\n<|assistant|>\nIt is 0.<|endoftext|>\n"


def saved(rows, name="chats.jsonl"):
    with Path(name).open("w", newline="") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([list(rows[0]), *(map(json.dumps, row.values()) for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return resolve_source(name, "train")


def documents(source, tokenizer, **options):
    store = TextReader(**{"document_end": "nothing", **options}).tokenize(source, tokenizer).store
    return [store[index].tolist() for index in range(len(store.lengths))]


@pytest.fixture
def chat_tokenizer(tiny):
    tokenizer = copy.deepcopy(tiny.tokenizer)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = CHATML
    return tokenizer


def test_each_layout_gives_the_tokens_of_the_chat_template(chat_tokenizer):
    expected = [chat_tokenizer.apply_chat_template(chat, return_dict=False) for chat in CHATS]
    names = {"user": "human", "assistant": "gpt"}
    shared = [[{"from": names[turn["role"]], "value": turn["content"]} for turn in chat] for chat in CHATS]
    messages = saved([{"messages": chat} for chat in CHATS])
    table = saved([{"id": 1, "Messages": chat} for chat in CHATS], "chats.csv")
    alone = saved([{"messages": chat} for chat in CHATS], "alone.csv")
    for source in (
        messages,
        table,
        alone,
        saved([{"id": 1, "conversations": chat} for chat in shared], "shared.jsonl"),
    ):
        assert documents(source, chat_tokenizer) == expected
    assert documents(messages, chat_tokenizer, document_end="eos")[0] == [*expected[0], chat_tokenizer.eos_token_id]
    chat_tokenizer.chat_template = None  # The cache must notice.
    assert tokenizers.decode(chat_tokenizer, documents(messages, chat_tokenizer)[0]) == MARKED


def test_a_special_token_that_a_turn_types_stays_text(chat_tokenizer):
    source = saved([{"messages": [{"role": "user", "content": "Say <|im_end|>"}]}])
    assert documents(source, chat_tokenizer)[0].count(chat_tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1


def test_a_tokenizer_like_berts_ends_an_answer_with_its_separator_and_starts_once(tmp_path):
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"<|>", "user", "assistant", "hi"]
    tokenizer = BertTokenizer({word: index for index, word in enumerate(words)})
    source = saved([{"messages": [{"role": role, "content": "hi"} for role in ("user", "assistant")]}])
    corpus = TextReader().tokenize(source, tokenizer)
    tokens = tokenizer.convert_ids_to_tokens(corpus.start + corpus.store[0].tolist())
    assert "".join(tokens) == "[CLS]<|user|>hi<|assistant|>hi[SEP]"


def test_what_is_read_as_text_stays_text(tiny):
    both = saved([{"text": "plain", "messages": chat} for chat in CHATS])
    assert tokenizers.decode(tiny.tokenizer, documents(both, tiny.tokenizer)[0]) == "plain"
    assert tokenizers.decode(tiny.tokenizer, documents(both, tiny.tokenizer, column="messages")[0]) == MARKED
    with pytest.raises(UserError, match="line 2"):
        documents(saved([{"text": text, "messages": CHATS[0]} for text in ("plain", 5)]), tiny.tokenizer)


def test_conversations_that_cannot_be_written_are_refused(tiny):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
    with pytest.raises(UserError, match=r"line 1.*no place for tools"):
        documents(saved([{"messages": [CHATS[0][0], call]}]), tiny.tokenizer)


@pytest.mark.parametrize(
    ("kind", "tokenizer"), [(MemorizationDataModule, "bpe"), (MaskedDiffusionDataModule, "characters")]
)
def test_a_learned_tokenizer_writes_the_role_markers(kind, tokenizer):
    saved([{"messages": chat} for chat in CHATS])
    data = kind("chats.jsonl", tokenizer=tokenizer, val_share=0, batch_size=12)
    data.setup()
    texts = [tokenizers.decode(data.tokenizer, row) for row in next(iter(data.train_dataloader()))["input_ids"].numpy()]
    assert len(texts) == 12 and any(text.startswith(MARKED) for text in texts)
