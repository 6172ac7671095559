import pytest

from lightning_lm.metrics import cider_d

CAPTIONS = [
    "a dog runs on the green grass",
    "two men two men ride bikes down a very long and winding road in the hills",
    "cat",
    "",
    "a red bus",
]
REFERENCES = [
    ["a brown dog runs on grass", "the dog is running on the green grass"],
    ["two men ride bikes", "men on bikes on a road", "a pair of cyclists"],
    ["a cat on the bed"],
    ["a bird"],
    ["a red bus in the street", "a red bus"],
]
# From pycocoevalcap 1.2.
EXPECTED = [3.740515029, 0.253727991, 1.349189594, 0.0, 5.769619431]


def test_it_gives_pycocoevalcaps_values_whatever_the_case_and_punctuation():
    assert cider_d(CAPTIONS, REFERENCES) == pytest.approx(EXPECTED, abs=1e-8)
    assert cider_d([f"{text.title()}." for text in CAPTIONS], REFERENCES) == pytest.approx(EXPECTED, abs=1e-8)


def test_identical_captions_score_by_their_length():
    captions = ["a b c d", "e f g h i", "j k", "l"]
    assert cider_d(captions, [[text] for text in captions]) == pytest.approx([10, 10, 5, 2.5])
