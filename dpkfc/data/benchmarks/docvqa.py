"""PFL-DocVQA (Tito et al., arXiv 2312.10108): questions about invoices, by provider.

A stored row is [length + 1, 5]. Each place has a token and its word's box, in thousandths of the
page. The last place holds the question's number, and the answer's tokens follow from that.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from more_itertools import always_iterable, chunked
from natsort import natsorted
from pydantic import StringConstraints, TypeAdapter
from torch import Tensor
from torch.nn import functional

from dpkfc.data.benchmarks.inert_pickle import read_objects
from dpkfc.data.holdout import key_of
from dpkfc.data.storage import Array, store
from dpkfc.data.tables.ids import keys_of_ids
from dpkfc.data.texts.tokens import PADDING, Tokenized
from dpkfc.data.types import Data, DataRequest, Questions, Split
from dpkfc.engine.batches import IGNORED, Batch
from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.precondition.probes import Probes, RandomTokens
from dpkfc.registry import datasets, option

_HOME = "https://benchmarks.elsa-ai.eu"
_SCALE = 1000
_POINTS = dict[Annotated[str, StringConstraints(pattern=r"^client_\d+$")], dict[str, list[int]]]


@dataclass(frozen=True)
class _Question:
    text: str
    answers: list[str]
    words: list[str]
    boxes: Array  # [words, 4], in [0, 1]
    document: str


@dataclass(frozen=True, eq=False)
class _Questions(Questions):
    """Encodes the questions of all files, and is a source of probes."""

    all: list[_Question]
    text: Tokenized
    answer_length: int
    name_question: str

    @property
    def tokenizer(self) -> Any:
        return self.text.tokenizer

    def answers(self, rows: Split) -> list[list[str]]:
        return [self.all[n].answers for n in _numbers(rows.inputs)]

    def documents(self, rows: Split) -> Tensor:
        return torch.tensor([key_of(self.all[n].document) >> 1 for n in _numbers(rows.inputs)])

    def without_names(self, rows: Split) -> Split:
        asks = [
            bool(re.search(self.name_question, self.all[n].text, re.I))
            for n in _numbers(rows.inputs)
        ]
        rows = rows.rows(torch.tensor(asks, dtype=torch.bool))
        numbers = _numbers(rows.inputs)
        return replace(rows, inputs=self.encode(numbers, [_hidden(self.all[n]) for n in numbers]))

    def split(self, numbers: Sequence[int]) -> Split:
        """Store some of the questions."""
        asked = [self.all[n] for n in numbers]
        targets = torch.full((len(asked), self.answer_length), IGNORED)
        for row, question in zip(targets, asked, strict=True):
            ids = self._answer_ids(question)
            row[: len(ids)] = torch.tensor(ids)
        return Split(self.encode(numbers, asked), targets)

    def encode(self, numbers: Sequence[int], asked: Sequence[_Question]) -> Tensor:
        """Store each question with as many of its document's words as fit."""
        length = self.text.length

        def pieces() -> Iterator[Array]:
            for some in chunked(zip(numbers, asked, strict=True), 256):
                texts = [[f"question: {x.text} context:", *x.words] for _, x in some]
                found = self.tokenizer(
                    texts, is_split_into_words=True, truncation=True, max_length=length
                )
                stored = np.zeros((len(some), length + 1, 5), np.int32)
                stored[:, :, 0] = PADDING
                for index, (number, question) in enumerate(some):
                    boxes = np.vstack([[0, 0, 1, 1], question.boxes, [0, 0, 0, 0]]).clip(0, 1)
                    words = [-1 if word is None else word for word in found.word_ids(index)]
                    stored[index, : len(words), 0] = found["input_ids"][index]
                    stored[index, : len(words), 1:] = (boxes[words] * _SCALE).round()
                    stored[index, -1, 0] = number
                yield stored

        return torch.from_numpy(store(pieces(), (length + 1, 5), np.int32))

    def decode(self, stored: Tensor) -> Batch:
        """Turn stored rows into the model's keyword arguments."""
        ids, start = stored[:, :-1, 0].long(), self.tokenizer.pad_token_id
        before = torch.full((len(stored), self.answer_length), start)
        for row, number in zip(before, _numbers(stored), strict=True):
            answer = self._answer_ids(self.all[number])
            row[1 : len(answer)] = torch.tensor(answer[:-1])
        return {
            "input_ids": ids.where(ids != PADDING, start),
            "attention_mask": (ids != PADDING).long(),
            "boxes": stored[:, :-1, 1:] / _SCALE,
            "decoder_input_ids": before.to(stored.device),
        }

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield random tokens in random places, with answers that are copied from them."""
        vocabulary, start = self.text.tokens.vocabulary, self.tokenizer.pad_token_id
        source = RandomTokens(vocabulary, self.text.length, zipf=1.0)
        inputs: Any
        for inputs, _ in source.draw(count, generator):
            answer = inputs["input_ids"][:, 1 : self.answer_length + 1]
            answer = functional.pad(answer, (0, self.answer_length - answer.shape[1]))
            boxes = torch.rand(*inputs["input_ids"].shape, 4, generator=generator)
            before = functional.pad(answer[:, :-1], (1, 0), value=start)
            yield inputs | {"boxes": boxes, "decoder_input_ids": before}, answer

    def _answer_ids(self, question: _Question) -> list[int]:
        options = {"truncation": True, "max_length": self.answer_length}
        return self.tokenizer(question.answers[0], **options)["input_ids"]


@datasets.register("docvqa")
def docvqa(
    request: DataRequest,
    *,
    answer_length: Annotated[int, option("tokens kept of an answer", ge=2)] = 32,
    name_question: Annotated[
        str, option("finds the questions for the provider's name", affects=False)
    ] = r"\b(provider|vendor|seller|supplier|company)\b(?!.*\b(address|number|tax|phone|mail))",
) -> Data:
    """Read the competition's files. A provider is a user, and a client is a site."""
    if not isinstance(text := request.text, Tokenized):
        raise UsageError("dataset=docvqa needs a model that reads words and boxes. Use model=t5.")
    require("rapidfuzz", "nlp")  # now, and not after training
    asked, providers, clients = list[_Question](), list[str](), list[str]()
    for client, owned in natsorted(_data_points(request.folder / "data_points.json").items()):
        records = _read(path := request.folder / f"imdb_train_{client}.npy")
        for name, indices in owned.items():
            if not all(0 < index <= len(records) for index in indices):
                raise UsageError(f"data_points.json names a question that {path} lacks.")
            asked += [records[index - 1] for index in indices]  # they count the header
            providers += [name] * len(indices)
            clients += [client] * len(indices)
    questions = _Questions(
        asked + _read(request.folder / "imdb_val.npy"), text, answer_length, name_question
    )
    users, sites = (
        keys_of_ids(x, "providers and clients", request.folder) for x in (providers, clients)
    )
    return Data(
        replace(questions.split(range(len(asked))), users=users, sites=sites),
        questions.split(range(len(asked), len(questions.all))),
        classes=text.tokens.vocabulary,
        tokens=text.tokens,
        decode=questions.decode,
        probes=questions,
        objective="answer",
        questions=questions,
    )


