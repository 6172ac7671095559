import random
from pydoc_data.topics import topics

import pytest

from lightning_lm.metrics.cider import caption_words, cider_d
from lightning_lm.metrics.meteor import meteor_name
from lightning_lm.metrics.overlap import text_overlap
from lightning_lm.metrics.words import split_words
from tests.metrics.nltk_reference import nltk_words

# Whatever a rule of NLTK's tokenizer looks for, and characters that regular expression engines class differently.
FRAGMENTS = [
    *["a", "I", "x", "s", "t", "d", "n", "m", "re", "ll", "The", "word", "Mr", "7", "42", "3rd", "is", "was", "ye"],
    *["more", "can", "not", "cannot", "Gonna", "wanna", "gimme", "gotta", "LEMME"],
    *["n't", "'s", "'T", "'ll", "''", "``", "--", "...", ". ", ", ", "\n\n"],
    *".,:;'\"`?!()[]{}<>@#$%&*-_/«»“”‘’„–—\n\t\xa0\x1cé½ſı٣\u0301\ufffd",  # noqa: RUF001
    *" " * 30,
]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ""),
        (" \n", ""),
        ("It works. So does this.", "It works . So does this ."),
        ('"I cannot," she said; it\'s $1,000.50 (or so).', "`` I can not , '' she said ; it 's $ 1,000.50 ( or so ) ."),
    ],
)
def test_known_answers(text, words):
    assert split_words(text) == words.split()


def test_equals_nltk_on_windows_of_prose():
    prose = "\n".join(topics.values())
    rng = random.Random(0)
    for _ in range(300):
        start = rng.randrange(len(prose))
        text = prose[start : start + rng.choice([30, 300])]
        assert split_words(text) == nltk_words(text), repr(text)


def test_equals_nltk_on_jumbled_punctuation():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 16)))
        assert split_words(text) == nltk_words(text), repr(text)


def test_changing_a_result_does_not_change_the_next():
    split_words("two words").clear()
    assert split_words("two words") == ["two", "words"]


@pytest.mark.parametrize(
    "text",
    [
        "床前明月光疑是地上霜举头望明月低头思故乡",
        "わたしはコーヒーを毎朝のみますが紅茶はのみません",
        "วันนี้อากาศดีมากเราจึงไปเดินเล่นที่สวน",
    ],
    ids=["Chinese", "Japanese", "Thai"],
)
def test_a_script_without_spaces_is_scored_by_its_characters(text):
    words = split_words(text)
    assert "".join(words) == text
    perfect = text_overlap(words, words)
    assert perfect["bleu_cumulative_4"] == perfect["bleu_4"] == perfect["jaccard_13"] == 1
    assert perfect[meteor_name()] == pytest.approx(1, abs=1e-3)
    assert 0.8 < text_overlap(split_words(text[:-1] + "猫"), words)["bleu_cumulative_4"] < 1
    assert cider_d([text, "a cat"], [[text], ["a dog"]])[0] == pytest.approx(10)


def test_latin_words_inside_such_a_script_stay_whole():
    assert split_words("我用Python 3写代码。") == ["我", "用", "Python", "3", "写", "代", "码", "。"]
    assert caption_words("A dog's 毛, café-au-lait!") == ["a", "dog's", "毛", "café-au-lait"]


@pytest.mark.parametrize(("one", "other"), [("ม้า", "มา"), ("दिल", "दाल")], ids=["Thai", "Hindi"])
def test_captions_that_differ_in_a_vowel_or_tone_are_no_match(one, other):
    assert caption_words(one) != caption_words(other)
