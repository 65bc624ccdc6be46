"""Guess which examples a run trained on, where a fair coin decided on each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from dpkfc.audit import bounds
from dpkfc.audit.findings import Finding, Rows


@dataclass(frozen=True)
class Guesses:
    """Counts an attack's candidate examples, its guesses, and the correct ones among those."""

    candidates: int
    count: int
    correct: int


def guess(scores: Tensor, included: Tensor, share: float) -> list[Guesses]:
    """Guess that the highest scores are members and the lowest are not, and count the hits.

    Fix `share`, the part of the examples that is guessed, before seeing the scores. A small share
    suits a weak attack, and a strong one shows more by guessing nearly all, so 90% is tried too.
    """
    ranked, found = included[scores.nan_to_num().argsort(stable=True)], []
    for count in sorted({max(1, int(part * len(scores) / 2)) for part in (share, 0.9)}):
        correct = ranked[-count:].sum() + (~ranked[:count]).sum()
        found.append(Guesses(len(scores), 2 * count, int(correct)))
    return found


def best_bound(
    tries: Sequence[Guesses], delta: float, level: float, perfect: bool = False
) -> float:
    """Take the highest lower bound on epsilon among several tries, which share `level`.

    With `perfect`, every guess counts as correct, which gives the most that they could show.
    """
    return max(
        bounds.from_guesses(
            g.candidates, g.count, g.count if perfect else g.correct, delta, level / len(tries)
        )
        for g in tries
    )


def score_rows(scores: Mapping[str, Tensor], members: Tensor) -> Rows:
    """List each attack's score for each candidate, and whether that one was trained on."""
    return [
        {"attack": name, "member": member, "score": score}
        for name, values in scores.items()
        for member, score in zip(members.tolist(), values.tolist(), strict=True)
    ]


def thresholded(
    attack: str,
    scores: Mapping[bool, Sequence[float]],
    threshold: float,
    claim: float | None,
    delta: float,
    copies: int = 1,
) -> Finding:
    """Judge models with and without a canary by whether their scores pass a threshold."""
    alarms = sum(score > threshold for score in scores[False])
    misses, trials = sum(not score > threshold for score in scores[True]), len(scores[True])
    counts = {"trials_a_side": trials, "false_positives": alarms, "false_negatives": misses}
    each = [{"attack": attack, "member": m, "score": x} for m in scores for x in scores[m]]
    tables = {"attacks": [{"attack": attack, "threshold": threshold} | counts], "scores": each}
    found, ceiling = (
        partial(bounds.from_errors, *x, trials, delta, copies=copies)
        for x in ((alarms, misses), (0, 0))
    )
    return Finding(claim, found, tables, ceiling=ceiling)
