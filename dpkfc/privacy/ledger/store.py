"""The folder of accounts. It is bookkeeping for an honest user, not access control."""

import contextlib
import hmac
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock

from dpkfc import migrations
from dpkfc.errors import UsageError
from dpkfc.files import (
    NewerFormatError,
    private_files,
    read_versioned,
    write_atomically,
    write_json,
    writing,
)
from dpkfc.privacy.counting import USUAL_DELTA
from dpkfc.privacy.ledger.account import Account, Entry, Total
from dpkfc.privacy.ledger.journal import Journal
from dpkfc.privacy.ledger.marks import Marks
from dpkfc.privacy.ledger.receipts import leave_receipt, receipts_of

VERSION = 2
_SALT, _HASHES = ".salt", ".hashes"


@dataclass(frozen=True, eq=False)
class Subject:
    """A data set, as the ledger looks for it.

    Attributes:
        place: a hash of where it is read from.
        account: the name of an account that it belongs to, beside any that knows it.
        file: its file or folder, if it has one.
        is_unrelated: it holds other people than the known files that it only resembles.
    """

    title: str
    place: str
    marks: Marks = field(default_factory=Marks.of)
    account: str | None = None
    budget: float | None = None
    file: Path | None = None
    is_unrelated: bool = False


@dataclass(frozen=True)
class Claim:
    """A run's entry, last after those of the earlier runs whose weights or roles it uses."""

    subject: Subject
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Ledger:
    """The accounts under one `ledger_root`."""

    root: Path

    def salted(self, digest: str) -> str:
        """Key a hash of private data with a secret, so that no guess can be tested against it."""
        if not (path := self.root / _SALT).exists():
            with self._locked():
                if not path.exists():
                    version = {"format_version": migrations.SALT_VERSION}
                    write_json(path, version | {"salt": secrets.token_hex(32)}, "ledger_root")
        with writing(path, "ledger_root"):
            salt = migrations.salt(path.read_bytes(), path)
        if len(salt) != 64:
            raise UsageError(
                f"{path} is damaged. Restore it, or delete it: earlier runs then get other ids, so "
                "their commands would train, and be charged, again."
            )
        return hmac.new(salt, digest.encode(), "sha256").hexdigest()

    def accounts(self) -> list[Account]:
        """Read all accounts."""
        return [*map(_read, sorted(self.root.glob("*.json")))]

    def accounts_of(self, subject: Subject) -> list[Account]:
        """Find a data set's accounts. It has several if it joins the rows of several."""
        accounts = _opened(subject, USUAL_DELTA, self.accounts())
        return [account for account in accounts if account.entries]

    def journal(self, *names: str) -> Journal:
        """Find a count of steps that all copies of a run share."""
        name = Path("-".join(names)).name
        return Journal(self.root / "steps" / f"{name}.json", "ledger_root")

    def preview(self, claims: Sequence[Claim]) -> list[Total]:
        """Compute the totals that these runs would lead to, and raise if one overdraws."""
        return [account.total() for account in _entered(claims, self.accounts())]

    def reserve(self, claim: Claim) -> Total:
        """Charge a run, unless it is already, and return the highest total that it is in."""
        with self._locked():
            changed = _entered([claim], self.accounts())
            for account in changed:
                self._write(account, account.marks.joined(claim.subject.marks))
            highest = max(changed, key=lambda account: account.total().epsilon)
            # A file of several accounts gets the receipt of the highest, which is written last.
            for account in sorted(changed, key=lambda account: account is highest):
                for file in filter(os.path.exists, account.files):
                    is_ours = Path(file) == claim.subject.file
                    warns = is_ours and self.root.is_relative_to(Path.home())
                    leave_receipt(Path(file), self.salted("receipt")[:8], account, warns)
        return highest.total()

    def _write(self, account: Account, marks: Marks) -> None:
        path, account.sketches = self.root / f"{account.name}.json", [*marks.sketches]
        if len(marks.hashes):
            write_atomically(path.with_suffix(_HASHES), marks.hashes.astype("<u8").tobytes())
        write_json(path, {"format_version": VERSION} | account.model_dump(), "ledger_root")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with writing(self.root, "ledger_root"), private_files():
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock", is_singleton=True):
                yield


def _read(path: Path) -> Account:
    try:
        values = migrations.account(read_versioned(path, VERSION))
        account = Account.model_validate(values | {"name": path.stem})
        if (side := path.with_suffix(_HASHES)).exists():
            account.marks = Marks.of_sorted(account.sketches, np.memmap(side, "<u8", "r"))
        else:
            account.marks = Marks.of_sketches(account.sketches, migrations.SKETCH_LENGTH)
        return account
    except NewerFormatError:
        raise
    except (UsageError, ValueError, KeyError, OSError):
        raise UsageError(
            f"the ledger's account {path} is damaged, so what its data has spent is unknown. "
            "Restore it from a backup. If you move it away instead, its runs are forgotten."
        ) from None


def _matching(subject: Subject, accounts: Sequence[Account]) -> list[Account]:
    """When in doubt, two files hold the same people: a total that is too high harms nobody."""
    known = [x for x in accounts if x.name == subject.account or subject.place in x.places]
    if subject.is_unrelated:
        return known + [x for x in accounts if x not in known and x.marks.holds_copy(subject.marks)]
    others = (x for x in accounts if x not in known and not any(map(x.is_apart_from, known)))
    return known + [x for x in others if x.marks.resembles(subject.marks)]


def _opened(subject: Subject, delta: float, accounts: list[Account]) -> list[Account]:
    """Find a data set's accounts, and add one to `accounts` if it needs a new one."""
    found = _matching(subject, accounts)
    named = next((x for x in found if x.name == subject.account), None)
    if not named and (subject.account or not found):
        named = Account(name=subject.account or _new_name(subject.title, accounts), delta=delta)
        if subject.is_unrelated:
            named.unrelated = [x.name for x in accounts if x.marks.resembles(subject.marks)]
        accounts.append(named)
        found.append(named)
    if named:  # a name joins accounts, and never hides one
        for other in found:
            named.take_over(other)
    for receipt in receipts_of(subject.file) if subject.file else ():
        for account in found:
            account.take_over(receipt)
    return found


def _entered(claims: Sequence[Claim], accounts: list[Account]) -> list[Account]:
    """Enter the claims, in memory, and return the accounts that they concern."""
    changed: dict[str, Account] = {}
    new: Counter[str] = Counter()
    budgets = []
    for claim in claims:
        subject, (*earlier, own) = claim.subject, claim.entries
        for account in _opened(subject, own.delta, accounts):
            runs = {entry.run_id for entry in account.entries}
            fresh = [entry for entry in earlier if entry.run_id not in runs]
            account.entries += fresh
            new[account.name] += len(fresh) + account.enter(own)
            changed[account.name] = account
            if subject.place not in account.places:
                account.places.append(subject.place)
            if subject.file and str(subject.file) not in account.files:
                account.files.append(str(subject.file))
            if subject.budget:
                budgets.append((account, subject.budget))
    for account, budget in budgets:
        account.limit_to(budget)
    for name, account in changed.items():
        if new[name]:  # a run that is paid for may always finish
            account.require_within_budget(new[name])
    return list(changed.values())


def _new_name(title: str, accounts: Sequence[Account]) -> str:
    stem, taken = re.sub(r"\W+", "_", title)[:40], {account.name.lower() for account in accounts}
    names = (stem + f"-{number}" * (number > 1) for number in range(1, len(taken) + 2))
    return next(name for name in names if name.lower() not in taken)
