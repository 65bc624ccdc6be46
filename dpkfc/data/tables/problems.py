"""Collect the faults of a file, so that one launch reports them all."""

from dataclasses import dataclass, field

from dpkfc.errors import UsageError

_SHOWN = 20


@dataclass
class Problems:
    """The first row and the count of each distinct fault in `source`."""

    source: object
    found: dict[str, list[int]] = field(default_factory=dict)

    def add(self, row: int, problem: str, count: int = 1) -> None:
        """Note a fault. `row` is numbered as an editor shows it."""
        self.found.setdefault(problem, [int(row), 0])[1] += int(count)

    @property
    def is_full(self) -> bool:
        """Whether there are so many that reading on would not help."""
        return len(self.found) > 10 * _SHOWN

    def error(self) -> UsageError:
        """Make the error that lists them."""
        faults = sorted((row, count, problem) for problem, (row, count) in self.found.items())
        lines = [
            f"{self.source}, row {row}: {problem}." + f" It occurs in {count:,} rows." * (count > 1)
            for row, count, problem in faults[:_SHOWN]
        ]
        return UsageError("\n".join(lines + ["There are more faults."] * (len(faults) > _SHOWN)))

    def check(self) -> None:
        """Raise if there are any."""
        if self.found:
            raise self.error()
