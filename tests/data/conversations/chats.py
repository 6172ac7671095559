"""Short ways to write conversations, templates and files, and to read back what an example teaches."""

import copy
import csv
import functools
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_lm.data.conversations.batches import plain_tokens
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.examples import Encoder
from lightning_lm.data.sources import resolve_source
from lightning_lm.data.tokenizers import learn_bpe

FORMATS = ("jsonl", "json", "csv", "parquet")
TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
CALLS = (
    "{% for call in m.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}"
)
WEATHER = {
    "name": "weather",
    "description": "Tell the weather",
    "parameters": {"type": "object", "properties": {"town": {"type": "string"}, "days": {"type": "number"}}},
}


def template(text="{{ m.content }}", calls=CALLS, end="<|end|>", tools=TOOLS, header="<|assistant|>"):
    prompt = f"{{% if add_generation_prompt %}}{header}{{% endif %}}"
    return f"{tools}{{% for m in messages %}}<|{{{{ m.role }}}}|>{text}{calls}{end}{{% endfor %}}{prompt}"


@functools.cache
def byte_tokenizer(*special):
    tokenizer = copy.deepcopy(learn_bpe(["a"], 257)) if not special else copy.deepcopy(byte_tokenizer())
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.bos_token = tokenizer.eos_token
    return tokenizer


def chat_of(source):
    """A format with a token for each byte, and a special one for each marker of the template."""
    markers = set(re.findall(r"<\|\w+\|>|<(?:start|end)_of_turn>", source))
    markers |= {"<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"}
    return ChatFormat(byte_tokenizer(*sorted(markers)), source)


def user(text, **keys):
    return {"role": "user", "content": text, **keys}


def answer(text="", *calls, **keys):
    return {"role": "assistant", "content": text, **({"tool_calls": list(calls)} if calls else {}), **keys}


def result(text):
    return {"role": "tool", "content": text}


def call(name="weather", arguments=None):
    arguments = {"town": "Oslo"} if arguments is None else arguments
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def save(rows, extension="jsonl"):
    file, names = Path(f"rows.{extension}"), list(dict.fromkeys(name for row in rows for name in row))
    if extension == "parquet":
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), file)
    elif extension == "csv":
        cells = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows]
        with file.open("w", newline="") as stream:
            writer = csv.DictWriter(stream, names)
            writer.writeheader()
            writer.writerows(cells)
    else:
        file.write_text(json.dumps(rows) if extension == "json" else "".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def examples(chat, rows, extension="jsonl"):
    file = rows if isinstance(rows, str) else save(rows, extension)
    return Encoder(chat, 100_000, False).examples(resolve_source(file, "train"))


def shown(tokenizer, sequence):
    """An example's text, with what is learned in ⟦ ⟧."""
    runs = np.split(sequence, np.flatnonzero(np.diff(sequence < 0)) + 1)
    texts = [tokenizer.decode(plain_tokens(run), clean_up_tokenization_spaces=False) for run in runs]
    return "".join(f"⟦{text}⟧" if run[0] < 0 else text for run, text in zip(runs, texts, strict=True))


def taught(chat, rows, extension="jsonl"):
    store = examples(chat, rows, extension).store
    return [shown(chat.tokenizer, store[index]) for index in range(len(store))]


def learned(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)


def unmarked(text):
    return re.sub("[⟦⟧]", "", text)
