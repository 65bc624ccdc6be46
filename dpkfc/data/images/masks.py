"""From a mask's labels to classes, and back. No class is ever taken from the masks themselves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional

from dpkfc.data.examples import Rows, divide, report
from dpkfc.data.holdout import Keys, combined, key_of
from dpkfc.data.marks import rows_group
from dpkfc.data.spelling import Word, listing, word
from dpkfc.data.storage import Array
from dpkfc.data.types import Data, DataRequest
from dpkfc.errors import UsageError

_ANY_LABEL = ("background", "foreground")
_MOST_CLASSES, _HIGHEST_LABEL = 2**7, 2**16 - 1


@dataclass
class MaskClasses:
    """The classes of masks, of which the first is the background.

    Attributes:
        names: the labels that a user has stated. By default, all but 0 are one foreground.
    """

    names: tuple[str, ...] = _ANY_LABEL
    _seen: set[int] = field(default_factory=set)

    @classmethod
    def stated(cls, classes: Sequence[Word] | None) -> "MaskClasses":
        """Check `dataset.classes`."""
        if classes is None:
            return cls()
        names = tuple(map(word, classes))
        are_labels = all(x.isdecimal() and int(x) <= _HIGHEST_LABEL for x in names)
        if not (are_labels and 2 <= len({*map(int, names)}) == len(names) <= _MOST_CLASSES):
            raise UsageError(
                f"for masks, dataset.classes lists 2 to {_MOST_CLASSES} different labels from 0 "
                f"to {_HIGHEST_LABEL:,}, with the background first, as in [0,1,2]."
            )
        return cls(names)

    def places(self, labels: Array, where: object) -> Array:
        """Give each label its class, as int8. One that is not listed is background."""
        values = np.unique(labels)
        if values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values % 1 == 0)).all():
            raise UsageError(f"{where} has labels that are no whole numbers. Round or cast them.")
        self._seen.update(map(int, values))
        if self.names == _ANY_LABEL:
            return (labels != 0).astype(np.int8)
        index = {int(name): place for place, name in enumerate(self.names)}
        places = np.array([index.get(int(x), 0) for x in values], np.int8)
        return places[values.searchsorted(labels)]

    def labels(self, places: Array, foreground: int = 1) -> Array:
        """Give each class its label. A foreground that has none gets `foreground`."""
        values = (0, foreground) if self.names == _ANY_LABEL else [*map(int, self.names)]
        return np.array(values, np.min_scalar_type(max(values)))[places]

    def warn(self) -> None:
        """Report the labels so far that were merged with others."""
        if self.names != _ANY_LABEL:
            if others := sorted(self._seen - {*map(int, self.names)}):
                report(f"labels that are not in dataset.classes are background: {listing(others)}")
        elif len(others := sorted(self._seen - {0})) > 1:
            report(
                f"the masks' labels {listing(others)} are one foreground. To tell them apart, "
                "state them after the background's, as in 'dataset.classes=[0,1,2]'."
            )


def resized(places: Array, size: Sequence[int]) -> Array:
    """Stretch a mask, and give each position the class of the nearest."""
    batch = torch.from_numpy(np.ascontiguousarray(places)).byte()[None, None]
    return functional.interpolate(batch, [*size], mode="nearest-exact")[0, 0].char().numpy()


@dataclass(frozen=True, kw_only=True)
class MaskedRows(Rows):
    """Rows whose targets are masks.

    Attributes:
        contents: a hash of each input alone, by which the ledger knows it under any label. `keys`
            hold the mask too, or removing one of two masks of an image could move the other.
    """

    contents: Keys

    @classmethod
    def of(
        cls, source: object, inputs: Array, masks: Array, originals: Iterable[tuple[bytes, bytes]]
    ) -> "MaskedRows":
        """Join stored inputs and masks. `originals` has each pair as its file has it."""
        contents, labels = np.array([[*map(key_of, pair)] for pair in originals], np.uint64).T
        keys = combined(contents, labels)
        return cls(source, inputs, torch.from_numpy(masks), keys, contents=contents)


def masked_data(
    train: MaskedRows,
    test: MaskedRows | None,
    classes: MaskClasses,
    share: float,
    request: DataRequest,
) -> Data:
    """Make a data set of rows whose targets are masks. Without `test`, hold `share` of them out."""
    if not (has_any := bool(train.targets.any())) or train.targets.all():
        raise UsageError(
            f"the masks of {train.source} are all {'foreground' if has_any else 'background'}. "
            "State their labels with the background first, as in 'dataset.classes=[0,1,2]'."
        )
    classes.warn()
    return Data(
        *divide(train, test, share, request),
        len(classes.names),
        class_names=classes.names,
        marks=[rows_group([x.contents]) for x in (train, test) if x],
        objective="segmentation",
    )
