"""BM25, to give a reranker what it meets in use: passages that share a query's words."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from quantfleet_runtime.data.sampling import sampling_key

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
"""Chinese and Japanese have no spaces, so each of their characters is a word."""


class WordSearch:
    def __init__(self, passages: Mapping[str, str]) -> None:
        self._ids = sorted(passages, key=sampling_key)
        found: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        lengths = np.zeros(len(self._ids))
        for place, name in enumerate(self._ids):
            words = Counter(_WORD.findall(passages[name].casefold()))
            lengths[place] = words.total()
            for word, count in words.items():
                found[word].append((place, count))
        self._postings = {word: np.array(entries).T for word, entries in found.items()}
        self._damping = _SATURATION * (1 + _LENGTH_WEIGHT * (lengths / max(lengths.mean(), 1) - 1))

    def nearest(self, query: str, count: int, *, but: Collection[str]) -> list[str]:
        scores = np.zeros(len(self._ids))
        for word in sorted(self._postings.keys() & set(_WORD.findall(query.casefold()))):
            places, counts = self._postings[word]
            rarity = np.log1p((len(scores) - len(places) + 0.5) / (len(places) + 0.5))
            scores[places] += rarity * counts / (counts + self._damping[places])
        best = (self._ids[place] for place in np.argsort(-scores, kind="stable")[: count + len(but)])
        return [name for name in best if name not in but][:count]
