"""Guess which examples one run held, each by a fair coin."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dpkfc.audit import bounds


@dataclass(frozen=True)
class Guesses:
    candidates: int
    count: int
    correct: int


def guess(scores: Tensor, included: Tensor, share: float) -> list[Guesses]:
    """The highest scores are guessed in, and the lowest out. Fix `share` in advance.

    That share suits a weak attack. A strong one shows more by guessing nearly all, so it does both.
    """
    ranked, found = included[scores.nan_to_num().argsort(stable=True)], []
    for count in sorted({max(1, int(part * len(scores) / 2)) for part in (share, 0.9)}):
        correct = ranked[-count:].sum() + (~ranked[:count]).sum()
        found.append(Guesses(len(scores), 2 * count, int(correct)))
    return found


def best_bound(
    tries: Sequence[Guesses], delta: float, level: float, perfect: bool = False
) -> float:
    return max(
        bounds.from_guesses(
            g.candidates, g.count, g.count if perfect else g.correct, delta, level / len(tries)
        )
        for g in tries
    )
