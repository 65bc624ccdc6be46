"""The runs on one data set, and the Renyi filter that admits another.

Each run is chosen after seeing the last, and composing privacy loss distributions is not known to
be valid for that. Adding Renyi divergences of one fixed order is, up to a fixed limit (Feldman and
Zrnic, arXiv 2008.11193).
"""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, NonNegativeFloat, PositiveFloat

from dpkfc.errors import UsageError
from dpkfc.privacy import risk
from dpkfc.privacy.accounting import (
    ORDERS,
    Accountant,
    Releases,
    compose,
    divergence_of_change,
    renyi_divergence,
    renyi_epsilon,
)
from dpkfc.privacy.ledger.marks import Marks, Sketch
from dpkfc.privacy.rounding import format_epsilon


class Entry(BaseModel):
    """One run's whole budget, reserved before its first step."""

    reservation: str  # random, and kept in the run's folder, so that a resume is not charged again
    run_id: str
    folder: str = ""
    date: str
    epsilon: NonNegativeFloat  # of these releases alone
    delta: PositiveFloat
    releases: tuple[Releases, ...]
    zero_out: bool
    user: str | None = None  # the column that names its unit, unless that is a row
    replaces: bool = False  # its epsilon is for replacing a unit, with the functional mechanism

    @classmethod
    def of(
        cls,
        run_id: str,
        releases: Sequence[Releases],
        delta: float,
        accountant: Accountant = "pld",
        reservation: str | None = None,
        **others: Any,
    ) -> "Entry":
        """Make today's entry for these releases. Without a `reservation`, it gets a new one."""
        return cls(
            reservation=reservation or secrets.token_hex(16),
            run_id=run_id,
            date=f"{datetime.now(UTC):%Y-%m-%d %H:%M}",
            epsilon=compose(tuple(releases), delta, accountant).epsilon,
            delta=delta,
            releases=tuple(releases),
            **others,
        )


@dataclass(frozen=True)
class Total:
    """What all release runs on a data set have spent."""

    account: str
    epsilon: float
    delta: float
    runs: int
    budget: float | None
    zero_out: bool
    unit: str = "example"
    has_mixed_units: bool = False
    replacing: int = 0  # the runs whose own epsilon is for replacing a unit

    def __str__(self) -> str:
        limit = "no budget is set, so this only reports what was composed"
        if self.budget is not None:
            limit = f"of a budget of {self.budget:g}"
        whom = ", for one user" * (self.unit == "user")
        whom += ", for one row and no user, as the runs' units differ" * self.has_mixed_units
        if self.replacing == self.runs > 0:
            whom += ", for neighbours that replace one"
        elif self.replacing:
            whom += (
                f", with {self.replacing} converted from replacing one to adding or removing one"
            )
        whom += ", for zero-out neighbours" * self.zero_out
        return (
            f"epsilon {format_epsilon(self.epsilon)} at delta {self.delta:g} over {self.runs} "
            f"run{'s' * (self.runs != 1)}{whom} ({limit})"
        )


