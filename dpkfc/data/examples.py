"""What the readers share: from labelled rows to a training and a test split."""

import itertools
import warnings
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch

from dpkfc.data.holdout import Keys, combined, key_of
from dpkfc.data.marks import rows_group
from dpkfc.data.spelling import Word, listing, place_among, quote, without_synonyms, word
from dpkfc.data.storage import Array, chunks, require_within, store
from dpkfc.data.tables.cells import Cells
from dpkfc.data.types import Data, DataRequest, Split
from dpkfc.engine.batches import IGNORED
from dpkfc.errors import UsageError
from dpkfc.registry import option

TestPath = Annotated[str | None, option("the test set, in the same form")]
TestShare = Annotated[float, option("the share held out if there is no test set", ge=0, lt=1)]
Classes = Annotated[list[Word] | None, option("the labels, in order; null pays to find them")]
Unit = Annotated[
    Literal["row"] | None, option("row protects rows, though their ids repeat", affects=False)
]
Objective = Annotated[
    Literal["classification", "regression", "multilabel"], option("what the label is")
]


class Labels:
    """One file's labels, numbered as they first appear, and a hash of each row's input."""

    def __init__(self, source: Path | str) -> None:
        self.source = source
        self.names: dict[str, int] = {}
        self._blanks: set[str] = set()  # such as "na"
        self._codes, self._contents = array("i"), array("Q")

    def append(self, name: str, content: object) -> None:
        """Add a row.

        `content` is its input as the file has it, so that no encoding changes the splits.
        """
        self._codes.append(self.names.setdefault(name, len(self.names)))
        self._contents.append(key_of(content))
        require_within("classes", len(self.names), self.source)
        require_within("examples", len(self._codes), self.source)

    def extend(self, cells: Cells, contents: Keys) -> None:
        """Add many rows, whose labels are a table's cells."""
        names, places = cells.words, cells.codes
        self._blanks.update(itertools.compress(names, cells.missing))
        codes = np.array([self.names.setdefault(name, len(self.names)) for name in names], np.int32)
        require_within("classes", len(self.names), self.source)
        self._codes.frombytes(codes[places].tobytes())
        self._contents.frombytes(contents.tobytes())

    @property
    def contents(self) -> Keys:
        """The hash of each row's input."""
        return np.asarray(self._contents, np.uint64)

    def keys(self) -> Keys:
        """Hash each row's input together with its label."""
        of_names = np.array([*map(key_of, self.names)], np.uint64)
        return combined(self.contents, of_names[np.asarray(self._codes)])

    def targets(self, classes: Sequence[str], others: int = -1) -> torch.Tensor:
        """Give each row its place in `classes`, or `others`. An empty cell is no other class."""
        index = {name: place for place, name in enumerate(classes)}
        places = np.array([place_among(name, index) for name in self.names], np.int64)
        rest = [IGNORED if others >= 0 and name in self._blanks else others for name in self.names]
        return torch.from_numpy(np.where(places < 0, rest, places)[np.asarray(self._codes)])


@dataclass(frozen=True)
class Examples:
    """One file's stored inputs and their labels."""

    inputs: Array
    labels: Labels
    users: Keys | None = None
    sites: Keys | None = None

    def __post_init__(self) -> None:
        if not len(self.inputs):
            raise UsageError(f"{self.labels.source} holds no examples.")

    def of_classes(self, classes: Sequence[str], others: int = -1) -> "Rows":
        """Number the labels. A row with any other gets the target `others`, and -1 drops it."""
        labels, targets = self.labels, self.labels.targets(classes, others)
        index = {name: place for place, name in enumerate(classes)}
        if others == -1 and (
            strays := [quote(x) for x in labels.names if place_among(x, index) < 0]
        ):
            report(
                f"{labels.source}: left out {int((targets < 0).sum()):,} rows whose label is "
                f"not in dataset.classes: {listing(strays)}"
            )
        return Rows(
            labels.source,
            self.inputs,
            targets,
            labels.keys(),
            targets != -1,
            self.users,
            self.sites,
        )


@dataclass(frozen=True)
class Rows:
    """One file's stored inputs, their targets, and the hashes that decide their side."""

    source: object
    inputs: Array
    targets: torch.Tensor
    keys: Keys
    kept: torch.Tensor | None = None
    users: Keys | None = None
    sites: Keys | None = None

    def numbers(self) -> Split:
        """List the kept rows, with their numbers for inputs: the rows would fill the memory."""
        every = Split(
            torch.arange(len(self.targets)), self.targets, None, self.keys, self.users, self.sites
        )
        return every if self.kept is None else every.rows(self.kept)

    def gathered(self, numbers: Split) -> Split:
        """Fetch the rows that `numbers` names."""
        inputs, rows, shape = self.inputs, np.asarray(numbers.inputs), self.inputs.shape[1:]
        if len(rows) < len(inputs):
            pieces = (self.inputs[rows[chunk]] for chunk in chunks(len(rows), shape))
            inputs = store(pieces, shape, inputs.dtype)
        return replace(numbers, inputs=torch.from_numpy(inputs), origin=None)


