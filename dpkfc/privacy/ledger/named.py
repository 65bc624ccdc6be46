"""An account that Python code names, since it has no file by which to find one."""

import os
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from dpkfc.errors import UsageError
from dpkfc.files import writing
from dpkfc.privacy.accounting import Releases, compose
from dpkfc.privacy.ledger.account import Entry, Total
from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.privacy.ledger.store import Claim, Ledger, Subject


@dataclass(frozen=True)
class NamedAccount:
    """An account by its name, with the epsilon that all runs on it may spend together."""

    name: str
    budget: float | None

    @classmethod
    def of(cls, name: str | None, budget: float | None) -> "NamedAccount | None":
        """Check the `ledger` and `budget` arguments of an integration."""
        if name is None and budget is not None:
            raise UsageError("a budget needs an account. Name one, as in ledger='visits'.")
        if name is not None and (not name or name[0] == "." or {*name} & {*"/\\"}):
            raise UsageError("ledger names a file, so use no slash and no leading dot")
        return None if name is None else cls(name, budget)

    def reserve(
        self, releases: Releases, delta: float, who: str, zero_out: bool = False, user: bool = False
    ) -> Total:
        """Charge the account before these releases are made. Raise if that overdraws it."""
        if not releases.noise_multiplier:
            raise UsageError("steps without noise cannot be charged to a ledger")
        entry = Entry(
            reservation=secrets.token_hex(16),
            run_id=who,
            folder="",
            date=f"{datetime.now(UTC):%Y-%m-%d %H:%M}",
            epsilon=compose((releases,), delta).epsilon,
            delta=delta,
            releases=(releases,),
            zero_out=zero_out,
            user="user" if user else None,
        )
        subject = Subject(self.name, self.name, np.zeros(0, np.uint64), self.name, self.budget)
        return Ledger(ledger_root()).reserve(Claim(subject, [entry]))

    def count_step(self, credit: str) -> int:
        """Count one more of the steps that were paid for together, and return their number.

        The count is on disk, a byte a step, so that all runs from one checkpoint share it.
        """
        with writing(path := ledger_root() / "steps" / Path(credit).name, "DPKFC_LEDGERS"):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab", buffering=0) as file:
                file.write(b".")
                os.fsync(file.fileno())
                return file.tell()
