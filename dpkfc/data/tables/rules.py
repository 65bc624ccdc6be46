"""Rules that every synthetic row obeys, such as "discharged >= admitted".

A rule is parsed and never run. As in SQL, it is true, false or unknown, and only false breaks it.
"""

import ast
import functools
import itertools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dpkfc.data.source import Source
from dpkfc.data.spelling import column_name, quote
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.rows import Chunk
from dpkfc.errors import UsageError

UNKNOWN = 0.5  # between false and true, so that "and" is a minimum and "or" a maximum
_LONGEST = 500  # letters
_ARITHMETIC = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide}
_ORDERS = {ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal}
_HELP = (
    "Write it as in \"discharged >= admitted\", \"if sex == 'M' then pregnant == 'no'\" or "
    "\"if ward in ['a', 'b'] then died is missing\"."
)


class _Values(NamedTuple):
    """Each row's number or day, or NaN, and its word, which is empty if it has none."""

    numbers: Array
    words: Array


@dataclass(frozen=True)
class Rule:
    """A rule, as its user has typed it."""

    text: str

    @functools.cached_property
    def _tree(self) -> ast.expr:
        plain = re.sub(r"(?i)^\s*if\b(.*)\bthen\b(.*)", r"not (\1) or (\2)", self.text)
        plain = re.sub(r"""('[^']*'|"[^"]*")|(?<![<>!=])=(?!=)""", lambda x: x[1] or "==", plain)
        if len(plain) > _LONGEST:
            raise UsageError(f"a rule may have {_LONGEST} letters. Split {quote(self.text)}.")
        try:
            return ast.parse(plain.strip(), mode="eval").body
        except (SyntaxError, ValueError):
            raise self._unreadable() from None

    @property
    def defined(self) -> str | None:
        """The column that the rule computes from others, as in "stay == discharged - admitted"."""
        match self._tree:
            case ast.Compare(ast.Name(name), [ast.Eq()], [ast.BinOp()]):
                return column_name(name)
        return None

    def definition(self, rows: Chunk) -> Array:
        """Compute the column that is `defined`."""
        assert isinstance(self._tree, ast.Compare)
        return self._values(self._tree.comparators[0], rows).numbers

    def truths(self, rows: Chunk) -> Array:
        """Give each row 1, 0 or `UNKNOWN`."""
        return np.broadcast_to(self._truths(self._tree, rows), len(rows.rows))

    def _truths(self, node: ast.expr, rows: Chunk) -> Any:
        match node:
            case ast.BoolOp(operator, parts):
                join = np.minimum if isinstance(operator, ast.And) else np.maximum
                return functools.reduce(join, (self._truths(x, rows) for x in parts))
            case ast.UnaryOp(ast.Not(), part):
                return 1 - self._truths(part, rows)
            case ast.Compare(
                ast.Name(name), [ast.Is() | ast.IsNot() as test], [ast.Name("missing")]
            ):
                cells = self._column(name, rows)
                return (cells.missing[cells.codes] == isinstance(test, ast.Is)) * 1.0
            case ast.Compare(left, [ast.In() | ast.NotIn() as test], [ast.List(x) | ast.Tuple(x)]):
                equals = (self._compared(left, ast.Eq(), each, rows) for each in x)
                found = functools.reduce(np.maximum, equals, np.zeros(1))
                return found if isinstance(test, ast.In) else 1 - found
            case ast.Compare(left, tests, others):
                pairs = zip(itertools.pairwise([left, *others]), tests, strict=True)
                each = (self._compared(a, test, b, rows) for (a, b), test in pairs)
                return functools.reduce(np.minimum, each)
        raise self._unreadable()

    def _compared(self, left: ast.expr, test: ast.cmpop, right: ast.expr, rows: Chunk) -> Array:
        a, b = self._values(left, rows), self._values(right, rows)
        are_numbers = ~np.isnan(difference := (a.numbers - b.numbers).round(6))
        if type(test) in _ORDERS:
            return np.where(are_numbers, _ORDERS[type(test)](difference, 0), UNKNOWN)
        if not isinstance(test, ast.Eq | ast.NotEq):
            raise self._unreadable()
        is_equal = np.where(are_numbers, difference == 0, a.words == b.words)
        is_known = are_numbers | ((a.words != "") & (b.words != ""))
        return np.where(is_known, is_equal == isinstance(test, ast.Eq), UNKNOWN)

    def _values(self, node: ast.expr, rows: Chunk) -> _Values:
        match node:
            case ast.Name(name):
                return _values_of(self._column(name, rows))
            case ast.Constant(str() | int() | float() as value):
                source = Source(missing=(), decimal="point", day_first=rows.source.day_first)
                return _values_of(Cells(pa.array([str(value)]), source))
            case ast.UnaryOp(ast.USub(), part):
                return _Values(-self._values(part, rows).numbers, np.array([""]))
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                numbers = (self._values(x, rows).numbers for x in (left, right))
                with np.errstate(all="ignore"):
                    found = _ARITHMETIC[type(operator)](*numbers)
                return _Values(np.where(np.isfinite(found), found, np.nan), np.array([""]))
        raise self._unreadable()

    def _column(self, name: str, rows: Chunk) -> Cells:
        if (own := rows.name_of(name)) not in rows.columns:
            raise UsageError(
                f"the rule {quote(self.text)} names {name}, which is no column. Use a column's "
                f"plain name, such as {next(iter(rows.columns))}, and put a value in quotes."
            )
        return rows[own]

    def _unreadable(self) -> UsageError:
        return UsageError(f"the rule {quote(self.text)} cannot be read. {_HELP}")


def _values_of(cells: Cells) -> _Values:
    numbers = np.where(np.isnan(days := cells.dates()), cells.quantities, days)
    numbers[cells.missing] = np.nan
    return _Values(numbers[cells.codes], np.array(cells.words, object)[cells.codes])


def require_plausible(rule: Rule, rows: Chunk) -> None:
    """Raise unless a rule fits real rows. This reads them without noise, and only to refuse."""
    truths = rule.truths(rows)
    if (truths == UNKNOWN).all():
        raise UsageError(
            f"the rule {quote(rule.text)} decides no row, since only numbers and dates have an "
            "order. Check its columns."
        )
    if (broken := (truths == 0).mean()) > 0.25:
        raise UsageError(
            f"{broken:.0%} of the real rows break the rule {quote(rule.text)}, such as row "
            f"{rows.rows[truths.argmin()]}. Check its direction, and how its values are spelled."
        )
