"""Matching memories by their words, where the server's search cannot. No I/O."""

import re
from collections import Counter

from .._core.revisions import Json
from .stop_words import STOP_WORDS

# The server's score for a memory is about this many times its relevance.
_SCORE_PER_RELEVANCE = 1.5
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean, where spaces do not set each word apart.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u9fff\uac00-\ud7af"
# Accents, and the vowel signs of Hebrew, Arabic and the Indic scripts, which `\w` leaves out.
_SIGNS = "\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W{_UNSPACED}]|[{_SIGNS}])+)")
_SHORTEST_STEM, _LONGEST_STEM = 4, 5


def non_ascii_words(query: str) -> str:
    """Return the words that the server's keyword search and default embedder cannot read."""
    return " ".join(word[0] for word in _WORD.finditer(query) if not word[0].isascii())


def keywords_of(text: str) -> str:
    """Return a text without its stop words and punctuation."""
    words = (word[0] for word in _WORD.finditer(text.replace("_", " ")))
    return " ".join(word for word in words if word.casefold() not in STOP_WORDS)


def _terms(query: str) -> set[str]:
    """Return the stems to look for, in a text that has a space on each side of every word."""
    terms = set()
    for run, word in _WORD.findall(query.casefold()):
        if run:
            terms |= {run[at : at + 2] for at in range(max(1, len(run) - 1))}
        elif len(word) < _SHORTEST_STEM:
            terms.add(f" {word} ")
        else:
            terms.add(" " + word[: max(_SHORTEST_STEM, min(len(word) - 1, _LONGEST_STEM))])
    return terms


def match_words(query: str, rows: list[Json]) -> list[Json]:
    """Return the rows that share a word with the query, scored on the server's scale.

    The server gives any keyword match a relevance near 0.5. Here, rarer words add more to that.
    """
    asked, matches = _terms(query), []
    for raw in rows:
        text = "".join(f" {word[0]} " for word in _WORD.finditer(raw["content"].casefold()))
        if common := [term for term in asked if term in text]:
            matches.append((raw, common))
    frequency = Counter(term for _, common in matches for term in common)
    scored = []
    for raw, common in matches:
        relevance = 0.5 + 0.5 * sum(1 / frequency[term] for term in common) / len(asked)
        scores = {"relevance_score": relevance, "boosted_score": relevance * _SCORE_PER_RELEVANCE}
        scored.append(raw | scores)
    return scored
