"""Pay for the roles of a table's columns, once for a run, and keep them in its folder."""

from collections.abc import Sequence
from typing import Any

from dpkfc.data import Data
from dpkfc.data.spelling import listing
from dpkfc.data.tables import roles
from dpkfc.data.tables.roles import Roles
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.charging import reserve
from dpkfc.experiment.assembly.finding import Run
from dpkfc.experiment.assembly.parent import streams_of
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.files import NewerFormatError, read_versioned, write_json, write_text
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.guarantee import Guarantee
from dpkfc.privacy.streams import Streams
from dpkfc.terminal import print_table, say

VERSION = 1
FILE = "discovery.json"  # roles.yaml is the user's to edit, and this is what the run goes by


def discover(run: Run) -> dict[str, Any]:
    """Return a run's roles. If it has none yet, charge the run and release them."""
    config, data, folder, count = run.config, run.inputs.data, run.folder, run.folder.charged()
    assert data.discovery
    is_written = any((folder.path / name).exists() for name in (FILE, roles.FILE, "privacy.md"))
    if is_written or (count and count.discovered):
        return stored(folder)
    folder.create()
    exact = (Releases(0.0, 1.0, 1, failure=config.delta),) * 2
    guarantee, rounds = Guarantee({"": exact}, config.delta, "rdp"), exact
    if plan := run.plan:
        guarantee, rounds = plan.guarantee(0), plan.discovery  # type: ignore[assignment]
        if config.release:
            reserve(run)
    streams = Streams.create(None) if config.release else streams_of(config)
    sums = [
        guarantee.noisy_sum(planned, data.train.units, streams.branch(f"discovery/{number}"))
        for number, planned in enumerate(rounds)
    ]
    found = data.discovery.run(data.train.one_row_each(), sums, rounds[0].failure)
    write_json(folder.path / FILE, {"format_version": VERSION, "roles": found})
    if config.release:
        folder.charge(0, folder.reservation(), discovered=True)
    write_text(folder.path / roles.FILE, Roles(**found, unprotected=not config.release).as_yaml())
    if data.discovery.columns:
        _show(Roles(**found), data.discovery.columns)
    use = "edit and reuse these roles" if config.release else "reuse them, without a guarantee"
    say(f"to {use}: dataset.roles={folder.path / roles.FILE}\n")
    return stored(folder)


def stored(folder: RunFolder) -> dict[str, Any]:
    """Read the roles that a run has paid for. It never draws them a second time."""
    try:
        return dict(read_versioned(folder.path / FILE, VERSION)["roles"])
    except NewerFormatError:
        raise
    except (UsageError, KeyError):
        raise folder.lost(FILE) from None


def as_trained(run: Run) -> Data:
    """Encode a stored run's data as it was, by the roles that it discovered if there were any."""
    inputs = run.inputs
    return (inputs.with_roles(stored(run.folder)) if inputs.data.discovery else inputs).data


def _show(found: Roles, columns: Sequence[str]) -> None:
    def role(name: str) -> tuple[str, str]:
        if name in found.ranges:
            return "number", "{:g} to {:g}".format(*found.ranges[name])
        if name in found.dates:
            return "date", " to ".join(found.dates[name])
        if name in found.categories:
            return "category", listing(found.categories[name], 6)
        if name in found.ignore:
            return "dropped", "it has no common values, or just one"
        return "label", listing(found.classes or ["nothing stood out"], 20)

    print_table(("column", "discovered", ""), ([name, *role(name)] for name in columns))
