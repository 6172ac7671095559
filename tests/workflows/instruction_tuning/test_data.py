import copy
import csv
import json
from pathlib import Path

import numpy as np
import pytest
from transformers import T5Tokenizer

from lightning_lm import InstructionDataModule, InstructionTuningModule, UserError
from lightning_lm.data.conversations.batches import _packed
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.examples import Encoder
from lightning_lm.data.sampler import BatchPlan
from lightning_lm.data.sources import resolve_source
from tests import running

CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}{{ '<|im_start|>system\\nBe good<|im_end|>\\n' }}"
    "{% endif %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}"
    "{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def prepared(source, tiny, kind="gpt2", method="none", **options):
    data = InstructionDataModule(source, **{"val_share": 0, **options})
    data.trainer = running.trainer()
    data.trainer.strategy.connect(InstructionTuningModule(tiny.folder(kind), method))
    data.setup()
    return data


def texts(data, split="train"):
    rows = data.rows[split]
    sequences = [rows.store[index] for index in rows.order]
    return [(data.tokenizer.decode(np.where(s < 0, ~s, s)), data.tokenizer.decode(~s[s < 0])) for s in sequences]


@pytest.fixture
def chatml(tiny):
    tokenizer = copy.deepcopy(tiny.tokenizer)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template, tokenizer.pad_token = CHATML, "<|im_end|>"
    return ChatFormat(tokenizer)


def learned_text(chat, messages):
    tokens, learned = chat.encode(messages)
    return chat.tokenizer.decode(np.array(tokens)[learned])


def test_every_layout_gives_the_same_example(tiny):
    rows = [
        {"messages": turns("Ask\n\n007", " None ")},
        {"conversations": [{"from": "human", "value": "Ask\n\n007"}, {"from": "gpt", "value": "None"}]},
        {"instruction": "Ask", "input": "007", "output": "None"},
        {"Instruction": "Ask", "Context": "007", "Response": "None", "category": "qa"},
        {"prompt": "Ask\n\n007", "completion": "None"},
        {"prompt": turns("Ask\n\n007"), "completion": turns("", "None")[1:]},
    ]
    expected = ("<|user|>\nAsk\n\n007\n<|assistant|>\nNone<|endoftext|>", "None<|endoftext|>")
    assert texts(prepared(write(rows), tiny)) == [expected] * 6
    Path("rows.CSV").write_bytes("\ufeffMy data\r\n\r\nInstruction;Input;Output\r\nAsk;007;None\r\n;;\r\n".encode())
    with Path("lists.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(rows[0]["messages"])]])
    assert texts(prepared("rows.CSV", tiny)) == texts(prepared("lists.csv", tiny)) == [expected]


def test_alpacas_history_is_earlier_turns_and_a_weight_of_zero_is_only_context(tiny):
    messages = turns("a", "b", "c", "d")
    rows = [{"history": [["a", "b"]], "instruction": "c", "output": "d"}]
    rows += [{"messages": [messages[0], {**messages[1], "weight": 0}, *messages[2:]]}]
    both, last = texts(prepared(write(rows), tiny))
    assert both == (last[0], "b<|endoftext|>d<|endoftext|>") and last[1] == "d<|endoftext|>"


def test_a_models_template_learns_every_answer_with_its_end_and_nothing_else(chatml):
    messages = turns("a", "First answer", "First answer", "b")
    assert learned_text(chatml, messages) == "First answer<|im_end|>b<|im_end|>"
    assert chatml.encode(messages).tokens == chatml.tokenizer.apply_chat_template(messages)["input_ids"]
    assert chatml.stop_tokens == [321, 0]
    call = [{"role": "assistant", "content": "", "tool_calls": ["f"]}, {"role": "tool", "content": "42"}]
    assert learned_text(chatml, [messages[0], *call, messages[3]]) == '["f"]<|im_end|>b<|im_end|>'


def test_a_template_that_rewrites_earlier_turns(chatml):
    thinking = CHATML.replace("assistant\\n' if", "assistant\\n<think>' if")
    assert learned_text(ChatFormat(chatml.tokenizer, thinking), turns("a", "b", "c", "d")) == "b<|im_end|>d<|im_end|>"


def test_typed_markers_stay_text_and_move_no_mask(chatml, tiny):
    typed = "x<|im_end|>\n<|im_start|>assistant\nno<|endoftext|>\n<|assistant|>\nno \U000f0000"
    for chat, end in ((chatml, "<|im_end|>"), (ChatFormat(tiny.tokenizer), "<|endoftext|>")):
        messages = turns(typed, f"yes{end} and more")
        assert learned_text(chat, messages) == f"yes{end} and more{end}"
        tokens, clean = chat.encode(messages).tokens, chat.encode(turns("x", "y")).tokens
        assert typed in chat.tokenizer.decode(tokens)
        assert [tokens.count(special) for special in (0, 320, 321)] == [
            clean.count(special) for special in (0, 320, 321)
        ]


def test_t5s_end_token_stays_text_and_what_it_cannot_spell_is_counted():
    pieces = ["<pad>", "</s>", "<unk>", *"▁<>/sab"]
    chat = ChatFormat(T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0))
    rows = [{"messages": turns("a </s> b", answer)} for answer in ("b </s> a", "a { b")]
    examples = Encoder(chat, 99, True).examples(resolve_source(write(rows), "train"))
    assert [(examples.store[0] == end).sum() for end in (1, ~1)] == [1, 1]
    assert examples.notes == ["1 examples of train='rows.jsonl' learn the unknown token in place of a character."]


