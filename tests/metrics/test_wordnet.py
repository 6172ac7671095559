import random
import shutil
from pathlib import Path

import pytest

from lightning_lm.errors import UserError
from lightning_lm.metrics.wordnet import find_wordnet
from tests.metrics.nltk_reference import nltk_wordnet

CAR = {"car", "auto", "motor_car", "railcar"}
ENDINGS = ["", "s", "es", "ed", "d", "ing", "er", "r", "est", "st"]
ODD_WORDS = ["", " ", "1", "s", "ing", "car n", "CAR", "é", "\ud800", "zzzz", "wolves", "men", "tries", "making"]


def assert_same_synonyms(words, reader):
    for word in words:
        expected = {lemma.name() for synset in reader.synsets(word) for lemma in synset.lemmas()}
        assert find_wordnet().synonyms(word) == expected, repr(word)


def test_known_synonyms(tiny_wordnet):
    synonyms = find_wordnet().synonyms
    assert synonyms("Cars") == CAR
    assert synonyms("bought") == {"buy", "get"}
    assert synonyms("better") == {"good", "fine"}
    assert synonyms("dog") == {"dog", "hound", "Canis", "track"}


def test_equals_nltk_on_a_tiny_wordnet(tiny_wordnet):
    inflected = [lemma + ending for lemma in tiny_wordnet.all_lemma_names() for ending in ENDINGS]
    assert_same_synonyms([*inflected, *ODD_WORDS, "children", "ran", "best"], tiny_wordnet)


def test_equals_nltk_on_the_real_wordnet(real_wordnet):
    lemmas = random.Random(0).sample(sorted(real_wordnet.all_lemma_names()), 200)
    inflected = [lemma + ending for lemma in lemmas for ending in ENDINGS]
    rare_rules = ["buses", "boxes", "waltzes", "churches", "dishes", "firemen", "cities", "roofs", "larger", "largest"]
    irregular = ["geese", "axes", "went", "worse", "offer", "his", "galore", "'hood", "zyrian"]
    assert_same_synonyms([*inflected, *rare_rules, *irregular, *ODD_WORDS], real_wordnet)


def test_none_is_found_where_there_is_none(no_wordnet, tmp_path):
    (tmp_path / "debian").mkdir()
    assert find_wordnet() is None


@pytest.mark.parametrize("zipped", [False, True])
def test_nltk_data_comes_first(no_wordnet, write_wordnet, tmp_path, monkeypatch, zipped):
    folder = write_wordnet(tmp_path / "nltk_data" / "corpora" / "wordnet")
    if zipped:
        shutil.make_archive(str(folder), "zip", folder.parent, "wordnet")
        shutil.rmtree(folder)
    monkeypatch.setenv("WNSEARCHDIR", str(write_wordnet(tmp_path / "named")))
    assert Path(find_wordnet().location).is_relative_to(folder.parent)
    assert find_wordnet().synonyms("car") == CAR
    assert_same_synonyms(["dogs"], nltk_wordnet(tmp_path / "scratch"))


def test_wnsearchdir_comes_before_debian(no_wordnet, write_wordnet, tmp_path, monkeypatch):
    write_wordnet(tmp_path / "debian")
    monkeypatch.setenv("WNSEARCHDIR", str(write_wordnet(tmp_path / "named")))
    assert find_wordnet().location == str(tmp_path / "named")
    assert find_wordnet().synonyms("car") == CAR


def test_a_wnsearchdir_without_wordnet_is_refused(no_wordnet, tmp_path, monkeypatch):
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path / "mistyped"))
    with pytest.raises(UserError, match=r"WNSEARCHDIR=.*mistyped: expected WordNet's files"):
        find_wordnet()


def test_shifted_offsets_are_refused_rather_than_misread(no_wordnet, write_wordnet, tmp_path):
    data = write_wordnet(tmp_path / "debian") / "data.noun"
    data.write_bytes(data.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(UserError, match=r"data\.noun: expected a synset at byte"):
        find_wordnet().synonyms("car")


def test_files_that_are_links_and_that_a_group_can_write_are_read(no_wordnet, write_wordnet, tmp_path, monkeypatch):
    (tmp_path / "named").mkdir()
    for file in write_wordnet(tmp_path / "installed").iterdir():
        file.chmod(0o664)
        (tmp_path / "named" / file.name).symlink_to(file)
    monkeypatch.setenv("WNSEARCHDIR", "named")
    assert find_wordnet().synonyms("car") == CAR
