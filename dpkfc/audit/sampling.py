"""Tests that batches are independent Poisson samples."""

from collections.abc import Sequence

import torch
from more_itertools import chunked
from scipy import stats
from torch import Tensor

from dpkfc.audit.findings import Check
from dpkfc.privacy.schedule import RoundSchedule, Schedule


def poisson_checks(batches: Sequence[Tensor], schedule: Schedule) -> list[Check]:
    """Test that the batches are independent Poisson samples at the schedule's rate.

    Shuffling fails the first check, a fixed size the second, and a favoured row the third.
    """
    rows, rate, steps = schedule.dataset_size, schedule.rate, len(batches)
    pairs = list(zip(batches[::2], batches[1::2], strict=False))
    larger = sum(len(batch) > schedule.batch_size for batch in batches)
    chance_of_larger = float(stats.binom.sf(schedule.batch_size, rows, rate))
    most = int(torch.cat(list(batches)).bincount(minlength=1).max())
    return [
        overlap("rows shared by two batches", pairs, rows, rate**2),
        _count("batches above the mean size", larger, steps, chance_of_larger),
        Check(
            "draws of the most drawn row",
            most,
            steps * rate,
            min(1.0, rows * float(stats.binom.sf(most - 1, steps, rate))),
            "a row is drawn more often than is accounted",
        ),
    ]


def checks_of_parts(batches: Sequence[Tensor], schedule: Schedule, parts: int) -> list[Check]:
    """Test that each row keeps to one part, and that a round of all parts is a Poisson sample."""
    turns = torch.cat(
        [torch.cat(list(batches[n::parts])).unique() for n in range(min(parts, len(batches)))]
    )
    most = int(turns.bincount(minlength=1).max())
    fault = "a row is in several parts, so its steps lie closer together than is accounted"
    found = [Check("parts of one row", most, 1, float(most <= 1), fault)]
    rounds = [torch.cat(x).unique() for x in chunked(batches, parts) if len(x) == parts]
    if not rounds:
        return found
    rate = min(1.0, parts * schedule.rate)
    return found + poisson_checks(
        rounds, RoundSchedule.at_rate(schedule.dataset_size, rate, len(rounds))
    )


def overlap(name: str, pairs: Sequence[tuple[Tensor, Tensor]], rows: int, chance: float) -> Check:
    """Test that each row lies in both batches of a pair with the given `chance`."""
    shared = sum(int(torch.isin(first, second).sum()) for first, second in pairs)
    return _count(name, shared, rows * len(pairs), chance)


def _count(name: str, count: int, trials: int, chance: float) -> Check:
    tails = stats.binom.cdf(count, trials, chance), stats.binom.sf(count - 1, trials, chance)
    fault = f"the number of {name} does not fit Poisson sampling at the accounted rate"
    return Check(name, count, trials * chance, min(1.0, 2 * float(min(tails))), fault)
