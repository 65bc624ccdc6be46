"""task=ledger."""

import numpy as np

from dpkfc.data.overlap import place_of_file
from dpkfc.data.source import Source
from dpkfc.data.storage import locate
from dpkfc.data.tables.reader import marks_of
from dpkfc.data.tables.rows import TableFile
from dpkfc.experiment.assembly.accounts import ledger_of, subject_of
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.schema import Config
from dpkfc.privacy.ledger.account import Account
from dpkfc.privacy.ledger.store import Subject
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.registry import tasks
from dpkfc.terminal import print_table


@tasks.register("ledger")
def ledger(config: Config) -> None:
    """List each release run on the config's data, and their total."""
    store = ledger_of(config)
    accounts = store.accounts_of(_subject(config))
    for account in accounts:
        print(f"account {account.name}, in {store.root}\n")
        _show(account)
    if not accounts:
        names = ", ".join(account.name for account in store.accounts())
        print(f"{store.root} has no release run on this data. Its accounts: {names or 'none'}.")


def _subject(config: Config) -> Subject:
    """A name needs no file, and a table needs no roles."""
    dataset, options = config.dataset, config.dataset.model_extra or {}
    if dataset.ledger:
        return Subject("", "", np.zeros(0, np.uint64), dataset.ledger)
    if dataset.name != "csv" or "label" in options or "path" not in options:
        return subject_of(config, read(config, public=False).source)
    path = str(options["path"])
    reading = {key: options[key] for key in ("encoding", "quotes") if key in options}
    source = Source(header=options.get("columns"), decimal=options.get("decimal"))
    chunks = TableFile(locate(path, folder=None), source, **reading).chunks()
    marks = np.concatenate([*map(marks_of, chunks)])
    return Subject(*place_of_file(path), np.unique(marks))


def _show(account: Account) -> None:
    entries = account.entries
    rows = (
        (x.date, format_epsilon(x.epsilon), f"{x.delta:g}", x.folder or x.run_id) for x in entries
    )
    print_table(("reserved (UTC)", "epsilon", "delta", "run"), rows)
    print(f"\nepsilon_total: {account.total()}")
    if account.budget is not None:
        print(account.describe_room(account.entries[-1:]))
