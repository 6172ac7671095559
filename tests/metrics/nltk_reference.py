"""The text metrics by plain NLTK calls: the reference for the tests, and the baseline for the benchmark."""

import math
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

import nltk.data
from nltk.corpus.reader.wordnet import WordNetCorpusReader
from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer
from nltk.translate.bleu_score import sentence_bleu
from nltk.translate.meteor_score import meteor_score
from nltk.util import ngrams

from lightning_lm.metrics.wordnet import find_wordnet

_SPLITTER = PunktSentenceTokenizer()
_TOKENIZER = NLTKWordTokenizer()
_INDIVIDUAL_WEIGHTS = {f"bleu_{n}": (0,) * (n - 1) + (1,) for n in (1, 2, 3, 4, 5, 10, 15, 20)}
_CUMULATIVE_WEIGHTS = {f"bleu_cumulative_{n}": (1 / n,) * n for n in (1, 2, 3, 4)}
_WEIGHTS = _INDIVIDUAL_WEIGHTS | _CUMULATIVE_WEIGHTS


class _EnglishReader(WordNetCorpusReader):
    def map_wn(self, version: str = "wordnet") -> None:
        """The mapping serves other languages only, and would need NLTK's own download of WordNet."""


class _NoSynonyms:
    def synsets(self, word: str) -> list:
        return []


def nltk_wordnet(scratch: Path) -> WordNetCorpusReader | None:
    """NLTK's own reader on the WordNet that the package uses, copied into `scratch`; None where there is none."""
    found = find_wordnet()
    if found is None:
        return None
    folder = scratch / "wordnet"
    source = Path(found.location)
    if source.parent.suffix == ".zip":
        shutil.unpack_archive(source.parent, scratch)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in ("index.*", "data.*", "*.exc"):
            for path in source.glob(pattern):
                shutil.copyfile(path, folder / path.name)
    # The reader wants a name for each of the 45 lexicographer files. No synonym depends on them.
    (folder / "lexnames").write_text("".join(f"{number:02d} file{number} 0\n" for number in range(45)))
    # NLTK reads only below the folders on its data path.
    nltk.data.path.append(str(scratch))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The multilingual functions")
        return _EnglishReader(str(folder), None)


def nltk_words(text: str) -> list[str]:
    """What `split_words` should return."""
    return [word for sentence in _SPLITTER.tokenize(text) for word in _TOKENIZER.tokenize(sentence)]


def nltk_overlap(
    candidate: Sequence[str], reference: Sequence[str], wordnet: WordNetCorpusReader | None
) -> dict[str, float]:
    """What `text_overlap` should return, except that a BLEU of 0 may come as 1e-77 or less."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*The hypothesis contains 0 counts")
        # One call for all the weights, which is NLTK at its fastest.
        bleus = sentence_bleu([reference], candidate, weights=list(_WEIGHTS.values()))
    scores = dict(zip(_WEIGHTS, map(float, bleus), strict=True))
    in_candidate, in_reference = set(ngrams(candidate, 13)), set(ngrams(reference, 13))
    either = in_candidate | in_reference
    scores["jaccard_13"] = len(in_candidate & in_reference) / len(either) if either else math.nan
    name = "meteor_no_synonyms" if wordnet is None else "meteor"
    scores[name] = meteor_score([reference], candidate, wordnet=_NoSynonyms() if wordnet is None else wordnet)
    return scores
