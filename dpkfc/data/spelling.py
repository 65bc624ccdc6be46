"""One meaning for the many ways to write a cell. Each function sees one cell, and no other."""

import datetime
import functools
import hashlib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain
from typing import Literal, TypeAlias

import regex

from dpkfc.errors import UsageError

DecimalMark: TypeAlias = Literal["point", "comma"]
Word: TypeAlias = str | int | float | bool  # whatever the command line makes of it

MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-", "\\n")
# A word -> the others that mean the same. YAML turns no and off into false before we see them.
SYNONYMS = {
    "true": ("1", "yes", "on"),
    "false": ("0", "no", "off"),
    "1": ("true",),
    "0": ("false",),
}
# The two values of a column, each in its spellings. They count only where both values occur.
OPPOSITES = [
    (("yes", "y", "true", "t", "1"), ("no", "n", "false", "f", "0")),
    (("male", "m", "man"), ("female", "f", "woman")),
    (("positive", "pos"), ("negative", "neg")),
]
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# Three parts, and perhaps a time. Anything less, such as 12 or "may", is more likely no date.
DATE = (
    r"^\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[-/ ]{MONTH},?[-/ ]\d\d(?:\d\d)?|{MONTH} \d\d?,? \d{{4}})"
    r"(?:[t, ] *\d\d?:\d\d.*)?\s*$"
)
EPOCH = datetime.date(1970, 1, 1)
_SIGNS = {
    "+": " plus ",
    "-": " minus ",
    "%": " percent ",
    "#": " number ",
    "<": " below ",
    ">": " above ",
}
_WHOLE = re.compile(r"(-?\d+)(?:\.0+|,00?)")
_EXPONENT = re.compile(r"-?\d(?:\.\d+)?e\+\d\d")  # as numpy.savetxt writes labels
_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+)(?:{mark}\d*)?|{mark}\d+)"
_NUMBERS = {
    name: (re.compile(_NUMBER.format(mark=mark, group=group) + r"(?:e[+-]?\d+)?"), plain)
    for name, mark, group, plain in [
        ("point", r"\.", ",", str.maketrans("", "", ", '\u2019")),
        ("comma", ",", ".", str.maketrans(",", ".", ". '\u2019")),
    ]
}


def fold(cell: object) -> str:
    """Write a cell as text, without case, padding or typographic forms."""
    if isinstance(cell, list | dict | bytes):
        raise UsageError(f"{quote(cell)} is {type(cell).__name__} data, not a word or a number")
    if cell is None or cell != cell:
        return ""
    text = unicodedata.normalize("NFKC", str(cell)).casefold()
    return " ".join(text.replace("\u200b", "").replace("\u2212", "-").split())


def word(cell: object) -> str:
    """Normalise a label or a category: ' Yes.' is 'yes', and 1.0 is '1'."""
    text = fold(cell).removesuffix(".")
    if _EXPONENT.fullmatch(text):
        text = f"{Decimal(text):f}"
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


@functools.lru_cache(maxsize=2**16)
def column_name(heading: str) -> str:
    """Turn a heading into a name that can be typed as a key: 'Weight (kg)' is weight_kg."""
    letters = unicodedata.normalize("NFKD", heading.casefold())
    unaccented = re.sub(r"[\u0300-\u036f]", "", letters)
    name = regex.sub(r"[^\p{L}\p{N}\p{M}]+", "_", unaccented).strip("_")
    return f"column_{name}" if name[:1].isdigit() else name


def signed_name(heading: str) -> str:
    """Like `column_name`, but spell out the signs: 'CD4+' is cd4_plus."""
    return column_name(heading.translate(str.maketrans(_SIGNS)))


def column_names(headings: Iterable[str]) -> list[str]:
    """Name a file's columns. Those that would share a name keep their signs."""
    plain = {n: (x, column_name(x) or f"unnamed_{n}") for n, x in enumerate(headings, 1)}
    counts = Counter(name for _, name in plain.values())
    return [signed_name(x) if counts[name] > 1 else name for x, name in plain.values()]


