import pytest

from lightning_lm.errors import UserError
from lightning_lm.metrics.meteor import meteor, meteor_name

CANDIDATE, REFERENCE = ["the", "auto", "is", "large"], ["the", "car", "is", "big"]


@pytest.mark.parametrize("wordnet", ["tiny_wordnet", "real_wordnet"])
def test_known_answer(request, wordnet):
    """Three matches, not four: the synonyms of "large" are looked up under its stem, "larg"."""
    request.getfixturevalue(wordnet)
    assert meteor_name() == "meteor"
    assert meteor(CANDIDATE, REFERENCE) == pytest.approx(0.736111, abs=1e-6)


def test_without_wordnet_the_score_has_another_name(no_wordnet):
    assert meteor_name() == "meteor_no_synonyms"
    assert meteor(CANDIDATE, REFERENCE) == pytest.approx(0.25)


def test_case_and_inflection_are_ignored(no_wordnet):
    assert meteor(["The", "DOGS", "jumped"], ["the", "dog", "jumps"]) == pytest.approx(1 - 0.5 / 3**3)


def test_a_repeated_word_is_paired_from_the_end(no_wordnet):
    assert meteor(["a", "b"], ["a", "b", "a"]) < meteor(["a", "b"], ["a", "b", "c"])


def test_a_text_is_refused():
    with pytest.raises(UserError, match="candidate='the auto': expected a list of words"):
        meteor("the auto", REFERENCE)
