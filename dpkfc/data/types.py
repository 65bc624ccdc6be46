"""What a data set builder receives and returns."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from dpkfc.data.holdout import (
    Keys,
    combined,
    held_by_content,
    held_by_key,
    held_by_position,
    keys_of_rows,
)
from dpkfc.data.marks import rows_group
from dpkfc.data.source import Source
from dpkfc.data.texts.words import BagOfWords
from dpkfc.engine.ahead import ReadAhead
from dpkfc.engine.batches import (
    Batch,
    Fetch,
    count_examples,
    map_batch,
    send,
    take,
    tensors_of,
    to_device,
)
from dpkfc.precondition.probes import ProbeSource
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.ledger.marks import Group, Marks
from dpkfc.privacy.plan import Demand
from dpkfc.privacy.users import owners_of


class Encoder(Protocol):
    """Stores a file's rows compactly, and turns a stored batch into the model's input."""

    @property
    def dtype(self) -> type:
        """The NumPy type of the stored rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one stored row."""

    @property
    def tokens(self) -> "Tokens | None":
        """The ids, if the model gets tokens."""

    @property
    def probes(self) -> ProbeSource | None:
        """A source of made-up inputs that resemble the real ones."""

    def decode(self, stored: Tensor) -> Batch:
        """Turn stored rows into the model's input, each by itself."""


class TextEncoder(Encoder, Hashable, Protocol):
    """An encoder of texts. A text is one segment or two, such as a question and a sentence."""

    def encode(self, texts: Sequence[Sequence[str]]) -> NDArray[Any]:
        """Store texts."""


class Discovery(Protocol):
    """Finds labels or the roles of columns, at a cost. Until then, a table has no features."""

    @property
    def columns(self) -> Sequence[str]:
        """The columns to discover, the label's included."""

    @property
    def demand(self) -> Demand:
        """What it has to release."""

    def run(
        self, rows: "Split", units: int, stages: Sequence[NoisySum], failure: float
    ) -> dict[str, Any]:
        """Release the roles that these rows show, as plain values. `units` is their noisy count."""

    def shortfall(self, found: dict[str, Any], rows: "Split | None" = None) -> str | None:
        """Say why nothing can be trained on these roles, if so.

        With the `rows`, which it reads without noise, it also objects to losing many of them.
        """

    def resolve(self, found: dict[str, Any]) -> "Data":
        """Encode the data by roles that `run` has found."""


class Cost(BaseModel):
    """What a run has paid for roles that others use again."""

    run_id: str
    releases: list[Releases]
    user: str | None = None  # the column that names its unit, unless that is a row


class Weighing(NamedTuple):
    """How users weigh against each other.

    Attributes:
        rows: a user with n rows weighs min(n, rows) / rows. At 1, all weigh alike.
        mean: the users' mean weight, from noisy counts.
    """

    rows: int = 1
    mean: float = 1.0


class Questions(Protocol):
    """What stored questions about documents do not show. Each holds its number in this list."""

    @property
    def tokenizer(self) -> Any:
        """The tokenizer of questions and answers."""

    def answers(self, rows: "Split") -> list[list[str]]:
        """List the right answers to each question."""

    def documents(self, rows: "Split") -> Tensor:
        """Number each question's document."""

    def without_names(self, rows: "Split") -> "Split":
        """Keep the questions for the provider's name, and take that name out of their documents."""


@dataclass(frozen=True)
class DataRequest:
    """What a data set's builder is told.

    Attributes:
        folder: where its files belong.
        split_seed: seeds the choice of held-out rows.
        text: the encoder for texts, which depends on the model.
    """

    folder: Path  # <data_root>/<data set>
    split_seed: int
    text: TextEncoder = field(default=BagOfWords(10_000))  # the form in which the model reads texts
    by_position: bool = False  # only to recognise a run whose rows were held out by position
    frame: Any = None  # Arrow's batches of a table that is in memory, in place of its file
    reach: float = 1.0  # halves of a range from its middle, at which a table's numbers are clamped
    side: int | None = None  # of the images that the model reads, if it has one of its own


@dataclass(frozen=True)
class Pixels:
    """Maps stored values in [0, top] to the model's input. The constants must be public."""

    top: float = 255
    mean: float = 0.5
    deviation: float = 0.5
    rgb: bool = False  # repeat a grey image's channel three times

    def __call__(self, images: Tensor) -> Tensor:
        scaled = (images / self.top).sub_(self.mean).div_(self.deviation)
        return scaled.repeat(1, 3, 1, 1) if self.rgb and images.shape[1] == 1 else scaled


