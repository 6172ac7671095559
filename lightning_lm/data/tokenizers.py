"""Tokenizers: any from Hugging Face, or characters or a BPE learned from the data."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError
from lightning_lm.hub import model_commit

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

LEARNED_TOKENIZERS = ("bpe", "characters")
END_TOKEN = "<|endoftext|>"
UNKNOWN_TOKEN = "<|unknown|>"
SMALLEST_BPE = 257  # Every byte, and the end token.
_FINGERPRINTS: WeakKeyDictionary[PreTrainedTokenizerBase, dict[object, str]] = WeakKeyDictionary()


def load_tokenizer(
    name: str | Path, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    """A tokenizer from the Hugging Face hub or a folder."""
    from transformers import AutoTokenizer

    revision = model_commit(name, revision)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(
            f"No tokenizer could be loaded from {str(name)!r}: expected a Hugging Face name such as "
            f"'openai-community/gpt2', or a folder that holds one. ({str(error).splitlines()[0]})"
        ) from error
    # A folder with a model and no tokenizer files loads without complaint, as an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{str(name)!r} holds no tokenizer files. Save the model's tokenizer into it.")
    return tokenizer


def learn_bpe(texts: Iterable[str], vocab_size: int) -> PreTrainedTokenizerBase:
    """A byte-level BPE in GPT-2's manner. It can encode any text, and may end up smaller than `vocab_size`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return _wrap(backend)


def learn_characters(texts: Iterable[str]) -> PreTrainedTokenizerBase:
    """A token for each character of `texts`, and one for any other."""
    from tokenizers import Tokenizer, decoders, models

    characters: set[str] = set()
    for text in texts:
        characters.update(text)
    vocabulary = {token: index for index, token in enumerate([END_TOKEN, UNKNOWN_TOKEN, *sorted(characters)])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[], unk_token=UNKNOWN_TOKEN))
    backend.decoder = decoders.Fuse()
    return _wrap(backend, unk_token=UNKNOWN_TOKEN)


def _wrap(backend: Tokenizer, **special_tokens: str) -> PreTrainedTokenizerBase:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_TOKEN, clean_up_tokenization_spaces=False, **special_tokens
    )


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Token ids with nothing added. A special token's name in the text is spelled out, and stays text."""
    if not texts:
        return []
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
    return tokenizer(list(texts), verbose=False, **options)["input_ids"]


def encode_continuation(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Return the ids of a text that follows another. Encoded alone, SentencePiece would put a space before it."""
    alone, before, whole = encode(tokenizer, [text, "\n", "\n" + text])
    return whole[len(before) :] if whole[: len(before)] == before and not text.startswith(" ") else alone


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int] | np.ndarray) -> str:
    """The text of token ids, special tokens included and spaces untouched."""
    # As an array, since transformers checks the type of each entry of a list.
    return str(tokenizer.decode(np.asarray(tokens, np.int64), clean_up_tokenization_spaces=False))


def token_texts(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int] | np.ndarray) -> list[str]:
    """Each token's part of the text. A character that takes several tokens is with the last of them."""
    texts, read = [], 0
    for end in range(1, len(tokens) + 1):
        # Decoded alone, a token may lose its leading space.
        start = max(read - 4, 0)
        before, after = decode(tokenizer, tokens[start:read]), decode(tokenizer, tokens[start:end])
        unfinished = after.endswith("\ufffd") and end - read < 4 and end < len(tokens)
        texts.append("" if unfinished else after[len(before) :])
        read = read if unfinished else end
    return texts


def encode_prompt(tokenizer: PreTrainedTokenizerBase, text: str, what: str = "The prompt") -> list[int]:
    """A user's prompt without a start token. What the vocabulary cannot spell is refused."""
    tokens = encode(tokenizer, [text])[0]
    if tokenizer.unk_token_id in tokens:
        characters = sorted(set(text))
        spelled = zip(characters, encode(tokenizer, characters), strict=True)
        missing = "".join(character for character, ids in spelled if tokenizer.unk_token_id in ids)
        raise UserError(
            f"{what} has characters outside the vocabulary: {missing!r}. Leave them out, or use another tokenizer."
        )
    return tokens


def start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The start token, in a list, if this tokenizer puts one before each text."""
    first = tokenizer("a")["input_ids"][:1]
    is_marker = first in ([tokenizer.bos_token_id], [tokenizer.cls_token_id])
    return first if is_marker and first != encode(tokenizer, ["a"])[0][:1] else []


def end_token(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The token that ends a text. BERT's tokenizers call it the separator."""
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def special_ids(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Return the ids that stand for no text. `all_special_ids` lacks a chat template's markers."""
    added = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    return frozenset([*tokenizer.all_special_ids, *added])


def text_pieces(text: str, size: int = 1_000_000) -> Iterator[str]:
    """A huge text in parts, cut before a space where there is one. Tokenizers need ~100 bytes for each character."""
    start = 0
    while len(text) - start > size:
        space = text.rfind(" ", start + 1, start + size)
        end = space if space > 0 else start + size
        yield text[start:end]
        start = end
    yield text[start:]


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Equal for two tokenizers that turn text into the same ids, wherever they were loaded from."""
    # It takes half a second for GPT-2's, and every save asks for it. Adding a token changes the key.
    key = len(tokenizer), tokenizer.eos_token_id, tuple(start_tokens(tokenizer))
    known = _FINGERPRINTS.setdefault(tokenizer, {})
    if key not in known:
        known[key] = _fingerprint(tokenizer)
    return known[key]


def _fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    rules: object = type(tokenizer).__name__
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        parts = json.loads(backend.to_str())
        rules = [parts["normalizer"], parts["pre_tokenizer"], parts["model"].get("merges")]
    return digest(tokenizer.get_vocab(), rules, tokenizer.eos_token_id, start_tokens(tokenizer))


def tokenizer_to_files(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Return what `save_pretrained` writes, by file name, for a checkpoint to carry."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(filter(Path.is_file, Path(folder).rglob("*")))  # Further chat templates lie in a subfolder.
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def tokenizer_from_files(files: Mapping[str, bytes], trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            file = (Path(folder) / name).resolve()
            if not file.is_relative_to(Path(folder).resolve()):
                raise UserError(f"The checkpoint names a tokenizer file outside its folder, {name!r}. Do not use it.")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return load_tokenizer(folder, trust_remote_code=trust_remote_code)
