import math
import random

import pytest

from lightning_lm.errors import UserError
from lightning_lm.metrics.meteor import meteor_name
from lightning_lm.metrics.overlap import text_overlap
from tests.metrics.nltk_reference import nltk_overlap

RELATED_WORDS = """
    the The a , . car cars Car auto autos railcar motor_car dog dogs hound hounded track Canis wolf wolves lobo child
    children kid kids man men guy run runs running ran go buy bought get try tries test big large good better fine well
    best fast quick soon
"""
VOCABULARIES = [["a", "b"], list("abcdeA"), RELATED_WORDS.split()[:16], RELATED_WORDS.split()]


def random_pairs(seed, count):
    """Unrelated lists, copies and near-copies, of equal and unequal lengths."""
    rng = random.Random(seed)
    for _ in range(count):
        vocabulary = rng.choice(VOCABULARIES)
        reference, candidate = (rng.choices(vocabulary, k=rng.choice([0, 1, 4, 12, 13, 20, 30, 45])) for _ in range(2))
        if rng.random() < 0.6:
            candidate = list(reference)
            for _ in range(rng.randrange(4)):
                start = rng.randint(0, len(candidate))
                candidate[start : start + rng.randrange(4)] = rng.choices(vocabulary, k=rng.randrange(4))
        yield candidate, reference


def assert_equals_nltk(pairs, wordnet):
    partial_scores = set()
    for candidate, reference in pairs:
        scores = text_overlap(candidate, reference)
        from_nltk = nltk_overlap(candidate, reference, wordnet)
        expected = {name: 0.0 if score < 1e-70 else score for name, score in from_nltk.items()}
        assert scores == pytest.approx(expected, rel=1e-14, abs=0, nan_ok=True), (candidate, reference)
        partial_scores |= {name for name, score in scores.items() if 0 < score < 1}
    assert partial_scores == set(scores), "the pairs must take every metric between its extremes"


def test_equals_nltk_without_wordnet(no_wordnet):
    assert_equals_nltk(random_pairs(seed=0, count=150), None)


def test_equals_nltk_with_a_tiny_wordnet(tiny_wordnet):
    assert_equals_nltk(random_pairs(seed=1, count=300), tiny_wordnet)


def test_equals_nltk_with_the_real_wordnet(real_wordnet):
    assert_equals_nltk(random_pairs(seed=2, count=300), real_wordnet)


def test_known_bleu():
    scores = text_overlap(list("abcxef"), list("abcdef"))
    assert [scores[f"bleu_{n}"] for n in (1, 2, 3)] == pytest.approx([0.833333, 0.6, 0.25], abs=1e-6)
    assert [scores[f"bleu_cumulative_{n}"] for n in (1, 2, 3)] == pytest.approx([0.833333, 0.707107, 0.5], abs=1e-6)
    assert scores["bleu_4"] == scores["bleu_cumulative_4"] == 0


def test_only_a_short_candidate_pays_the_brevity_penalty():
    assert text_overlap(list("ab"), list("abcd"))["bleu_1"] == pytest.approx(math.exp(-1))
    assert text_overlap(list("abcd"), list("ab"))["bleu_1"] == pytest.approx(0.5)


def test_jaccard_is_undefined_only_when_both_sides_are_short():
    words = list("abcdefghijklmn")
    assert text_overlap([*words[:13], "x"], words)["jaccard_13"] == pytest.approx(1 / 3)
    assert text_overlap(words[:12], words[:13])["jaccard_13"] == 0
    assert math.isnan(text_overlap(words[:12], words[:12])["jaccard_13"])


@pytest.mark.parametrize(("candidate", "reference"), [([], []), ([], ["a"]), (["a"], [])])
def test_empty_lists_score_zero(candidate, reference):
    scores = text_overlap(candidate, reference)
    assert math.isnan(scores.pop("jaccard_13"))
    assert meteor_name() in scores
    assert set(scores.values()) == {0}


def test_tuples_serve_as_lists():
    assert text_overlap(("a", "b"), ["a", "b"])["bleu_2"] == 1


@pytest.mark.parametrize(
    ("candidate", "reference", "message"),
    [
        ("a b", ["a"], "candidate='a b': expected a list of words"),
        (["a"], "a b", "reference='a b': expected a list of words"),
        (["a"], [["a"]], "reference starts with .*expected one flat list"),
        ([7], ["7"], "candidate starts with 7.*token ids"),
    ],
)
def test_anything_but_lists_of_words_is_refused(candidate, reference, message):
    with pytest.raises(UserError, match=message):
        text_overlap(candidate, reference)
