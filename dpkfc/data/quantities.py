"""Numbers and dates that are not written plainly, such as $5, 72 kg, 80+, 13:45 or Mar-20."""

import datetime
from collections.abc import Callable
from typing import NamedTuple

import regex

from dpkfc.data.spelling import EPOCH, MONTH, fold, number
from dpkfc.errors import UsageError

_MONEY = r"\p{Sc}|usd|eur|gbp|chf"
# Other letters after a number are more often part of a code, as in 3a or 10th.
_UNITS = (
    r"%|°[cf]?|[kmμ]?g|mcg|lbs?|oz|[kcm]?m|in|ft|[mdμ]?l|mmhg|bpm|iu|m?s|secs?|mins?|h|hrs?|hours?"
    r"|days?|weeks?|months?|y|yrs?|years?|(?:[a-zμ]+|[x\u00d7*] ?10[\^e*]?\d+)/[a-zμ]+\d?"
)
_SAME_UNITS = {"y": "year", "yr": "year", "h": "hour", "hr": "hour", "usd": "$", "eur": "€"}
_DRESSED = regex.compile(
    rf"(?P<bound>[<>≤≥~]=?)? ?(?P<owed>\()?(?P<sign>[+-])?(?P<unit>{_MONEY})? ?"
    rf"(?P<number>-?\d[\d.,' ]*?)(?P<bound>\+)? ?(?P<unit>{_MONEY}|{_UNITS})?"
    r"(?(owed)\)|(?P<sign>-)?)"
)
_PRESSURE = regex.compile(r"(\d{2,3}) ?/ ?(\d{2,3})(?: ?mmhg)?")
# Two parts, and how many of the second make one of the first.
_COMPOUNDS = {
    "week": (regex.compile(r"([1-4]\d) ?\+ ?([0-6])"), 7),
    "hour": (regex.compile(r"(\d+) ?h(?:rs?)? ?(\d\d?) ?m(?:ins?)?"), 60),
    "ft": (regex.compile(r"([1-7]) ?(?:'|ft) ?(\d\d?) ?(?:\"|''|in)?"), 12),
}
_GRADE = regex.compile(r"[1-5]-")  # a muscle's strength, as often as a small debt
_TIME = regex.compile(r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?")
_DURATION = regex.compile(r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(?:\.\d+)?")
# What Arrow lets through to `quantity` and to `month`.
QUANTITY_LIKE = r"(?i)^[\s(<>≤≥~=+\-−\p{Sc}]*(usd|eur|gbp|chf)?\s*-?\d.{0,30}$"  # noqa: RUF001
MONTH_LIKE = rf"(?i)^\s*({MONTH}[-/ ,]+\d\d(\d\d)?|(19|20)\d\d[-/]\d\d|\d\d?/(19|20)\d\d)\s*$"
SHORT_YEAR = rf"(?i)^\s*(\d\d?/\d\d?|(\d\d?[-/ ])?{MONTH},?)[-/ ]\d\d(\s*$|[t, ] *\d\d?:)"


class Quantity(NamedTuple):
    """A number in its own `unit`. One that `is_bound`, such as <3, may also be a class's name."""

    value: float
    unit: str = ""
    is_bound: bool = False


def quantity(cell: str, read: Callable[[str], float]) -> Quantity | None:
    """Read a cell that is no plain number, where `read` reads those that are.

    A blood pressure counts as its first number, a time of day as hours, and a duration as days.
    """
    text = fold(cell)
    if found := _DRESSED.fullmatch(text):
        unit, digits = found["unit"] or "", found["number"]
        # Dollars and pounds have commas between their thousands.
        is_grouped = unit in ("$", "£") and regex.fullmatch(r"[1-9]\d{0,2},\d{3}", digits)
        value = number(digits, "point") if is_grouped else read(digits)
        sign = -1 if found["owed"] or found["sign"] == "-" else 1
        is_flag = cell.rstrip().endswith(("H", "L")) and len(unit) == 1  # a lab's high or low
        is_bound = bool(found["bound"] or _GRADE.fullmatch(text))
        unit = "" if is_flag else unit.removesuffix("s") or unit
        return Quantity(sign * value, _SAME_UNITS.get(unit, unit), is_bound)
    for unit, (form, parts) in _COMPOUNDS.items():
        if found := form.fullmatch(text):
            return Quantity(int(found[1]) + int(found[2]) / parts, unit)
    if (found := _PRESSURE.fullmatch(text)) and int(found[1]) > int(found[2]):
        return Quantity(float(found[1]))
    if _DURATION.fullmatch(text):
        import pandas as pd

        return Quantity(pd.Timedelta(text) / pd.Timedelta(days=1), "day")
    if _TIME.fullmatch(text) and (time := _parsed(text)):
        return Quantity(time.hour + time.minute / 60 + time.second / 3600)
    return None


def month(cell: str) -> float:
    """Read a month of a year as the days from 1970 to its middle."""
    text = regex.sub(r"(?<=[a-z.,][-/ ]+)(\d\d)$", r"20\1", fold(cell))  # or 20 would be its day
    if not (found := _parsed(text)):
        raise UsageError(f"{cell} is no month")
    return float((found.date() - EPOCH).days)


def _parsed(text: str) -> datetime.datetime | None:
    from dateutil import parser

    try:
        return parser.parse(text, default=datetime.datetime(2000, 1, 15))
    except ValueError:
        return None
