"""A note beside a data file of what it has spent, for colleagues who have another ledger.

Each ledger writes a note of its own, and reads all. A note holds no hash of the data.
"""

import glob
import stat
import warnings
from pathlib import Path

from pydantic import ValidationError

from dpkfc.errors import UsageError
from dpkfc.files import NewerFormatError, read_versioned, write_json
from dpkfc.privacy.ledger.account import Account

VERSION = 1


def receipts_of(file: Path) -> list[Account]:
    """Read what each ledger has charged to a data file."""
    return [*map(_read, sorted(file.parent.glob(f".{glob.escape(_stem(file))}*.json")))]


def leave_receipt(file: Path, ledger: str, account: Account, warns: bool) -> None:
    """Write an account's runs beside its file, for all who can read that file."""
    path = file.with_name(f".{_stem(file)}{ledger}.json")
    content = account.model_dump(include={"name", "delta", "budget", "order", "entries"})
    try:
        write_json(path, {"format_version": VERSION} | content)
        path.chmod(stat.S_IMODE(file.stat().st_mode) & 0o644 | 0o600)
    except (UsageError, OSError):
        if warns:
            warnings.warn(
                f"{file.parent} cannot be written, so a colleague's runs on {file.name} will not "
                "learn of this one. Have everyone set DPKFC_LEDGERS to one shared folder.",
                stacklevel=1,
            )


def _stem(file: Path) -> str:
    return f"{file.name[:60]}.dpkfc-spent-"


def _read(path: Path) -> Account:
    try:
        return Account.model_validate(read_versioned(path, VERSION))
    except NewerFormatError:
        raise
    except (UsageError, ValidationError):
        raise UsageError(
            f"{path} says what a ledger has charged to this data, and cannot be read. Have its "
            "owner make it readable, or delete it: their next run writes it anew."
        ) from None