class Account(BaseModel):
    """The entries of one data set, and the marks by which its files are known."""

    model_config = ConfigDict(extra="ignore")

    name: str
    delta: PositiveFloat
    budget: PositiveFloat | None = None
    order: int | None = None  # fixed together with the budget
    places: list[str] = []  # hashes of where the data was read from
    files: list[str] = []  # which get its receipts
    sketches: list[Sketch] = []
    unrelated: list[str] = []  # the accounts that it resembles, and that hold other people
    entries: list[Entry] = []
    marks: InstanceOf[Marks] = Field(default_factory=Marks.of, exclude=True)

    def is_apart_from(self, other: "Account") -> bool:
        """Whether a user has said that the two hold other people."""
        return other.name in self.unrelated or self.name in other.unrelated

    def enter(self, entry: Entry) -> bool:
        """Add an entry, and say whether it charges more than was paid.

        One with a known reservation can only grow: training is charged after a count or a
        discovery. A selection's entry passes to its winner.
        """
        paid = next((x for x in self.entries if x.reservation == entry.reservation), None)
        if paid and len(paid.releases) >= len(entry.releases):
            paid.run_id, paid.folder = entry.run_id, entry.folder
            return False
        self.entries = [*(x for x in self.entries if x is not paid), entry.model_copy()]
        return True

    def take_over(self, other: "Account") -> None:
        """Add the runs of another account of these people, and its budget if this has none."""
        if not self.entries:
            self.delta = other.delta
        paid = {entry.reservation: len(entry.releases) for entry in self.entries}
        for entry in other.entries:
            if len(entry.releases) > paid.get(entry.reservation, -1):
                self.enter(entry)
        if self.budget is None:
            self.budget, self.order = other.budget, other.order

    def trade_off(self) -> risk.Curve:
        """Bound the members that any test finds from all runs together."""
        first, *others = entries = self.entries
        if not others:
            return risk.trade_off(first.releases, first.delta, "pld")
        orders = ORDERS if self.order is None else [self.order]
        failure = sum(part.failure for part in _releases(entries))
        return risk.trade_off_of_divergences({a: _divergence(entries, a) for a in orders}, failure)

    def limit_to(self, budget: float) -> None:
        """Set the budget, at the order under which the most runs like the present ones fit."""
        if self.budget not in (None, budget):
            raise UsageError(
                f"the ledger's account {self.name} has a budget of {self.budget:g}, which cannot "
                f"change to {budget:g}: the guarantee rests on its being fixed. Leave "
                f"the budget out.{self._hint}"
            )
        if self.budget is None:

            def runs_that_fit(order: int) -> float:
                room = budget - (renyi_epsilon(order, 1.0, self.delta) - 1)
                return room / _divergence(self.entries, order)

            self.budget, self.order = budget, max(ORDERS, key=runs_that_fit)

    def total(self) -> Total:
        """Add up the runs.

        A lone one keeps its tighter epsilon, so it may take the whole budget.
        """
        entries = self.entries
        epsilon = entries[0].epsilon if len(entries) == 1 else self._composed(entries)
        zero_out, users = any(x.zero_out for x in entries), {x.user for x in entries}
        # The filter adds up divergences, and the chances that a threshold fails come on top.
        failure = sum(part.failure for part in _releases(entries)) * (len(entries) > 1)
        return Total(
            self.name,
            epsilon,
            float(f"{self.delta + failure:.6g}"),
            len(entries),
            self.budget,
            zero_out,
            "user" if len(users) == 1 and None not in users else "example",
            len(users) > 1,
            sum(entry.replaces for entry in entries),
        )

    def require_within_budget(self, new: int) -> None:
        """Raise if the last `new` entries overdraw the account."""
        if self.budget is None or (total := self.total()).epsilon <= self.budget:
            return
        before = self.model_copy(update={"entries": self.entries[: len(self.entries) - new]})
        asked = f"these {new} runs" if new > 1 else "this run"
        spent = f"Spent so far: {before.total()}" if before.entries else "Nothing is spent yet"
        raise UsageError(
            f"{asked} would bring the ledger's account {self.name} to epsilon "
            f"{format_epsilon(total.epsilon)}, past its budget of {self.budget:g}. {spent}. "
            f"{before.describe_room(self.entries[len(before.entries) :])}{self._hint}"
        )

    def describe_room(self, like: Sequence[Entry]) -> str:
        """Say what epsilon runs like these could still have, if they took more noise."""
        assert self.budget is not None
        if any(part.event for part in _releases(like)):
            return "A dry run shows whether another such run fits."
        if len(like) == 1 and not self.entries:
            return f"What is left allows one run of epsilon {self.budget:g}."

        def fits(log_factor: float) -> bool:
            further = [_noisier(entry, math.exp(log_factor)) for entry in like]
            return self._composed(self.entries + further) <= (self.budget or 0)

        low, high = -3.0, 6.0
        if not like or not fits(high):
            return "Nothing is left for another run."
        while high - low > 1e-3:
            low, high = (low, middle) if fits(middle := (low + high) / 2) else (middle, high)
        each = min(
            compose(_noisier(x, math.exp(high)).releases, x.delta).epsilon
            for x in (like[0], like[-1])
        )
        runs = f"{len(like)} runs of epsilon {{}} each" if len(like) > 1 else "a run of epsilon {}"
        return f"What is left allows {runs.format(f'{0.95 * each:.2g}')}, roughly."

    @property
    def _hint(self) -> str:
        """An account with several places has joined files that resemble each other."""
        hint = " If a new file holds other people, add dataset.unrelated=true."
        return hint if len(self.places) > 1 else ""

    def _composed(self, entries: Sequence[Entry]) -> float:
        orders = ORDERS if self.order is None else [self.order]
        return min(renyi_epsilon(a, _divergence(entries, a), self.delta) for a in orders)


def _noisier(entry: Entry, factor: float) -> Entry:
    parts = (replace(p, noise_multiplier=factor * p.noise_multiplier) for p in entry.releases)
    return entry.model_copy(update={"releases": tuple(parts)})


def _releases(entries: Iterable[Entry]) -> tuple[Releases, ...]:
    return tuple(part for entry in entries for part in entry.releases)


def _divergence(entries: Sequence[Entry], order: int) -> float:
    """Runs with different units have only the row in common.

    Taking a row from a user changes that user. Adding or removing a row moves the functional
    mechanism's sums by at most 1 / sqrt(2) of what replacing it does.
    """
    is_converted = not all(entry.replaces for entry in entries)
    entries = [_noisier(x, math.sqrt(2)) if x.replaces and is_converted else x for x in entries]
    is_mixed = len({entry.user for entry in entries}) > 1
    return math.fsum(
        (divergence_of_change if is_mixed and entry.user else renyi_divergence)(part, order)
        for entry in entries
        for part in entry.releases
    )
