"""The run folder. Its files are the record of a run, and only the lock's holder writes them."""

import contextlib
import json
import math
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout
from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt

from dpkfc import migrations
from dpkfc.errors import UsageError
from dpkfc.escape import plain
from dpkfc.files import NewerFormatError, read_versioned, write_json, write_text, writing
from dpkfc.privacy.ledger.journal import Count, Journal

RESULT_VERSION = 1
JOURNAL = "ledger.json"
SUPERSEDED = "_superseded"
FINISHED = ("complete", "complete_with_lost_steps")
_LOCKS = ".locks"
_COMMAND = "# dpkfc "


class RunBusyError(UsageError):
    """Another process holds the run."""


class _Result(BaseModel, strict=True):
    """The keys that readers rely on."""

    status: Literal["running", "complete", "complete_with_lost_steps", "failed"]
    settings: dict[str, Any]
    data_fingerprint: str
    steps: NonNegativeInt
    steps_planned: int | None
    steps_lost: NonNegativeInt
    epsilon: NonNegativeFloat | None
    delta: float | None
    accountant: str | None
    noise_multiplier: float | None
    secure_noise: bool
    test_accuracy: float | None
    validation_accuracy: float | None
    seconds: float
    error: str | None


def timestamp() -> str:
    """Format the present UTC time for use in a file name that sorts by age."""
    return datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")


def require_writable(folder: Path) -> None:
    """Raise a UsageError unless the folder can be written, or created.

    It checks the nearest folder that exists, so that a refused command leaves nothing behind.
    """
    with writing(folder):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()


def finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace infinite and NaN values by None, since JSON has neither."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes one run's result, metrics, log and ledger."""

    path: Path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run's lock inside this block, or raise a RunBusyError if another process does.

        The operating system frees the lock however the process ends. It can be nested.
        """
        with writing(self.path):
            self._lock_path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._lock_path, is_singleton=True)
            try:
                lock.acquire(timeout=3)  # outlasts another process's is_busy()
            except Timeout:
                raise RunBusyError(
                    f"{self.path} is being written by another process. Wait for it, or choose "
                    "another name or seed."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def is_busy(self) -> bool:
        """Tell whether a process holds the run's lock."""
        if not self._lock_path.exists():
            return False
        try:
            if sys.platform == "win32":
                with FileLock(self._lock_path, blocking=False):
                    return False
            # A shared lock, which needs no right to write there, as a colleague may have none.
            import fcntl

            with self._lock_path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, Timeout):
            return True
        except FileNotFoundError:  # its holder has just let go of it
            pass
        return False

    def create(self) -> None:
        """Create the folder, unless it exists."""
        with writing(self.path):
            self.path.mkdir(exist_ok=True)

    def set_aside(self) -> Path | None:
        """Move the folder into `_superseded`, and return its new path, or None if it is absent."""
        if not self.path.exists():
            return None
        target = self.path.parent / SUPERSEDED / f"{self.path.name}-{timestamp()}"
        with writing(target):
            target.parent.mkdir(exist_ok=True)
            return self.path.rename(target)

    def result(self) -> dict[str, Any] | None:
        """Read and check `result.json`, or return None if there is none."""
        path = self.path / "result.json"
        return read_versioned(path, RESULT_VERSION, _Result) if path.exists() else None

    def write_result(self, result: Mapping[str, Any]) -> None:
        """Replace `result.json`."""
        write_json(self.path / "result.json", {"format_version": RESULT_VERSION} | finite(result))

    def metrics(self) -> list[dict[str, Any]]:
        """Read the rows of `metrics.jsonl`, of which there are none if it is missing."""
        path = self.path / "metrics.jsonl"
        if not path.exists():
            return []
        rows, number = [], 0
        try:
            for number, line in enumerate(path.read_bytes().splitlines(), 1):  # noqa: B007
                rows += [json.loads(line)] if line.strip() else []
        except (OSError, ValueError) as error:
            reason = getattr(error, "msg", error)
            raise UsageError(f"{path} cannot be read at line {number} ({reason}).") from None
        return rows

    def write_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Replace `metrics.jsonl` by these rows."""
        write_text(
            self.path / "metrics.jsonl", "".join(json.dumps(finite(row)) + "\n" for row in rows)
        )

    def add_round(self, row: Mapping[str, Any]) -> None:
        """Append a row to `rounds.jsonl`."""
        path = self.path / "rounds.jsonl"
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(row)) + "\n")

    def command(self) -> list[str]:
        """Read the arguments of the command that made the run, if they are on record."""
        try:
            line = (self.path / "config.yaml").read_text("utf-8").partition("\n")[0]
            return shlex.split(line.removeprefix(_COMMAND)) if line.startswith(_COMMAND) else []
        except (OSError, ValueError):
            return []

    def config(self) -> dict[str, Any]:
        """Read the config that the run has saved."""
        path = self.path / "config.yaml"
        try:
            return migrations.config(yaml.safe_load(path.read_bytes()), path)
        except NewerFormatError:
            raise
        except (OSError, yaml.YAMLError, TypeError, ValueError):
            raise UsageError(f"{path} is missing or damaged. Restore it.") from None

    def write_config(self, values: Mapping[str, Any], command: Sequence[str]) -> None:
        """Replace `config.yaml`, whose first line gives the command."""
        comment = f"{_COMMAND}{plain(shlex.join(command))}\n" if command else ""
        tree = {"format_version": migrations.CONFIG_VERSION, **values}
        text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", comment + text)

    def log(self, text: str) -> None:
        """Append a line to `run.log`, with the UTC time."""
        path = self.path / "run.log"
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {text}\n")

    def started_at(self) -> float:
        """Read the time of the first line of `run.log`, in seconds since 1970, or else 0."""
        try:
            stamp = (self.path / "run.log").read_text("utf-8")[:19]
            return datetime.fromisoformat(stamp).replace(tzinfo=UTC).timestamp()
        except (OSError, ValueError):
            return 0

    def charged(self) -> Count | None:
        """Read what a release run has begun, or None if it has no journal."""
        try:
            return Journal(self.path / JOURNAL).read()
        except NewerFormatError:
            raise
        except UsageError:
            raise self.lost(JOURNAL) from None

    def reservation(self) -> str | None:
        """Read the id of a release run's entry in its data set's account, or None."""
        return count.reservation if (count := self.charged()) else None

    def charge(self, steps: int, reservation: str | None, discovered: bool = False) -> None:
        """Record how many steps a release run has begun, and its reservation."""
        count = Count(steps=steps, reservation=reservation, discovered=discovered)
        Journal(self.path / JOURNAL).write(count)

    def lost(self, name: str) -> UsageError:
        """Make the error for a release run that cannot go on without this file."""
        return UsageError(
            f"{self.path} is a release run that has lost its {name}, which is missing or damaged, "
            "so it cannot go on. Restore the file, or add rerun=true to start anew; the old run's "
            "whole budget then stays spent."
        )

    @property
    def _lock_path(self) -> Path:
        """Outside the folder, so that it still holds while the folder is set aside."""
        return self.path.parent / _LOCKS / self.path.name
