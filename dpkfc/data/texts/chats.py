"""Turn a text, a prompt with its completion, or a chat into tokens, with a loss on the answers."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dpkfc.data.source import Form
from dpkfc.data.spelling import quote
from dpkfc.data.texts.tokens import PADDING
from dpkfc.engine.batches import IGNORED
from dpkfc.errors import UsageError

Message: TypeAlias = dict[str, Any]
KEYS = ("messages", "prompt", "completion", "text")
_SPEAKERS = {"human": "user", "gpt": "assistant"}  # as ShareGPT's files name them
_MAY_FOLLOW: dict[Any, tuple[str | None, ...]] = {
    "system": (None,),
    "user": (None, "system", "assistant"),
    "assistant": ("user", "tool"),
    "tool": ("assistant", "tool"),
}


class RowError(UsageError):
    """One row cannot be learnt from. Its reader adds the line."""


class Piece(NamedTuple):
    """Some tokens of a row, and whether they have a loss."""

    ids: list[int]
    is_answer: bool = False


def form_of(row: Mapping[str, Any]) -> Form:
    """Name the form of a row that has some of TRL's `KEYS`."""
    if row.get("messages"):
        return "messages"
    if row.get("prompt") or row.get("completion"):
        return "replies" if isinstance(row.get("prompt"), list) else "completion"
    if row.get("text"):
        return "text"
    raise RowError("it has no text, prompt or messages. Fill it in or delete it")


def messages_of(value: Any) -> list[Message]:
    """Read a list of messages, and bring their roles and contents into one form."""
    if not (isinstance(value, list) and all(isinstance(x, dict) for x in value)):
        raise RowError('a chat is a list of messages like {"role": "user", "content": "Hello"}')
    found = []
    for given in value:
        own = {str(key).lower(): x for key, x in given.items() if x is not None}
        role = str(own.pop("role", None) or own.pop("from", "")).strip().lower()
        if (role := _SPEAKERS.get(role, role)) not in _MAY_FOLLOW:
            raise RowError(f"the role {quote(role)} is none of {', '.join(_MAY_FOLLOW)}")
        found.append(own | {"role": role, "content": text_of(own.get("content", own.get("value")))})
    return found


def text_of(value: Any) -> str:
    """Read a cell that holds a text, or a list of parts that are all texts."""
    if isinstance(value, list) and all(isinstance(x, dict) and "text" in x for x in value):
        return "".join(text_of(part["text"]) for part in value)
    if isinstance(value, list | dict):
        raise RowError("it has a list or an object where a text belongs")
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


def chat_of(row: Mapping[str, Any]) -> tuple[list[Message], int]:
    """List a row's messages, with the number of those that belong to its prompt."""
    prompt = messages_of(row.get("messages") or row["prompt"])
    chat = prompt if row.get("messages") else prompt + messages_of(row.get("completion") or [])
    for before, role in itertools.pairwise([None, *(message["role"] for message in chat)]):
        if before not in _MAY_FOLLOW[role]:
            place = f"follows {before}" if before else "speaks first"
            raise RowError(f"its roles are out of order, since {role} {place}")
    return chat, 0 if row.get("messages") else len(prompt)


