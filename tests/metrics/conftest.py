"""Fixtures that choose which WordNet the package finds: none, a tiny one written here, or the machine's own."""

from pathlib import Path

import nltk.data
import pytest

from lightning_lm.metrics import wordnet
from tests.metrics.nltk_reference import nltk_wordnet

SYNSETS = {
    "noun": ["car auto motor_car", "car railcar", "dog hound Canis", "wolf lobo", "child kid", "man guy", "box crate"],
    "verb": ["run go", "hound dog track", "buy get", "try test", "make form"],
    "adj": ["big large", "good fine(p)", "fast quick"],
    "adv": ["well good", "fast quick soon"],
}
IRREGULAR = {"noun": "children child\n", "verb": "ran run\nbought buy\n", "adj": "better good\n", "adv": "best well\n"}
LICENCE = "  1 Lines that start with a space are not entries.  \n"


def write_tiny_wordnet(folder: Path) -> Path:
    folder.mkdir(parents=True)
    for (part, synsets), letter in zip(SYNSETS.items(), "nvar", strict=True):
        data, offsets = LICENCE, {}
        for names in map(str.split, synsets):
            offset = f"{len(data):08d}"
            data += f"{offset} 00 {letter} {len(names):02x} {' 0 '.join(names)} 0 000 | a gloss  \n"
            for name in names:
                offsets.setdefault(name.lower().removesuffix("(p)"), []).append(offset)
        index = [f"{lemma} {letter} {len(at)} 1 @ {len(at)} 0 {' '.join(at)}  \n" for lemma, at in offsets.items()]
        (folder / f"data.{part}").write_bytes(data.encode())
        (folder / f"index.{part}").write_bytes((LICENCE + "".join(sorted(index))).encode())
        (folder / f"{part}.exc").write_bytes(IRREGULAR[part].encode())
    return folder


@pytest.fixture
def no_wordnet(monkeypatch, tmp_path):
    """Points every place that is searched at an empty folder. WordNet is looked for anew at the first use."""
    (tmp_path / "nltk_data").mkdir(mode=0o700)
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk_data")])
    monkeypatch.setattr(wordnet, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.delenv("WNSEARCHDIR", raising=False)
    wordnet.find_wordnet.cache_clear()
    yield
    wordnet.find_wordnet.cache_clear()


@pytest.fixture
def tiny_wordnet(no_wordnet, tmp_path):
    """Puts the tiny WordNet in force, and returns NLTK's reader on it."""
    write_tiny_wordnet(wordnet.DEBIAN_FOLDER)
    return nltk_wordnet(tmp_path / "scratch")


@pytest.fixture(scope="session")
def real_wordnet(tmp_path_factory):
    """NLTK's reader on the machine's WordNet. It takes seconds to load."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nltk.data, "path", list(nltk.data.path))
        reader = nltk_wordnet(tmp_path_factory.mktemp("scratch"))
        if reader is None:
            pytest.skip("needs WordNet: Debian's wordnet-base, or NLTK's data")
        yield reader


@pytest.fixture
def write_wordnet():
    """A function that writes the tiny WordNet into a new folder."""
    return write_tiny_wordnet