def place_among(name: str, known: Mapping[str, int]) -> int:
    """Find a word among classes or categories, where Y is also yes. Return -1 if it is none."""
    alike = (other for other, synonyms in SYNONYMS.items() if name in synonyms)
    return next((known[x] for x in chain([name], alike, _spellings(name, known)) if x in known), -1)


def _spellings(name: str, known: Container[str]) -> Iterator[str]:
    """List the words that plainly mean the same as one, among these. The plainest comes first."""
    for pair in OPPOSITES:
        for own in (side for side in pair if name in side):
            if all(any(x in known for x in side) for side in pair):
                yield from (x for x in own if x in known)


def without_synonyms(names: Iterable[str]) -> list[str]:
    """Keep one spelling of each value, such as 1 where true is there too."""
    names = list(names)
    names = [x for x in names if not (x in ("true", "false") and SYNONYMS[x][0] in names)]
    return [x for x in names if next(_spellings(x, names), x) == x]


class AmbiguousError(UsageError):
    """A cell can be read in two ways."""


def day(cell: str, day_first: bool | None) -> float:
    """Read a date as days since 1970. With no order stated, 01/02/2020 is ambiguous."""
    match = re.match(DATE, cell.lower())
    numbers = match and re.match(r"(\d\d?)\D(\d\d?)\D", match[1])
    if numbers and day_first is not None and 12 < int(numbers[1 + day_first]) <= 31:
        raise AmbiguousError(
            f"some dates cannot have their {'day' if day_first else 'month'} first, such as "
            f"{quote(cell)}. If none has, set dataset.day_first={str(not day_first).lower()}"
        )
    readings = _days(match[1], day_first) if match else ()
    if len(readings) > 1:
        raise AmbiguousError(
            f"{quote(cell)} may have its day or its month first. Set dataset.day_first=true "
            "or false"
        )
    if not readings:
        raise UsageError(f"{quote(cell)} is no date. Mend it, or list it in dataset.missing")
    return float(readings[0])


@functools.lru_cache(maxsize=2**16)
def _days(text: str, day_first: bool | None) -> tuple[int, ...]:
    from dateutil import parser

    orders = [False, True] if day_first is None else [day_first]
    if text[:4].isdigit() or (day_first is None and re.match(r"\d+\.", text)):
        orders = [not text[:4].isdigit()]  # 2020-01-02 and 02.01.2020 have one usual order
    try:
        return tuple({(parser.parse(text, dayfirst=x).date() - EPOCH).days for x in orders})
    except ValueError:
        return ()


def date_of(days: float) -> str:
    """Write days since 1970 as an ISO date."""
    return str(EPOCH + datetime.timedelta(min(max(days, -719_162), 2_932_896)))


def number(cell: object, decimal: DecimalMark | None, *, suspect_points: bool = False) -> float:
    """Read a number.

    With no mark stated, 1,234 is ambiguous; with `suspect_points`, so is 1.234.
    """
    if isinstance(cell, int | float | Decimal):
        readings = [float(Decimal(cell))]  # a huge integer becomes inf, and does not raise
    else:
        text = fold(cell)
        marks = [decimal] if decimal else ["point", "comma"]
        forms = (_NUMBERS[mark] for mark in marks)
        readings = [float(text.translate(plain)) for form, plain in forms if form.fullmatch(text)]
        if len(set(readings)) == 2 and (suspect_points or "," in text):
            raise AmbiguousError(
                f"{quote(cell)} is {readings[0]:g} with dataset.decimal=point and "
                f"{readings[1]:g} with dataset.decimal=comma. Set one of them"
            )
    if not (readings and math.isfinite(readings[0])):
        stated = f" with dataset.decimal={decimal}" if decimal else ""
        raise UsageError(
            f"{quote(cell)} is no finite number{stated}. Mend it, or list it in dataset.missing"
        )
    return readings[0]


@functools.lru_cache(maxsize=2**16)
def bucket(text: str, buckets: int) -> int:
    """Hash a text to a bucket, alike in every process, unlike `hash`."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) % buckets


def quote(cell: object) -> str:
    """Show a cell in a message, cut short if it is long."""
    text = str(cell)
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def listing(items: Sequence[object], most: int = 5) -> str:
    """Join the first few items for a message."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest
