"""The hashes by which the ledger tells that two files hold the same people."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
MOST_HASHES = 2**22  # of an account. Beyond that it keeps the least, which are a uniform sample.
_SKETCH = 256
_ALL = 2**64 - 1


class Group(NamedTuple):
    """Hashes of one kind, such as a file's rows. Another file with over `share` of them matches."""

    hashes: Hashes
    share: float


class Sketch(NamedTuple):
    """The least hashes of a group."""

    hashes: list[int]
    share: float


@dataclass(frozen=True, eq=False)
class Marks:
    """What is known of a file, or of all files of an account.

    Attributes:
        hashes: those of all groups, sorted. Each that is at most `reach` is there.
    """

    sketches: Sequence[Sketch]
    hashes: Hashes
    reach: int = _ALL

    @classmethod
    def of(cls, groups: Iterable[Group] = ()) -> "Marks":
        """Keep a sketch of each group, and the hashes of all."""
        kept = [Group(_distinct(x.hashes), x.share) for x in groups if len(x.hashes)]
        sketches = [Sketch(x.hashes[:_SKETCH].tolist(), x.share) for x in kept]
        return cls.of_hashes(sketches, *(x.hashes for x in kept))

    @classmethod
    def of_hashes(cls, sketches: Sequence[Sketch], *parts: Hashes) -> "Marks":
        """Join hashes, within the limit on their number."""
        hashes = _distinct(np.concatenate([np.zeros(0, np.uint64), *parts]))
        return cls.of_sorted(sketches, hashes[:MOST_HASHES])

    @classmethod
    def of_sorted(cls, sketches: Sequence[Sketch], hashes: Hashes) -> "Marks":
        """Take up hashes that were joined before."""
        return cls(sketches, hashes, int(hashes[-1]) if len(hashes) == MOST_HASHES else _ALL)

    @classmethod
    def of_sketches(cls, sketches: Sequence[Sketch], length: int) -> "Marks":
        """Make do with sketches alone. One of this `length` lacks its group's greater hashes."""
        hashes = cls.of_hashes(sketches, *(np.array(x.hashes, np.uint64) for x in sketches)).hashes
        ends = [x.hashes[-1] for x in sketches if len(x.hashes) == length]
        return cls(sketches, hashes, min(ends, default=_ALL))

    def joined(self, other: "Marks") -> "Marks":
        """Add the marks of another file."""
        new = [sketch for sketch in other.sketches if sketch not in self.sketches]
        return self.of_hashes([*self.sketches, *new], self.hashes, other.hashes)

    def resembles(self, other: "Marks") -> bool:
        """Whether either holds a group of the other's, so that an extract is found both ways."""
        return any(map(self._holds, other.sketches)) or any(map(other._holds, self.sketches))

    def holds_copy(self, other: "Marks") -> bool:
        """Whether it has every column of another file, as far as those are marked whole."""
        whole = [x for x in other.sketches if not x.share and x.hashes[0] <= self.reach]
        return len(whole) > 2 and all(map(self._holds, whole))

    def _holds(self, sketch: Sketch) -> bool:
        asked = np.array([x for x in sketch.hashes if x <= self.reach], np.uint64)
        ends = (self.hashes.searchsorted(asked, side) for side in ("right", "left"))
        return bool(np.subtract(*ends).sum() > sketch.share * len(asked))


def _distinct(hashes: Hashes) -> Hashes:
    """As `np.unique`, whose hash table is many times slower than this sort."""
    hashes = np.sort(hashes)
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
