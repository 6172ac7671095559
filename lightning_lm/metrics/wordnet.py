"""Synonyms from WordNet's database files (Miller 1995, "WordNet: A Lexical Database for English").

This gives the words that NLTK's `WordNetCorpusReader` gives. That reader (3.10.4) cannot open Debian's `wordnet-base`,
which has no `lexnames`, refuses files that are links or that a group can write, and took 25 times as long to load.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from lightning_lm.errors import UserError

DEBIAN_FOLDER = Path("/usr/share/wordnet")

# WordNet's "morphy" rules, as (inflected ending, base ending). NLTK adds "ves" to them.
_ENDINGS = {
    "noun": [
        ("s", ""),
        ("ses", "s"),
        ("ves", "f"),
        ("xes", "x"),
        ("zes", "z"),
        ("ches", "ch"),
        ("shes", "sh"),
        ("men", "man"),
        ("ies", "y"),
    ],
    "verb": [("s", ""), ("ies", "y"), ("es", "e"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")],
    "adj": [("er", ""), ("est", ""), ("er", "e"), ("est", "e")],
    "adv": [],
}
_FILES = [name for part in _ENDINGS for name in (f"index.{part}", f"data.{part}", f"{part}.exc")]


class WordNet:
    """A WordNet database. `read` returns the content of one of its files by name; `location` says where they are."""

    def __init__(self, location: str, read: Callable[[str], bytes]) -> None:
        self.location = location
        self._parts = [_PartOfSpeech(part, location, read) for part in _ENDINGS]

    def synonyms(self, word: str) -> set[str]:
        """Return the lemma names of every synset of `word` or of its base forms, with capitals and underscores."""
        word = word.lower()
        return {name for part in self._parts for name in part.synonyms(word)}


class _PartOfSpeech:
    def __init__(self, part: str, location: str, read: Callable[[str], bytes]) -> None:
        self._data_path = f"{location}/data.{part}"
        self._data = read(f"data.{part}")
        self._endings = _ENDINGS[part]
        # Bisecting the lines spares building a dictionary of 150,000 lemmas.
        self._index = sorted(read(f"index.{part}").decode().splitlines())
        exceptions = (line.split() for line in read(f"{part}.exc").decode().splitlines())
        self._irregular = {forms[0]: forms[1:] for forms in exceptions if forms}

    def synonyms(self, word: str) -> Iterator[str]:
        bases = self._irregular.get(word)
        if bases is None:
            bases = [word.removesuffix(ending) + base for ending, base in self._endings if word.endswith(ending)]
        for lemma in {word, *bases}:
            for offset in self._synset_offsets(lemma):
                yield from self._lemma_names(offset)

    def _synset_offsets(self, lemma: str) -> list[str]:
        """An index line reads: lemma, part of speech, number of synsets, ..., the byte offset of each synset."""
        prefix = lemma + " "
        row = bisect_left(self._index, prefix)
        if row == len(self._index) or not self._index[row].startswith(prefix):
            return []
        fields = self._index[row].split()
        # The prefix of an empty word finds the licence's indented lines, and that of "car n" finds "car".
        return fields[-int(fields[2]) :] if fields[:1] == [lemma] else []

    def _lemma_names(self, offset: str) -> list[str]:
        """A data line reads: offset, file number, type, number of lemmas in hex, a name and an id for each, ..."""
        start = int(offset)
        if not self._data.startswith(f"{offset} ".encode(), start):
            raise UserError(
                f"{self._data_path}: expected a synset at byte {start}, where the index points. "
                "The file is damaged, or its line ends were converted: install WordNet again."
            )
        _, _, _, count, rest = self._data[start : self._data.find(b"|", start)].decode().split(" ", 4)
        end = 2 * int(count, 16)
        # An adjective may carry a marker of its position, as in "galore(ip)".
        return [name.partition("(")[0] for name in rest.split(" ", end)[:end:2]]


@cache
def find_wordnet() -> WordNet | None:
    """Return the WordNet in NLTK's data, else in `$WNSEARCHDIR`, else Debian's, else None. Nothing is downloaded."""
    import nltk.data

    for resource in ("corpora/wordnet/", "corpora/wordnet.zip/wordnet/"):
        try:
            root = nltk.data.find(resource)
        except LookupError:
            continue
        return _open(str(root), partial(_read_nltk_file, root))
    if named := os.environ.get("WNSEARCHDIR"):
        return _open_folder(Path(named), f"WNSEARCHDIR={named}")
    if all((DEBIAN_FOLDER / name).is_file() for name in _FILES):
        return _open_folder(DEBIAN_FOLDER, str(DEBIAN_FOLDER))
    return None


def _open(location: str, read: Callable[[str], bytes], described: str | None = None) -> WordNet:
    try:
        return WordNet(location, read)
    except OSError as error:
        raise UserError(
            f"{described or location}: expected WordNet's files ({', '.join(_FILES[:3])} and so on), "
            f"but reading them failed: {error}. Fix or remove it; without WordNet, METEOR leaves synonyms out."
        ) from error


def _open_folder(folder: Path, described: str) -> WordNet:
    return _open(str(folder), lambda name: (folder / name).read_bytes(), described)


def _read_nltk_file(root: Any, name: str) -> bytes:
    with root.join(name).open() as stream:
        return stream.read()