@dataclass(frozen=True)
class Template:
    """Writes rows in one tokenizer's tokens, of which it keeps the first `length`."""

    tokenizer: Any
    length: int

    def pieces(self, row: Mapping[str, Any]) -> list[Piece]:
        """Tokenize a row for training. An answer includes the token that ends it."""
        if (form := form_of(row)) in ("messages", "replies"):
            return self._of_chat(*chat_of(row))
        if not (answer := text_of(row.get("text" if form == "text" else "completion"))).strip():
            raise RowError("it has no answer. Fill it in or delete the row")
        prompt = self.start("" if form == "text" else text_of(row.get("prompt")))
        return [Piece(prompt), Piece([*self.plain(answer), self.end], True)]

    def prompt(self, row: Mapping[str, Any]) -> list[int]:
        """Tokenize what a model is to go on from. A row's own last answer is left out."""
        if (form := form_of(row)) in ("text", "completion"):
            return self.start(text_of(row.get("text" if form == "text" else "prompt")))
        chat, _ = chat_of({**row, "completion": None})
        while chat and chat[-1]["role"] == "assistant":
            chat.pop()
        if not chat or chat[-1]["role"] == "system":
            raise RowError("it has no user's message to answer")
        return self._ids(self._rendered(chat, True))

    def start(self, text: str) -> list[int]:
        """Tokenize the beginning of a plain text. It has a token at least, to predict from."""
        first = self.tokenizer.bos_token_id
        ids = [first] * self._starts_itself + self.plain(text)
        return ids or [self.end if first is None else first]

    def plain(self, text: str) -> list[int]:
        """Tokenize a text, in which the spelling of a special token stays text."""
        return self._ids(text, split_special_tokens=True)

    @cached_property
    def end(self) -> int:
        """The token that ends a text."""
        if (end := self.tokenizer.eos_token_id) is None:
            name = self.tokenizer.name_or_path
            raise UsageError(f"{name} has no token to end a text. Name a model that writes.")
        return end

    def row(self, pieces: Sequence[Piece]) -> tuple[list[int], list[int]]:
        """Join pieces into ids and targets. Raise if no answer is left within the length."""
        ids = [n for piece in pieces for n in piece.ids][: self.length]
        targets = [n if x.is_answer else IGNORED for x in pieces for n in x.ids][: self.length]
        if max(targets) == IGNORED:
            raise RowError(
                f"its answer begins after the {self.length} tokens that are kept. Shorten its "
                "prompt, or raise text.length"
            )
        return ids, targets

    def cuts(self, pieces: Sequence[Piece]) -> bool:
        """Tell whether these are more tokens than it keeps."""
        return sum(len(piece.ids) for piece in pieces) > self.length

    def stored(self, rows: Iterable[tuple[list[int], list[int]]]) -> NDArray[Any]:
        """Pad rows to the length: [rows, 2, length], with the ids and then the targets."""
        rows = [*rows]
        stored = np.empty((len(rows), 2, self.length), np.int32)
        stored[:, 0], stored[:, 1] = PADDING, IGNORED
        for place, row in enumerate(rows):
            stored[place, :, : len(row[0])] = row
        return stored

    def _of_chat(self, chat: list[Message], prompt: int) -> list[Piece]:
        """Most templates do not mark the replies, so each is what it adds to the chat before it."""
        replies = [n for n, x in enumerate(chat) if x["role"] == "assistant" and n >= prompt]
        if not any(chat[n]["content"].strip() or chat[n].get("tool_calls") for n in replies):
            raise RowError("it has no answer. Add the assistant's, or delete the row")
        pieces, done = list[Piece](), ""
        for place in replies:
            before, through = self._rendered(chat[:place], True), self._rendered(chat[: place + 1])
            if not (before.startswith(done) and through.startswith(before)):
                raise RowError(
                    "the model's template rewrites earlier turns, which hides the answers. Give "
                    "each answer a row of its own, with a prompt and a completion"
                )
            answer = through[len(before) :].rstrip()  # after its end token, it is not the model's
            pieces += [Piece(self._ids(before[len(done) :])), Piece(self._ids(answer), True)]
            done = before + answer
            if self.cuts(pieces):
                break
        return pieces

    def _rendered(self, chat: list[Message], asks: bool = False) -> str:
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            raise UsageError(
                f"{self.tokenizer.name_or_path} has no chat template. Name a model that was tuned "
                "for chats, often called Instruct, or give each row a prompt and a completion."
            )
        if typed := self._controls.search("\n".join(message["content"] for message in chat)):
            raise RowError(f"a message holds the model's control token {typed[0]}. Remove it")
        try:
            return self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=asks
            )
        except (TemplateError, TypeError) as error:
            raise RowError(f"the model's template refuses it: {error}".rstrip(".")) from None

    def _ids(self, text: str, **options: Any) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]

    @cached_property
    def _starts_itself(self) -> bool:
        first = self.tokenizer.bos_token_id
        return first is not None and self.tokenizer("a")["input_ids"][0] == first

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        added = (x.content for x in self.tokenizer.added_tokens_decoder.values() if x.special)
        return re.compile(
            "|".join(map(re.escape, sorted({*added, *self.tokenizer.all_special_tokens})))
        )
