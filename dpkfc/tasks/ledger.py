"""task=ledger."""

from dpkfc.data.overlap import place_of_file
from dpkfc.data.source import Source
from dpkfc.data.storage import locate
from dpkfc.data.tables.marks import TableMarks
from dpkfc.data.tables.rows import TableFile
from dpkfc.experiment.assembly.accounts import ledger_of, subject_of
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.schema import Config
from dpkfc.privacy import risk
from dpkfc.privacy.ledger.account import Account, Entry
from dpkfc.privacy.ledger.marks import Marks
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
    if dataset.ledger and "path" not in options:
        return Subject("", "", account=dataset.ledger)
    if dataset.name != "csv" or "label" in options or "path" not in options:
        return subject_of(config, read(config, public=False).source)
    file, marks = locate(str(options["path"]), folder=None), TableMarks()
    reading = {key: options[key] for key in ("encoding", "quotes", "sheet") if key in options}
    source = Source(header=options.get("columns"), decimal=options.get("decimal"))
    for chunk in TableFile(file, source, **reading).chunks():
        marks.add(chunk)
    known = *place_of_file(str(file)), Marks.of(marks.groups()), dataset.ledger
    return Subject(*known, file=file.resolve(), is_unrelated=dataset.unrelated)


def _show(account: Account) -> None:
    def found(entry: Entry) -> str:
        curve = risk.trade_off(entry.releases, entry.delta, "pld")
        return risk.percent(risk.attack_tpr(curve)["0.01"])

    rows = (
        (x.date, format_epsilon(x.epsilon), f"{x.delta:g}", found(x), x.folder or x.run_id)
        for x in account.entries
    )
    print_table(("reserved (UTC)", "epsilon", "delta", "attack_tpr at 1%", "run"), rows)
    curve = account.trade_off()
    print(f"\n{risk.plotted(curve)}\n\nattack_tpr of all runs: {risk.describe(curve)}")
    print(f"epsilon_total: {account.total()}")
    if account.budget is not None:
        print(account.describe_room(account.entries[-1:]))
