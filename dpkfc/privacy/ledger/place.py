"""Where the accounts are kept. It loads without NumPy."""

import os
from pathlib import Path

from platformdirs.unix import Unix

from dpkfc.files import expanded


def ledger_root(stated: str | None = None) -> Path:
    """Find the folder of accounts: the stated one, else $DPKFC_LEDGERS, else the state folder."""
    return expanded(
        stated or os.environ.get("DPKFC_LEDGERS") or Unix("dpkfc/ledgers").user_state_dir
    ).absolute()