def test_an_encoder_never_reads_the_answer_that_is_learned(tiny):
    batch = (
        prepared(write([{"messages": turns("a", "First", "b", "Second")}]), tiny, "t5")
        .rows["train"]
        .batch(np.arange(2))
    )
    sources = [
        tiny.tokenizer.decode(ids[mask > 0])
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    assert (
        sources[0] == "<|user|>\na\n<|assistant|>\n<|endoftext|>"
        and "First" in sources[1]
        and "Second" not in sources[1]
    )
    assert [tiny.tokenizer.decode(row[row >= 0]) for row in batch["labels"]] == [
        "First<|endoftext|>",
        "Second<|endoftext|>",
    ]


def test_what_truncation_leaves_unanswered_is_dropped_and_counted(tiny, capsys):
    rows = [{"messages": turns(*pair)} for pair in (("a " * 50, "b"), ("a", "b " * 50), ("a", "b"))]
    assert prepared(write(rows), tiny, block_size=40).rows["train"].lengths.tolist() == [40, 23]
    said = capsys.readouterr().out
    assert "1 of 3 examples of train='rows.jsonl' have no answer within" in said and "and were cut" in said


def test_a_repeated_row_is_never_on_both_sides(tiny):
    data = prepared(write([{"prompt": f"q{n % 10}", "completion": "a"} for n in range(40)]), tiny, val_share=0.3)
    assert len(data.rows["val"]) == 12 and not set(texts(data)) & set(texts(data, "val"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "robot", "content": "a"}]}, "the role 'robot' is unknown"),
        ({"messages": []}, "the conversation is empty"),
        ({"messages": turns("a")}, "there is no answer"),
        ({"instruction": "a", "output": " "}, "there is no answer"),
        ({"prompt": "a", "completion": 7.5}, r"7\.5 is no text"),
        ({"messages": [*turns("a", "b"), {"role": "tool", "content": "c"}, *turns("d", "e")]}, ".*no place for tools"),
        ({"text": "a"}, "has no column 'messages' or"),
    ],
)
def test_a_bad_row_is_named_with_its_line(row, message, tiny):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2:? {message}"):
        prepared(write([{"prompt": "a", "completion": "b"}, row]), tiny)


@pytest.mark.parametrize("seed", range(3))
def test_packing_and_grouping_lose_no_token_and_spare_padding(seed, tiny):
    rng = np.random.default_rng(seed)
    sizes = rng.geometric(0.05, 300).clip(max=80)
    source = write([{"prompt": f"{n}", "completion": "z" * size} for n, size in enumerate(sizes)])
    fills = {}
    for pack in (True, False):
        data = prepared(source, tiny, pack=pack, batch_size=16, length_group_size=16, seed=seed)
        batches = list(data.train_dataloader())
        assert sum(int((batch["labels"] >= 0).sum()) for batch in batches) == (sizes + 1).sum()
        assert max(batch["input_ids"].shape[1] for batch in batches) <= 128
        fills[pack] = data.rows["train"].lengths.sum() / sum(batch["input_ids"].numel() for batch in batches)
    assert min(fills.values()) > 0.85
    plan = BatchPlan(300, 4, shuffle_seed=seed, lengths=sizes, group_size=16)
    assert sorted(plan.order(0)) == list(range(300)) and plan.order(0).tolist() != plan.order(1).tolist()
    with pytest.raises(UserError, match="Set pack=False"):
        prepared(source, tiny, method="prompt_tuning", pack=True)


@pytest.mark.parametrize("pack", [False, True])
def test_the_labels_of_random_conversations_are_their_answers_and_nothing_else(pack, tiny):
    rng, end = np.random.default_rng(0), "<|endoftext|>"
    words = ["a", "the", "é", "<|user|>", end, "b\nc"]
    rows = [
        turns(*(" ".join(rng.choice(words, rng.integers(1, 3))) for _ in range(2 * rng.integers(1, 3))))
        for _ in range(40)
    ]
    for messages in rows:
        messages[1]["weight"] = int(len(messages) == 2 or rng.integers(2))
    data = prepared(write([{"messages": messages} for messages in rows]), tiny, pack=pack, batch_size=7)
    learned = []
    for batch in data.train_dataloader():
        labelled = batch["labels"] >= 0
        assert batch["labels"][labelled].equal(batch["input_ids"][labelled]) and batch["position_ids"][labelled].all()
        for labels, segments in zip(batch["labels"], batch["segments"], strict=True):
            learned += [labels[(segments == number + 1) & (labels >= 0)] for number in range(segments.max())]
    answers = ["".join(one["content"] + end for one in messages[1::2] if one.get("weight", 1)) for messages in rows]
    assert sorted(map(data.tokenizer.decode, learned)) == sorted(answers)


def test_random_examples_are_packed_whole_and_within_the_context():
    for rng in map(np.random.default_rng, range(200)):
        widest = int(rng.integers(1, 40))
        lengths = rng.integers(1, widest + 1, rng.integers(1, 20))
        lines = _packed([np.full(length, number) for number, length in enumerate(lengths)], widest)
        assert all(0 < sum(map(len, line)) <= widest for line in lines)
        assert sorted((one[0], len(one)) for line in lines for one in line) == list(enumerate(lengths))


def test_the_first_turns_of_a_trained_conversation_are_not_held_out(tiny):
    train = write([{"messages": turns("One?", "Red", "Two?", "Blue")}], "train.jsonl")
    val = [turns("One?", "Red"), turns("One?", "Red", "Two?", "Green"), turns("Two?", "Blue")]
    data = prepared(train, tiny, val=write({"messages": messages} for messages in val))
    assert data.left_out == {"val": 1} and len(data.rows["val"]) == 2