@dataclass(frozen=True)
class Tokens:
    """The ids of a tokenizer. With `next_token`, targets are the ids, and -100 has no loss."""

    vocabulary: int
    first: int | None = None
    last: int | None = None
    padding: int = 0
    next_token: bool = False


@dataclass(frozen=True, eq=False)
class Prompts:
    """The distinct sources of a test set."""

    sources: list[str]
    ids: list[list[int]]
    references: list[list[str]]
    tokenizer: Any
    length: int  # the most tokens of a prompt and its text together

    def first(self, count: int) -> "Prompts":
        """Keep the first few."""
        kept = self.sources[:count], self.ids[:count], self.references[:count]
        return replace(self, sources=kept[0], ids=kept[1], references=kept[2])


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a data set: stored `inputs`, batch first, and their `targets`.

    If it has `users`, a uint64 id for each row, then a user is the unit of privacy. `sites` says
    likewise where each row is kept, for a simulation of training across sites.

    Example:
        >>> import torch
        >>> from dpkfc.data import Data, Split
        >>> rows = Split(torch.arange(100.0)[:, None], torch.arange(100) % 2)
        >>> data = Data(*rows.hold_out(0.2, seed=0, purpose="test"), classes=2)
        >>> len(data.train) + len(data.test), data.shape
        (100, (1,))
    """

    inputs: Batch
    targets: Tensor
    origin: "tuple[Split, Tensor] | None" = None  # the split that it was cut from, and its rows
    keys: Keys | None = None  # a hash of each row as its file has it; by default, as it is stored
    users: Keys | None = None
    sites: Keys | None = None

    def __len__(self) -> int:
        return count_examples(self.inputs, self.targets)

    @functools.cached_property
    def owners(self) -> Tensor | None:
        """The number of each row's user, if there are users."""
        return None if self.users is None else owners_of(self.users)

    @functools.cached_property
    def units(self) -> int:
        """The exact number of its users, or else of its rows."""
        return len(self if self.owners is None else self.owners.unique())

    @property
    def unit(self) -> str:
        """What a guarantee on these rows protects: one "example" or one "user"."""
        return "example" if self.users is None else "user"

    def one_row_each(self) -> "Split":
        """Keep one row of each user, chosen by its content."""
        if self.users is None:
            return self
        order = self.content_keys().argsort(kind="stable")
        return self.rows(
            torch.from_numpy(order[np.unique(self.users[order], return_index=True)[1]])
        )

    def shares(self, least: int = 1) -> NDArray[Any]:
        """Divide 1 among each unit's rows, of which none gets more than 1 / `least`."""
        if self.owners is None:
            return np.ones(len(self))
        return 1 / self.owners.bincount().clamp(min=least)[self.owners].numpy()

    def content_keys(self) -> Keys:
        """Hash each row."""
        if self.keys is None:
            return keys_of_rows(tensors_of(self.inputs, self.targets))
        return self.keys

    def hold_out(
        self, share: float, seed: int, purpose: str, by_position: bool = False
    ) -> tuple["Split", "Split"]:
        """Divide the rows into (kept, held out), by an independent coin for each unit.

        The coin follows from the user's id, or else from the row's content. With `by_position` a
        row's follows from its place, so that deleting one row moves many others, which voids the
        guarantee for private rows.
        """
        if self.users is not None:
            held = held_by_key(self.users, share, seed, purpose)
        elif by_position:
            held = held_by_position(len(self), share, seed, purpose)
        else:
            keys = self.content_keys()  # equal rows at two sites cannot stand in for each other
            keys = keys if self.sites is None else combined(keys, self.sites)
            held = held_by_content(keys, share, seed, purpose)
        return self.rows(~held), self.rows(held)

    def resident(self, device: torch.device) -> "Split":
        """Move the rows to a GPU, if they take under a third of its free memory."""
        size = sum(tensor.nbytes for tensor in tensors_of(self.inputs, self.targets))
        if device.type != "cuda" or 3 * size > torch.cuda.mem_get_info(device)[0]:
            return self
        inputs = map_batch(lambda x: x.to(device), self.inputs)
        return replace(self, inputs=inputs, targets=self.targets.to(device))

    def rows(self, chosen: Tensor) -> "Split":
        """Take the rows that a mask or indices choose."""
        marks = (x if x is None else x[chosen.numpy()] for x in (self.keys, self.users, self.sites))
        return Split(take(self.inputs, chosen), self.targets[chosen], (self, chosen), *marks)