def _numbers(stored: Any) -> list[int]:
    return stored[:, -1, 0].tolist()


def _hidden(question: _Question) -> _Question:
    """Drop the words that resemble any of the answer's, since scans misread letters."""
    similarity = require("rapidfuzz.distance.Levenshtein", "nlp").normalized_similarity
    name = re.findall(r"\w+", " ".join(question.answers).lower())
    kept = [
        place
        for place, word in enumerate(question.words)
        if not any(similarity(x, y) >= 0.7 for x in re.findall(r"\w+", word.lower()) for y in name)
    ]
    return replace(question, words=[question.words[n] for n in kept], boxes=question.boxes[kept])


def _data_points(path: Path) -> dict[str, dict[str, list[int]]]:
    try:
        return TypeAdapter(_POINTS).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read ({error.strerror}). Put PFL-DocVQA's files from {_HOME} into "
            "that folder, or set data_root."
        ) from None
    except ValueError:
        raise UsageError(
            f"{path} does not list each client's providers. Download it again."
        ) from None


def _read(path: Path) -> list[_Question]:
    found = []
    for number, record in enumerate(read_objects(path)[1:], 1):
        try:
            words = [*map(str, record["ocr_tokens"])]
            boxes = np.asarray(record["ocr_normalized_boxes"], np.float32).reshape(len(words), 4)
            first, *others = map(str, always_iterable(record["answers"]))
            document, text = str(record["image_name"]), str(record["question"])
            found.append(_Question(text, [first, *others], words, np.nan_to_num(boxes), document))
        except (KeyError, TypeError, ValueError, IndexError):
            raise UsageError(
                f"{path}: record {number} lacks a question, an answer, or a box for each word."
            ) from None
    return found
