"""Texts as the ids of a pretrained tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dpkfc.data.types import Tokens
from dpkfc.engine.batches import Batch
from dpkfc.errors import UsageError
from dpkfc.pretrained import from_hub

PADDING = -1


@dataclass(frozen=True)
class Tokenized:
    """Encodes a text as one row: id + vocabulary x segment, and -1 under the padding."""

    source: str
    length: int
    dtype: ClassVar[type] = np.int32
    probes: ClassVar[None] = None

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, loaded when it is first needed."""
        tokenizer = from_hub("AutoTokenizer", self.source)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # made up for a folder without one
            raise UsageError(f"{self.source} has no tokenizer. Name one with text.tokenizer.")
        return tokenizer

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one stored text."""
        return (self.length,)

    @cached_property
    def tokens(self) -> Tokens:
        """The size of the vocabulary, and its special ids."""
        tokenizer = self.tokenizer
        first, *_, last = tokenizer("a text")["input_ids"]
        ends = (n if n in tokenizer.all_special_ids else None for n in (first, last))
        return Tokens(len(tokenizer), next(ends), next(ends), tokenizer.pad_token_id or 0)

    def encode(self, texts: Sequence[Sequence[str]]) -> NDArray[Any]:
        """Store texts, each of one segment or two."""
        columns = map(list, zip(*texts, strict=True))
        found = self.tokenizer(*columns, truncation=True, max_length=self.length)
        stored = np.full((len(texts), self.length), PADDING, np.int32)
        for index, ids in enumerate(found["input_ids"]):
            segments = np.array(found["token_type_ids"][index]) if "token_type_ids" in found else 0
            stored[index, : len(ids)] = np.array(ids) + self.tokens.vocabulary * segments
        return stored

    def decode(self, stored: Tensor) -> Batch:
        """Turn stored texts into the model's keyword arguments."""
        present, vocabulary = stored != PADDING, self.tokens.vocabulary
        codes = stored.long().where(present, self.tokens.padding)
        inputs = {"input_ids": codes % vocabulary, "attention_mask": present.long()}
        if "token_type_ids" in self.tokenizer.model_input_names:
            inputs["token_type_ids"] = codes // vocabulary
        return inputs
