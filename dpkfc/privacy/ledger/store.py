"""The folder of accounts. It is bookkeeping for an honest user, not access control."""

import contextlib
import hmac
import re
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from pydantic import ValidationError

from dpkfc import migrations
from dpkfc.errors import UsageError
from dpkfc.files import NewerFormatError, private_files, read_versioned, write_json, writing
from dpkfc.privacy.ledger.account import Account, Entry, Total

VERSION = 1
_SALT = ".salt"
_SKETCH = 1024  # hashes kept of a file
_SAME_PEOPLE = 0.1  # the share of the smaller file's hashes that the other must have


@dataclass(frozen=True, eq=False)
class Subject:
    """A data set, as the ledger looks for it."""

    title: str
    place: str  # a hash of where it is read from
    marks: NDArray[np.uint64]  # hashes of its rows: sorted, and each once
    account: str | None = None
    budget: float | None = None

    def is_known_to(self, account: Account) -> bool:
        """Whether an account has a file at this place, or one with these rows."""
        return self.place in account.places or any(map(self._overlaps, account.sketches))

    def _overlaps(self, sketch: list[int]) -> bool:
        """A sketch holds all of a file's hashes up to its last, and so is a uniform sample."""
        theirs, ours = np.array(sketch, np.uint64), self.marks
        if len(theirs) == _SKETCH:
            ours = ours[: ours.searchsorted(theirs[-1], "right")]
        shared = len(np.intersect1d(ours, theirs, assume_unique=True))
        return shared > _SAME_PEOPLE * min(len(ours), len(theirs))


@dataclass(frozen=True)
class Claim:
    """A run's entry, last after those of the earlier runs that it continues."""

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
        return [_read(path) for path in sorted(self.root.glob("*.json"))]

    def accounts_of(self, subject: Subject) -> list[Account]:
        """Find a data set's accounts. It has several if it joins the rows of several."""
        return _matching(subject, self.accounts())

    def preview(self, claims: Sequence[Claim]) -> list[Total]:
        """Compute the totals that these runs would lead to, and raise if one overdraws."""
        return [account.total() for account in _entered(claims, self.accounts())]

    def reserve(self, claim: Claim) -> Total:
        """Charge a run, unless it is already, and return the highest total that it is in."""
        with self._locked():
            changed = _entered([claim], self.accounts())
            for account in changed:
                content = {"format_version": VERSION} | account.model_dump()
                write_json(self.root / f"{account.name}.json", content, "ledger_root")
        return max((account.total() for account in changed), key=lambda total: total.epsilon)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with writing(self.root, "ledger_root"), private_files():
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock"):
                yield


def _read(path: Path) -> Account:
    try:
        return Account.model_validate(read_versioned(path, VERSION) | {"name": path.stem})
    except NewerFormatError:
        raise
    except (UsageError, ValidationError):
        raise UsageError(
            f"the ledger's account {path} is damaged, so what its data has spent is unknown. "
            "Restore it from a backup. If you move it away instead, its runs are forgotten."
        ) from None


def _matching(subject: Subject, accounts: Sequence[Account]) -> list[Account]:
    if subject.account is not None:
        return [account for account in accounts if account.name == subject.account]
    return [account for account in accounts if subject.is_known_to(account)]


def _entered(claims: Sequence[Claim], accounts: list[Account]) -> list[Account]:
    """Enter the claims, in memory, and return the accounts that they concern."""
    changed: dict[str, Account] = {}
    new: Counter[str] = Counter()
    budgets = []
    for claim in claims:
        subject, (*earlier, own) = claim.subject, claim.entries
        if not (found := _matching(subject, accounts)):
            name = subject.account or _new_name(subject.title, accounts)
            accounts += (found := [Account(name=name, delta=claim.entries[0].delta)])
        for account in found:
            runs = {entry.run_id for entry in account.entries}
            fresh = [entry for entry in earlier if entry.run_id not in runs]
            paid = [entry for entry in account.entries if entry.reservation == own.reservation]
            for entry in paid:  # a selection's entry passes to its winner
                entry.run_id, entry.folder = own.run_id, own.folder
            fresh += [] if paid else [own]
            account.entries += fresh
            changed[account.name] = account
            new[account.name] += len(fresh)
            _remember(account, subject)
            budgets += [(account, subject.budget)] if subject.budget else []
    for account, budget in budgets:
        account.limit_to(budget)
    for name, account in changed.items():
        if new[name]:  # a run that is paid for may always finish
            account.require_within_budget(new[name])
    return list(changed.values())


def _remember(account: Account, subject: Subject) -> None:
    if subject.place not in account.places:
        account.places.append(subject.place)
    if (sketch := subject.marks[:_SKETCH].tolist()) and sketch not in account.sketches:
        account.sketches.append(sketch)


def _new_name(title: str, accounts: Sequence[Account]) -> str:
    stem, taken = re.sub(r"\W+", "_", title)[:40], {account.name.lower() for account in accounts}
    names = (stem + f"-{number}" * (number > 1) for number in range(1, len(taken) + 2))
    return next(name for name in names if name.lower() not in taken)
