"""The role of each column of a table, as a user states it or as discovery finds it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, PositiveInt

from dpkfc import migrations
from dpkfc.data.spelling import Word, day, listing, word
from dpkfc.data.tables.columns import Buckets, Categories, Column, Range
from dpkfc.data.tables.formats import DATES, NUMBER
from dpkfc.data.types import Cost
from dpkfc.errors import UsageError
from dpkfc.options import validate

FILE = "roles.yaml"
_HEAD = """\
# The roles of this table's columns. Edit them, and use them again with dataset.roles=THIS_FILE.
# The ledger does not charge for them again, but each run's own epsilon includes their `cost`.
# Delete that key only for other people's data, or if all that is left is known without the data.
"""
_UNPROTECTED_HEAD = """\
# The roles of this table's columns, as a run without release=true found them. They can give rows
# away, so a release run refuses this file. Delete the line `unprotected` only if all that is left
# here is known without the data.
"""


class _Loader(yaml.BaseLoader):  # type: ignore[misc]
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML lets a second `ranges:` replace the first, which is then paid for again."""
        keys = Counter(str(key.value) for key, _ in node.value)
        if twice := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"it has {listing(twice)} twice. Join the two.")
        return super().construct_mapping(node, deep)


class Roles(BaseModel):
    """The keys of a roles file, which are also options of `dataset=csv`.

    Attributes:
        blanks: numbers that stand for a missing cell in a column with a range.
        quantiles: cut a range into parts with about as many rows each. Dates are days since 1970.
        other: columns in which a value that their role does not cover is no error.
        filled: columns in which hardly any cell is missing, so that a prediction marks one that is.
        formats: how a synthetic table writes numbers and dates. `blank` is its empty cell.
        empties: what a column's empty cells hold, if that is not `blank`.
        serial: ignored columns that number the records, as a synthetic table then does too.
        unprotected: they were found without secret noise, and nobody was charged for them.
        cost: what finding them has cost, which each run that uses them carries.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    classes: list[Word] | None = None
    ranges: dict[str, list[float]] = {}
    dates: dict[str, list[str]] = {}
    categories: dict[str, list[Word]] = {}
    buckets: dict[str, PositiveInt] = {}
    blanks: dict[str, list[float]] = {}
    quantiles: dict[str, list[float]] = {}
    formats: dict[str, str] = {}
    blank: str | None = None
    empties: dict[str, str] = {}
    serial: list[Word] = []
    other: list[Word] = []
    filled: list[Word] = []
    ignore: list[Word] = []
    unprotected: bool = False
    cost: list[Cost] = []

    @classmethod
    def read(cls, path: Path) -> "Roles":
        """Read a roles file. Every word in it stays text, so No is not false."""
        try:
            values = yaml.load(path.read_bytes(), _Loader) or {}
            return validate(cls, migrations.roles(values, path))
        except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise UsageError(f"dataset.roles={path} cannot be used: {reason}") from None

    def as_yaml(self) -> str:
        """Write a roles file, with a line for each column."""
        values = {"format_version": migrations.ROLES_VERSION}
        values |= self.model_dump(exclude_defaults=True, mode="json")
        options: Any = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None}
        return (_UNPROTECTED_HEAD if self.unprotected else _HEAD) + yaml.safe_dump(
            values, width=100, **options
        )

    @property
    def features(self) -> list[str]:
        """The columns that have a range, dates, categories or buckets."""
        return [*self.ranges, *self.dates, *self.categories, *self.buckets]

    def named(self, name_of: Callable[[Any], str]) -> "Roles":
        """Replace headings by the names of their columns."""
        names = Counter([*map(name_of, self.features), *{*map(name_of, self.ignore)}])
        if twice := [name for name, count in names.items() if count > 1]:
            raise UsageError(f"dataset gives {listing(twice)} more than one role. Keep one.")
        changes = {
            key: {name_of(k): x for k, x in value.items()}
            if isinstance(value, dict)
            else [*map(name_of, value)]
            for key, value in self
            if key not in ("classes", "unprotected", "blank", "cost")
        }
        return self.model_copy(update=changes)

    def without(self, columns: Sequence[Word]) -> "Roles":
        """Take the features of some columns away."""
        changes = {
            key: {name: x for name, x in roles.items() if name not in columns}
            for key, roles in self
            if isinstance(roles, dict)
        }
        return self.model_copy(update=changes)

    def over(self, earlier: "Roles") -> "Roles":
        """Add the earlier roles of the columns that have none here."""
        taken = {*self.features, *self.ignore}
        changes: dict[str, Any] = {"classes": self.classes or earlier.classes}
        for key in ("ranges", "dates", "categories", "buckets"):
            kept = {name: x for name, x in getattr(earlier, key).items() if name not in taken}
            changes[key] = kept | getattr(self, key)
        changes["blanks"] = earlier.blanks | self.blanks
        changes["quantiles"] = earlier.quantiles | self.quantiles
        changes["formats"] = earlier.formats | self.formats
        changes["blank"] = earlier.blank if self.blank is None else self.blank
        changes["ignore"] = [x for x in earlier.ignore if x not in taken] + self.ignore
        changes["empties"] = earlier.empties | self.empties
        for key in ("filled", "serial"):
            changes[key] = [x for x in getattr(earlier, key) if x not in taken] + getattr(self, key)
        return self.model_copy(
            update=changes | {"other": [*dict.fromkeys(earlier.other + self.other)]}
        )

    def columns(self, reach: float = 1.0) -> dict[str, Column]:
        """Check the roles, and sort them, so that their order changes no model."""
        for name, form in self.formats.items():
            if not (form in DATES if name in self.dates else NUMBER.fullmatch(form)):
                raise UsageError(
                    f"dataset.formats.{name} must be like 0 or 0.00 for a number, and for a date "
                    f"one of {', '.join(DATES)}."
                )
        found: dict[str, Column] = {name: Buckets(count) for name, count in self.buckets.items()}
        for name, ends in self.ranges.items():
            low, high = checked_ends(ends, f"ranges.{name}")
            blanks, quantiles = ((*x.get(name, ()),) for x in (self.blanks, self.quantiles))
            found[name] = Range(low, high, name in self.other, "range", blanks, quantiles, reach)
        for name, dates in self.dates.items():
            try:
                days = [day(date, None) for date in dates]
            except UsageError:
                raise UsageError(f"dataset.dates.{name} needs dates such as 2020-12-31.") from None
            quantiles = (*self.quantiles.get(name, ()),)
            first, last = checked_ends(days, f"dates.{name}")
            found[name] = Range(first, last, name in self.other, "dates", (), quantiles, reach)
        for name, stated in self.categories.items():
            if not stated or len({*map(word, stated)}) < len(stated):
                raise UsageError(
                    f"dataset.categories.{name} must list each category once, in any case."
                )
            found[name] = Categories(tuple(map(word, stated)), name in self.other)
        for name, column in found.items():
            if name in self.filled and not isinstance(column, Buckets):
                found[name] = replace(column, is_filled=True)
        return dict(sorted(found.items()))


def checked_ends(ends: list[float], key: str) -> tuple[float, float]:
    """Check the two ends of a range."""
    if len(ends) != 2 or not 0 < ends[1] - ends[0] < float("inf"):
        raise UsageError(f"dataset.{key} must be [LOW,HIGH], with LOW below HIGH.")
    return ends[0], ends[1]
