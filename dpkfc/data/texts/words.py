"""Texts as TF-IDF rows of norm 1. No row depends on another private text.

A text is stored as a four-bit count for each feature, so none is too long.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import numpy as np
import regex
import torch
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator
from torch import Tensor
from torch.nn import functional

from dpkfc.data.spelling import bucket, fold
from dpkfc.engine.batches import send
from dpkfc.precondition.probes import Probes, draw_rows

# Chinese, Japanese, Thai, Lao, Burmese and Khmer have no spaces, so there each character is a word.
# A letter keeps its marks, which in many scripts are its vowels.
_UNSPACED = r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]"
_LETTER, _MARKS = r"[\p{L}\p{N}_]", r"[\p{M}--[\ufe00-\ufe0f]]*"
_WORD = regex.compile(rf"(?V1)(?:[{_LETTER}--{_UNSPACED}]+{_MARKS})+|{_LETTER}{_MARKS}")
_LONGEST_PROBE = 256  # words
_MOST_COUNT = 15
_TERM_WEIGHTS = torch.tensor([0, *(1 + math.log(n) for n in range(1, _MOST_COUNT + 1))])
_BYTE_WEIGHTS = torch.cartesian_prod(_TERM_WEIGHTS, _TERM_WEIGHTS)  # [256, 2]
_TensorAsList = Annotated[Tensor, PlainValidator(torch.tensor), PlainSerializer(Tensor.tolist)]


def words_of(segments: Sequence[str]) -> list[str]:
    """Cut a text into words, without case. A Turkish capital İ becomes a plain i."""
    return _WORD.findall(fold(" ".join(segments)).replace("i\u0307", "i"))


@dataclass(frozen=True, eq=False)
class BagOfWords:
    """A word that occurs n times weighs (1 + ln n) idf. It is hashed, unless there are `slots`."""

    width: int
    slots: Mapping[str, int] | None = None
    idf: _TensorAsList | None = None
    dtype: ClassVar[type] = np.uint8
    tokens: ClassVar[None] = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one stored text."""
        return ((self.width + 1) // 2,)

    @property
    def probes(self) -> "BagOfWords":
        """Itself, as a source of probes."""
        return self

    def encode(self, texts: Sequence[Sequence[str]]) -> NDArray[Any]:
        """Store how often each feature occurs in each text."""
        counts = np.zeros((len(texts), 2 * self.shape[0]), np.uint8)
        for row, segments in zip(counts, texts, strict=True):
            found = Counter(self.features(segments))
            row[list(found)] = np.minimum(list(found.values()), _MOST_COUNT)
        return counts[:, 0::2] << 4 | counts[:, 1::2]

    def features(self, segments: Sequence[str]) -> list[int]:
        """List the feature of each word in a text."""
        if self.slots is None:
            return [bucket(word, self.width) for word in words_of(segments)]
        return [self.slots[word] for word in words_of(segments) if word in self.slots]

    def decode(self, stored: Tensor) -> Tensor:
        """Turn stored counts into weighted rows of norm 1."""
        weights = functional.embedding(stored.int(), send(_BYTE_WEIGHTS, stored.device))
        return self._weighted(weights.flatten(1)[:, : self.width])

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Draw uniformly random words, in texts of log-uniform length."""
        for rows in draw_rows(count, count, generator):
            words = torch.randint(self.width, (len(rows), _LONGEST_PROBE), generator=generator)
            lengths = _LONGEST_PROBE ** torch.rand(len(rows), 1, generator=generator)
            words = words.where(torch.arange(_LONGEST_PROBE) < lengths, words[:, :1])
            yield self._weighted(torch.zeros(len(rows), self.width).scatter_(1, words, 1)), None

    def _weighted(self, rows: Tensor) -> Tensor:
        if self.idf is not None:
            rows *= send(self.idf, rows.device)
        return functional.normalize(rows)


@dataclass(frozen=True, eq=False)
class DocumentCounts(BagOfWords):
    """Remembers the words of the texts that it encodes, which must be public."""

    texts: list[set[str]] = field(default_factory=list)

    def encode(self, texts: Sequence[Sequence[str]]) -> NDArray[Any]:
        self.texts.extend(set(words_of(segments)) for segments in texts)
        return np.zeros((len(texts), *self.shape), np.uint8)

    def fitted(self, width: int, own_vocabulary: bool) -> BagOfWords:
        """Fit a bag of words, with idf = 1 + ln((1 + texts) / (1 + texts with the feature))."""
        if own_vocabulary:
            counts = Counter(word for text in self.texts for word in text)
            common = sorted(counts, key=lambda word: (-counts[word], word))[:width]
            slots = {word: slot for slot, word in enumerate(common)}
            having = [counts[word] for word in common]
        else:
            found = Counter(n for text in self.texts for n in {bucket(w, width) for w in text})
            slots, having = None, [found[slot] for slot in range(width)]
        idf = 1 + ((1 + len(self.texts)) / (1 + torch.tensor(having))).log()
        return BagOfWords(len(having), slots, idf)
