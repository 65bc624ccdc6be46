"""An account that Python code names, since it has no file by which to find one."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.privacy.ledger.account import Entry
from dpkfc.privacy.ledger.journal import Journal, block_from
from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.privacy.ledger.store import Claim, Ledger, Subject
from dpkfc.privacy.plan import PrivacyPlan


@dataclass(frozen=True)
class NamedAccount:
    """An account by its name, with the epsilon that all runs on it may spend together."""

    name: str
    budget: float | None

    @classmethod
    def of(cls, name: str | None, budget: float | None) -> "NamedAccount | None":
        """Check the `ledger` and `budget` arguments of an entry point."""
        if name is None and budget is not None:
            raise UsageError("a budget needs an account. Name one, as in ledger='visits'.")
        if name is not None and (not name or name[0] == "." or {*name} & {*"/\\"}):
            raise UsageError("ledger names a file, so use no slash and no leading dot")
        return None if name is None else cls(name, budget)

    def reserve(self, entry: Entry) -> None:
        """Charge the account before these releases are made. Raise if that overdraws it."""
        if not all(part.noise_multiplier for part in entry.releases):
            raise UsageError("steps without noise cannot be charged to a ledger")
        subject = Subject(self.name, self.name, account=self.name, budget=self.budget)
        Ledger(ledger_root()).reserve(Claim(subject, [entry]))


def entry_of(
    plan: PrivacyPlan, run_id: str, reservation: str | None = None, *, whole: bool = True
) -> Entry:
    """Make the entry for a plan: the `whole` of it, or else its count and its discovery."""
    releases = plan.own_releases if whole else plan.prelude
    return Entry.of(
        *(run_id, releases, plan.delta, plan.accountant, reservation),
        user="user" if plan.users else None,
        zero_out=plan.mechanism.zero_out,
        replaces=plan.mechanism.replaces,
    )


def journal_in_ledger(reservation: str) -> Journal:
    """Find the journal of a run that has no folder of its own."""
    return replace(Ledger(ledger_root()).journal(reservation), key="DPKFC_LEDGERS")


@dataclass
class Charges:
    """Pays for a run in Python before its first step, and counts each step before it is taken."""

    plan: PrivacyPlan
    who: str
    account: NamedAccount | None
    journal_of: Callable[[str], Journal] = journal_in_ledger
    reservation: str = field(
        default_factory=lambda: Ranks.current().from_leader(lambda: secrets.token_hex(16))
    )
    counted: int = 0
    _spare: range = range(0)  # the steps that this process has claimed and not begun

    def before_step(self, step: int) -> None:
        """Put a step on record. A run that fails before its first is free."""
        if step >= self.counted:  # else it is claimed, or failed and is tried again
            if self.account and not self.counted:
                self.account.reserve(entry_of(self.plan, self.who, self.reservation))
            block = block_from(step, self.plan.schedule.steps)
            self.journal_of(self.reservation).claim(block)
            self.counted, self._spare = block.stop, block
        self._spare = range(step + 1, self._spare.stop)

    def give_back(self) -> None:
        """Free the steps that are claimed and not begun, so that a resumed run can take them."""
        if spare := self._spare:
            self.counted, self._spare = spare.start, range(0)
            self.journal_of(self.reservation).give_back(spare)

    def resume(self, reservation: str) -> int:
        """Go on under an earlier process's reservation, and return the steps that it began."""
        self.give_back()
        ranks = Ranks.current()
        count = ranks.from_leader(self.journal_of(reservation).read)
        if self.account and count:  # which is free, unless that process named another account
            entry = entry_of(self.plan, self.who, reservation)
            ranks.from_leader(partial(self.account.reserve, entry))
        self.reservation, self.counted = reservation, count.steps if count else 0
        return self.counted
