import json
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing

from lightning_lm import UserError
from lightning_lm.data import tokenizers
from lightning_lm.data.corpus import TextReader
from lightning_lm.data.sources import resolve_source

TEXT = " Zoë said:\t'NA , 007 .' <|endoftext|> 🙂\n"


def documents(text, tokenizer, name="a.txt", **options):
    Path(name).write_text(text)
    corpus = TextReader(**options).tokenize(resolve_source(name, "train"), tokenizer)
    return [corpus.store[index].tolist() for index in range(len(corpus.store))], corpus


@pytest.mark.parametrize(
    "learn", [lambda: tokenizers.learn_bpe([TEXT], 280), lambda: tokenizers.learn_characters([TEXT])]
)
def test_text_survives_a_tokenizer_and_its_copy_in_a_checkpoint(learn):
    learned = learn()
    copy = tokenizers.tokenizer_from_files(tokenizers.tokenizer_to_files(learned))
    tokens = tokenizers.encode(copy, [TEXT])[0]
    assert tokenizers.decode(copy, tokens) == TEXT
    assert copy.eos_token_id not in tokens
    assert tokenizers.tokenizer_fingerprint(copy) == tokenizers.tokenizer_fingerprint(learned)


def test_the_cache_follows_the_content_the_tokenizer_and_the_options():
    letters, others = tokenizers.learn_characters(["abc\n"]), tokenizers.learn_characters(["bac!"])
    assert documents("ab\nc", letters)[0] == [[3, 4, 0], [5, 0]]
    assert documents("ba\nc", letters)[0] == [[4, 3, 0], [5, 0]]
    assert documents("ba\nc", letters, document_end="newline")[0] == [[4, 3, 2], [5, 2]]
    assert documents("ab", others, document_end="nothing")[0] == [[3, 4]]
    assert documents("ab", tokenizers.learn_characters(["b"]), document_end="nothing")[0] == [[1, 2]]


def test_a_second_use_tokenizes_nothing(monkeypatch, tiny):
    first = documents("some text\nand more", tiny.tokenizer)[0]
    monkeypatch.setattr(TextReader, "_encoded", None)
    assert documents("some text\nand more", tiny.tokenizer)[0] == first


def test_unknown_characters_are_counted_in_data_and_refused_in_a_prompt():
    letters = tokenizers.learn_characters(["ab"])
    assert "2 tokens of train='a.txt' are outside the vocabulary" in documents("axbx", letters)[1].notes[0]
    with pytest.raises(UserError, match="'xé'"):
        tokenizers.encode_prompt(letters, "aébx")


def test_token_ids_are_taken_as_they_are_and_checked(tiny):
    assert documents(json.dumps({"input_ids": [7, 0, 9]}), tiny.tokenizer, "a.jsonl")[0] == [[7, 0, 9]]
    with pytest.raises(UserError, match="token id 320: expected 0 to 319"):
        documents(json.dumps({"input_ids": [7, 320]}), tiny.tokenizer, "a.jsonl")


def test_a_start_token_is_found_only_where_the_tokenizer_adds_one():
    letters = tokenizers.learn_characters(["ab"])
    letters.bos_token = tokenizers.END_TOKEN
    assert tokenizers.start_tokens(letters) == []
    template = TemplateProcessing(f"{tokenizers.END_TOKEN} $A", special_tokens=[(tokenizers.END_TOKEN, 0)])
    letters.backend_tokenizer.post_processor = template
    tokens, corpus = documents("ab", letters, document_end="nothing")
    assert (corpus.start, tokens) == ([0], [[2, 3]])


def test_a_huge_text_in_pieces_gives_the_same_tokens(tiny):
    text = " ".join(Path(tiny.text).read_text().split())
    pieces = list(tokenizers.text_pieces(text, size=500))
    assert len(pieces) > 50
    assert sum(tokenizers.encode(tiny.tokenizer, pieces), []) == tokenizers.encode(tiny.tokenizer, [text])[0]  # noqa: RUF017
