"""A config's place in the ledger."""

from pathlib import Path

from dpkfc.data import Data
from dpkfc.data.overlap import files_of, origin_of
from dpkfc.experiment.config.schema import Config
from dpkfc.files import expanded
from dpkfc.privacy.ledger.marks import Marks
from dpkfc.privacy.ledger.store import Ledger, Subject


def ledger_of(config: Config) -> Ledger:
    """Open the folder of accounts."""
    return Ledger(Path(str(config.ledger_root)))


def concealed(config: Config, fingerprint: str) -> str:
    """Salt a fingerprint if the run is a release on anything but a benchmark."""
    return ledger_of(config).salted(fingerprint) if config.is_sensitive else fingerprint


def subject_of(config: Config, source: Data) -> Subject:
    """Describe the config's data set, with the marks that find its account."""
    dataset, marks, file = config.dataset, Marks.of(), None
    if not dataset.is_benchmark:
        marks, path = source.ledger_marks, files_of(dataset).get("path")
        file = expanded(path).resolve() if path and expanded(path).exists() else None
    stated = dataset.ledger, dataset.budget
    return Subject(*origin_of(dataset), marks, *stated, file, dataset.unrelated)
