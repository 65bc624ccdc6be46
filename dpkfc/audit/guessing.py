"""Guess which examples one run held, each by a fair coin."""

from dataclasses import dataclass

from torch import Tensor

from dpkfc.audit import bounds


@dataclass(frozen=True)
class Guesses:
    candidates: int
    count: int
    correct: int

    @classmethod
    def at_the_ends(cls, scores: Tensor, included: Tensor, each_way: int) -> "Guesses":
        """The highest scores are guessed in, and the lowest out. Fix `each_way` in advance."""
        ranked = included[scores.nan_to_num().argsort(stable=True)]
        correct = ranked[-each_way:].sum() + (~ranked[:each_way]).sum()
        return cls(len(scores), 2 * each_way, int(correct))

    def bound(self, delta: float, level: float) -> float:
        return bounds.from_guesses(self.candidates, self.count, self.correct, delta, level)


def best_bound(attacks: list[Guesses], delta: float, level: float) -> float:
    return max(attack.bound(delta, level / len(attacks)) for attack in attacks)