def divide(
    train: Rows, test: Rows | None, share: float, request: DataRequest
) -> tuple[Split, Split]:
    """Make the training and the test split. Without `test`, hold `share` of the rows out."""
    whole = train.numbers()
    if test:
        require_separate_users(train.users, test.users, train.source, test.source)
        return train.gathered(whole), test.gathered(test.numbers())
    kept, held = whole.hold_out(share, request.split_seed, "test", request.by_position)
    if not len(kept) or (share and not len(held)):
        raise UsageError(
            f"{train.source} has too few {whole.unit}s ({whole.units}) for "
            f"dataset.test_share={share}. Change it, or give dataset.test_path."
        )
    return train.gathered(kept), train.gathered(held)


def require_separate_users(train: Keys | None, test: Keys | None, *sources: object) -> None:
    """Raise if a user has rows on both sides, since those that are held out are not protected."""
    if train is not None and test is not None and (shared := np.isin(test, train)).any():
        raise UsageError(
            f"a user is in both {sources[0]} and {sources[1]}, as in the latter's example "
            f"{shared.argmax() + 1}, and test scores are not private. Put each user on one side, "
            "or give one file and let dataset.test_share divide it."
        )


def assemble(
    train: Examples,
    test: Examples | None,
    share: float,
    request: DataRequest,
    stated: Sequence[Word] | None = None,
) -> Data:
    """Number the classes and, where there is no `test`, hold `share` of the rows out."""
    if stated is None:
        classes = _found_classes(train.labels, test.labels if test else None)
    else:
        classes = stated_classes(stated, train.labels)
    rows = train.of_classes(classes)
    counts = rows.numbers().targets.bincount(minlength=len(classes)).tolist()
    rare = [quote(name) for name, count in zip(classes, counts, strict=True) if count < 2]
    if rare and stated is None:
        report(f"{rows.source} has one example or none of {listing(rare)}. Check the spelling.")
    return Data(
        *divide(rows, test.of_classes(classes) if test else None, share, request),
        len(classes),
        class_names=tuple(classes),
        labels_unprotected=stated is None,
        marks=[rows_group([x.labels.contents]) for x in (train, test) if x],
        objection=_mixed_spellings(train.labels) if stated is None else None,
    )


def scaled_targets(values: Array, ends: tuple[float, float]) -> torch.Tensor:
    """Map a regression's range to [-1, 1]. The loss clamps them, and the metrics do not."""
    scaled = 2 * (values - ends[0]) / (ends[1] - ends[0]) - 1
    return torch.from_numpy(scaled.clip(IGNORED + 1, 1e30)).float()


def in_order(names: Iterable[str]) -> list[str]:
    """Sort labels, by their value if all are whole numbers."""
    names = sorted(without_synonyms(names))
    return (
        sorted(names, key=float) if all(x.removeprefix("-").isdecimal() for x in names) else names
    )


def report(message: str) -> None:
    """Warn of something in a user's file."""
    warnings.warn(message, stacklevel=2)


def report_each(messages: Mapping[str, str], most: int = 5) -> None:
    """Warn of several columns, each by its name. Beyond the first few, they are only listed."""
    for message in [*messages.values()][:most]:
        report(message)
    if others := [*messages][most:]:
        report(f"there are such doubts about {len(others):,} more columns: {listing(others, 20)}")


def stated_classes(
    stated: Sequence[Word], train: Labels | None = None, least: int = 2
) -> list[str]:
    """Check the classes that a user has stated, against the labels of a file if one is given."""
    names = [*map(word, stated)]
    require_within("classes", len(names), "dataset.classes")
    if len(set(names) - {""}) < max(least, len(names)):
        raise UsageError("dataset.classes must list two labels or more, each once in any case.")
    if train:
        index = {name: place for place, name in enumerate(names)}
        places = {label: place_among(label, index) for label in train.names}
        absent = [quote(name) for name in names if index[name] not in places.values()]
        if absent and (others := [quote(x) for x in sorted(places) if x and places[x] < 0]):
            raise UsageError(
                f"dataset.classes has {listing(absent)}, where {train.source} has "
                f"{listing(others)}. Spell them alike."
            )
    return names


def _mixed_spellings(labels: Labels) -> str | None:
    """One row's spelling would give its name to the class of all the others."""
    if len(without_synonyms(labels.names)) == len(labels.names):
        return None
    return (
        f"{labels.source} has a label in several spellings, such as Y and yes. State the "
        "labels, as in 'dataset.classes=[no,yes]'."
    )


def _found_classes(train: Labels, test: Labels | None) -> list[str]:
    names = in_order({*train.names, *(test.names if test else ())})
    require_within("classes", len(names), train.source)
    if len(found := without_synonyms(train.names)) < 2:
        raise UsageError(
            f"every example in {train.source} has the label {quote(*found)}, and training "
            "needs two classes or more."
        )
    if test and all(place_among(name, train.names) < 0 for name in test.names):
        raise UsageError(
            f"{test.source} has the labels {listing(sorted(test.names))}, but {train.source} has "
            f"{listing(sorted(train.names))}. Write them alike."
        )
    return names