@dataclass(frozen=True, eq=False)
class Data:
    """A data set, as its builder returns it. `classes` and the inputs' shape count as public.

    Targets are integers in [0, classes), or rows of 0.0 and 1.0 where several labels can hold at
    once. With `objective="regression"` they are a column of numbers, scaled so that `target_range`
    is [-1, 1], and `classes` is 1. With `objective="segmentation"` they are int8 masks of classes,
    the size of the inputs, and class 0 is the background.
    """

    train: Split
    test: Split
    classes: int
    pixels: Pixels | None = None  # for images or volumes, stored as [N, channels, *space]
    tokens: Tokens | None = None  # for text that the model gets as input_ids and attention_mask
    validation: Split | None = None
    # For any other inputs: from a batch of stored rows to the model's input, row by row; and
    # synthetic inputs that resemble those more than pink noise does. Neither may read other rows.
    decode: Callable[[Any], Batch] | None = None
    probes: ProbeSource | None = None
    class_names: tuple[str, ...] | None = None
    prompts: Prompts | None = None  # the test set again, where the model is to write texts
    labels_unprotected: bool = False  # the classes are the labels that occur in the rows
    marks: Sequence[Group] = ()  # by which the ledger knows its people; by default, its rows
    cost: Sequence[Cost] = ()  # of the roles that it was encoded by
    objection: str | None = None  # why no release may be made of it as it is
    encoder: Encoder | None = None
    source: Source = field(default_factory=Source)
    target_range: tuple[float, float] | None = None  # of a regression, scaled to [-1, 1]
    discovery: "Discovery | None" = None  # for a table with columns that have no role
    weighing: Weighing | None = None  # if users are to weigh by their rows; discovery fills it in
    objective: str = ""  # by default it follows from the targets, as above
    questions: "Questions | None" = None  # where the model is to answer from documents
    # For synthetic texts: each combination of codes, by the tokens that a row with it begins with.
    codes: Mapping[tuple[int, ...], tuple[str, ...]] = field(default_factory=dict)
    public: "Data | None" = None  # dpkfc puts the public rows here, if a run reads any

    def __post_init__(self) -> None:
        if not self.objective:
            several = "multilabel" if self.train.targets.is_floating_point() else "next_token"
            name = "classification" if self.train.targets.ndim == 1 else several
            object.__setattr__(self, "objective", name)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example, as the model gets it."""
        return tuple(tensors_of(self.prepare(take(self.train.inputs, slice(0))))[0].shape[1:])

    def prepare(self, stored: Batch) -> Batch:
        """Turn stored rows into the model's input."""
        if self.pixels:
            return map_batch(self.pixels, stored)
        return self.decode(stored) if self.decode else stored

    def example(self, device: torch.device | None = None) -> tuple[Batch, Batch]:
        """Make a batch without rows, from whose shapes the engine makes its own examples."""
        return self.fetcher(self.train, device or torch.device("cpu"))(torch.zeros(0).long())

    def encoded_by(self, encoder: Encoder) -> "Data":
        """Say that `encoder` stored these rows, so that it decodes them and makes their probes."""
        decode, probes, tokens = encoder.decode, encoder.probes, encoder.tokens
        return replace(self, encoder=encoder, decode=decode, probes=probes, tokens=tokens)

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that have rows, by name."""
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all its rows."""
        splits = self.splits.values()
        ids = [x for split in splits for x in (split.users, split.sites) if x is not None]
        rows = [x for split in splits for x in tensors_of(split.inputs, split.targets)]
        return digest([*rows, *(torch.from_numpy(x.astype(np.int64)) for x in ids)])

    @functools.cached_property
    def ledger_marks(self) -> Marks:
        """Its marks, with its users' ids."""
        splits = self.splits.values()
        groups = [*self.marks] or [rows_group(keys_of_rows(tensors_of(x.inputs)) for x in splits)]
        return Marks.of([*groups, rows_group(x.users for x in splits if x.users is not None)])

    def resident(self, device: torch.device) -> "Data":
        """Move the splits to a device, if they fit there."""
        moved: dict[str, Any] = {
            name: split.resident(device) for name, split in self.splits.items()
        }
        return replace(self, **moved)

    def fetcher(self, split: Split, device: torch.device) -> Fetch:
        """Make the function from a split's indices to (inputs, targets), ready for the model."""

        def read(indices: Tensor) -> tuple[Batch, Batch]:
            rows = send(indices, split.targets.device)
            return take(split.inputs, rows), split.targets[rows]

        def finish(inputs: Batch, targets: Batch) -> tuple[Batch, Batch]:
            return self.prepare(to_device(inputs, device)), to_device(targets, device)

        if device.type == "cuda" and split.targets.is_cpu:
            return ReadAhead(read, finish, device)
        return lambda indices: finish(*read(indices))


def digest(tensors: Iterable[Tensor]) -> str:
    """Hash tensors, with their types and shapes."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()
