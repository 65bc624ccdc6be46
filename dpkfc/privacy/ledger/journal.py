"""The count of a run's steps, which reaches the disk before a step has any result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, NonNegativeInt

from dpkfc import migrations
from dpkfc.errors import UsageError
from dpkfc.files import read_versioned, write_json, writing

VERSION = 2
_BLOCKS = 200  # in a run, so a hard kill loses at most 0.5% of it unbegun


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

    def begin_step(self, *, most: int, least: int = 0, steps: int = 1) -> bool:
        """Count more `steps`, unless more than `most` are counted. `least` are known to be spent.

        Processes that went on from one checkpoint share a journal, and so the steps that are left.
        """
        with self._locked() as count:
            if (spent := max(count.steps, least)) <= most:
                self.write(count.model_copy(update={"steps": spent + steps}))
        return spent <= most

    def claim(self, steps: range) -> None:
        """Count these very steps, and raise if another process has counted one."""
        if not self.begin_step(most=steps.start, least=steps.start, steps=len(steps)):
            raise UsageError(
                f"another process has taken step {steps.start + 1} of this run, and each step is "
                "paid for once. Resume from the newest checkpoint, in one process."
            )

    def give_back(self, steps: range) -> None:
        """Uncount steps that this process has claimed and not begun, unless another has gone on."""
        with self._locked() as count:
            if count.steps == steps.stop:
                self.write(count.model_copy(update={"steps": steps.start}))

    @contextmanager
    def _locked(self) -> Iterator[Count]:
        with writing(self.path, self.key):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.stem}.lock")):
                yield self.read() or Count(steps=0)


def block_from(step: int, planned: int) -> range:
    """Choose the steps to claim at once, which spares the others a wait for the disk."""
    return range(step, max(step + 1, min(planned, step + planned // _BLOCKS)))
