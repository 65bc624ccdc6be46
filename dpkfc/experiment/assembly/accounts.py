"""A config's place in the ledger."""

from pathlib import Path

import numpy as np

from dpkfc.data import Data
from dpkfc.data.holdout import keys_of_rows
from dpkfc.data.overlap import origin_of
from dpkfc.engine.batches import tensors_of
from dpkfc.experiment.config.schema import Config
from dpkfc.privacy.ledger.store import Ledger, Subject


def ledger_of(config: Config) -> Ledger:
    """Open the folder of accounts."""
    return Ledger(Path(str(config.ledger_root)))


def concealed(config: Config, fingerprint: str) -> str:
    """Salt a fingerprint if the run is a release on anything but a benchmark."""
    is_secret = config.release and not config.dataset.is_benchmark
    return ledger_of(config).salted(fingerprint) if is_secret else fingerprint


def subject_of(config: Config, source: Data) -> Subject:
    """Describe the config's data set, with the marks that find its account."""
    dataset, marks = config.dataset, source.marks
    if dataset.is_benchmark:
        marks = np.zeros(0, np.uint64)
    elif marks is None:
        marks = keys_of_rows(tensors_of(source.train.inputs))
    return Subject(*origin_of(dataset), np.unique(marks), dataset.ledger, dataset.budget)
