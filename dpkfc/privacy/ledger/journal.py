"""The count of a run's steps, which reaches the disk before a step has any result."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, NonNegativeInt

from dpkfc import migrations
from dpkfc.errors import UsageError
from dpkfc.files import read_versioned, write_json, writing

VERSION = 2


class Count(BaseModel, strict=True):
    """What a run has begun."""

    steps: NonNegativeInt
    reservation: str | None = None  # its entry in the data set's account
    discovered: bool = False  # it has stored its count and its roles, and taken no step since


@dataclass(frozen=True)
class Journal:
    """One run's count. `key` is the setting that says where its file is kept."""

    path: Path
    key: str = "output_root"

    def read(self) -> Count | None:
        """Read the count, or return None if nothing was ever written."""
        if self.path.exists():
            return Count.model_validate(read_versioned(self.path, VERSION, Count))
        tallied = migrations.tallied_steps(self.path)
        return None if tallied is None else Count(steps=tallied)

    def write(self, count: Count) -> None:
        """Replace the count. The caller must be the only writer."""
        content = {"format_version": VERSION} | count.model_dump(exclude_defaults=True)
        write_json(self.path, content, self.key)

    def begin_step(self, *, most: int, least: int = 0) -> bool:
        """Count one more step, unless more than `most` are counted. `least` are known to be spent.

        Processes that went on from one checkpoint share a journal, and so the steps that are left.
        """
        with writing(self.path, self.key):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.stem}.lock")):
                count = self.read() or Count(steps=0)
                if (steps := max(count.steps, least)) <= most:
                    self.write(count.model_copy(update={"steps": steps + 1}))
        return steps <= most

    def claim_step(self, step: int) -> None:
        """Count this very step, and raise if another process has."""
        if not self.begin_step(most=step, least=step):
            raise UsageError(
                f"another process has taken step {step + 1} of this run, and each step is paid for "
                "once. Resume from the newest checkpoint, in one process."
            )
