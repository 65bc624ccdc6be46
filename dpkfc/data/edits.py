"""A change to the training rows, kept in a file so that a job on any node can make it."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dpkfc.data.holdout import combined, key_of
from dpkfc.data.types import Data, Split
from dpkfc.engine.batches import IGNORED, items_of, joined, take
from dpkfc.errors import UsageError
from dpkfc.files import require_known_version, write_atomically, writing

VERSION = 1
_INPUT = "input."


@dataclass(frozen=True)
class Edit:
    """Describes a change to the training set: rows to keep, blanks, and examples to add.

    Blanks have no loss. They stand in for absent rows, so N and the sampling rate stay fixed.
    Where there are users, each blank is a new one, and so are all the added examples together.
    """

    rows: Tensor  # those that are kept
    blanks: int = 0
    added: Split | None = None
    keeps_users: bool = False  # each place keeps its user, whichever row takes it

    def save(self, folder: Path) -> Path:
        """Write the edit to a file that is named after its content, and return the path."""
        tensors = {"format_version": torch.tensor(VERSION), "rows": self.rows}
        tensors["blanks"] = torch.tensor(self.blanks)
        if self.keeps_users:
            tensors["keeps_users"] = torch.tensor(True)
        if added := self.added:
            tensors |= {"targets": added.targets} | {
                _INPUT + key: x for key, x in items_of(added.inputs)
            }
        content = safetensors.torch.save({key: x.contiguous() for key, x in tensors.items()})
        path = folder / f"{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
        with writing(path):
            folder.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_bytes() != content:
                write_atomically(path, content)
        return path


def edited(data: Data, path: Path) -> Data:
    """Apply the edit that is saved at `path` to the training rows."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
        require_known_version(path, int(tensors["format_version"]), VERSION)
        return _edited(data, tensors)
    except (OSError, safetensors.SafetensorError, KeyError, IndexError, RuntimeError) as error:
        raise UsageError(
            f"edit_path={path} cannot be used ({error}). Run the audit that wrote it again."
        ) from None


def _edited(data: Data, tensors: dict[str, Tensor]) -> Data:
    kept = tensors["rows"]
    rows = torch.cat([kept, kept.new_zeros(int(tensors["blanks"]))])
    inputs, targets = take(data.train.inputs, rows), data.train.targets[rows]
    targets[len(kept) :] = IGNORED
    users = data.train.users
    if users is not None and "keeps_users" not in tensors:
        blanks, count = len(rows) - len(kept), len(tensors.get("targets", ()))
        new = np.array([*range(blanks), *[blanks] * count], np.uint64)
        users = np.concatenate([users[kept.numpy()], combined(new, key_of("edit"))])
    if "targets" not in tensors:
        return replace(data, train=Split(inputs, targets, (data.train, rows), users=users))
    added = {key.removeprefix(_INPUT): x for key, x in tensors.items() if key.startswith(_INPUT)}
    whole = joined([inputs, added.get("", added)]), torch.cat([targets, tensors["targets"]])
    return replace(data, train=Split(*whole, users=users))
