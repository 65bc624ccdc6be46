"""The audits under a name."""

from dataclasses import dataclass
from pathlib import Path

from dpkfc.errors import UsageError
from dpkfc.experiment.runs.audit_record import FILE, FOLDER, Record


@dataclass(frozen=True)
class Audit:
    """A stored audit, or the reason why it cannot be read."""

    name: str
    record: Record | None
    problem: str = ""  # why there is no record
    figure: bytes | None = None


def load_audits(sweep_folder: Path) -> list[Audit]:
    """Refuted ones first."""
    found = [_load(path.parent) for path in sorted((sweep_folder / FOLDER).glob(f"*/{FILE}"))]
    return sorted(found, key=lambda audit: not (audit.record and audit.record.refuted))


def _load(folder: Path) -> Audit:
    try:
        record = Record.load(folder)
    except UsageError as error:
        return Audit(folder.name, None, str(error).replace(f"{folder}/", "its "))
    figure = folder / "figure.png"
    return Audit(folder.name, record, figure=figure.read_bytes() if figure.is_file() else None)
