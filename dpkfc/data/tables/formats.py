"""Name the format of a number or a date, and write one in it."""

import datetime
import math
import re

import numpy as np
from pyarrow import compute

from dpkfc.data.spelling import EPOCH
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells

_UNIT = r" ?[^\s\d.,=+\-@('][^\s\d]{0,9}\d?"
# A format of two parts -> how many of the second make one of the first, and how they are written.
_COMPOUNDS = {"00:00": (60, "{:02}:{:02}"), "0+0": (7, "{}+{}"), "0'0\"": (12, "{}'{}\"")}
# As a spreadsheet has them: 0, 0.00, $#,##0.00 or 0.0 kg. And #.0 is a whole number, as in 41.0.
NUMBER = re.compile(
    "|".join([rf"([$€£]?)(#,##)?[0#]([.,]0{{1,12}})?({_UNIT})?", *map(re.escape, _COMPOUNDS)])
)
_DRESSED = re.compile(rf"\s*-?([$€£]?)-?\d+(,\d{{3}}(?=[.,]\d))*([.,]\d{{1,12}})?({_UNIT})?\s*")
DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%d %B %Y"),
    *("%Y-%m", "%m/%Y", "%b-%y", "%b %Y", "%B %Y"),
)


def formats_of(cells: Cells) -> list[str]:
    """Give each distinct text its format, or none if it is no number and no date."""
    shapes = compute.replace_substring_regex(cells.texts, r"^[\s+-]*\d*|\s+$", "")
    shapes = compute.replace_substring_regex(shapes, r"\d", "0").to_pylist()
    is_number = ~np.isnan(cells.numbers) & ~cells.missing
    found = [
        f"0{x[:13]}" if is_it and re.fullmatch(r"([.,]0+)?", x) else ""
        for x, is_it in zip(shapes, is_number, strict=True)
    ]
    for place in np.flatnonzero(cells.match(r"\d[.,]0+\s*$") & (cells.numbers % 1 == 0)).tolist():
        found[place] = found[place].replace("0", "#", 1)
    for place, dressed in cells.dressed.items():
        found[place] = _dressed_format(cells.text(place), dressed.value, bool(dressed.unit))
    days = cells.dates()
    for place in np.flatnonzero(~np.isnan(days)).tolist():
        date, text = _date(days[place]), _unpadded(cells.text(place))
        found[place] = next((x for x in DATES if text.startswith(_unpadded(f"{date:{x}}"))), "")
    return found


def _dressed_format(text: str, value: float, has_unit: bool) -> str:
    if (shape := re.sub(r"\d+", "0", text.strip()).replace("0:0", "00:00")) in _COMPOUNDS:
        return shape
    places = next((n for n in range(2) if value * 10**n % 1 == 0), 2)
    if not (has_unit and (found := _DRESSED.fullmatch(text))):
        return f"{0:.{places}f}"
    money, groups, decimals, unit = found.groups("")
    if money and not places and re.fullmatch(r",\d{3}", decimals):  # $1,956
        groups, decimals = decimals, ""
    return f"{money}{'#,##' * bool(groups)}0{re.sub('[1-9]', '0', decimals)}{unit}"


def usual_format(low: float, high: float) -> str:
    """Choose the format that shows three digits of a range, for want of a better one."""
    places = min(12, max(0, 2 - math.floor(math.log10(high - low))))
    return f"{0:.{places}f}"


def has_decimal_comma(form: str) -> bool:
    """Whether a format writes a half as 0,5."""
    return "0,0" in form or "#,0" in form


def steps_in_one(form: str) -> int:
    """Count the steps that a format can show from one whole number, or one day, to the next."""
    if form in _COMPOUNDS:
        return _COMPOUNDS[form][0]
    found = None if form.startswith(("#.", "#,0")) else NUMBER.fullmatch(form)
    return int(10 ** len((found[3] or "")[1:])) if found else 1


def written(values: Array, form: str) -> list[str]:
    """Write numbers, or days since 1970, in a format."""
    if not (found := NUMBER.fullmatch(form)):
        return [f"{_date(day):{form}}" for day in values]
    if form in _COMPOUNDS:
        parts, template = _COMPOUNDS[form]
        last = 24 * 60 - 1 if parts == 60 else math.inf
        return [template.format(*divmod(min(round(parts * x), last), parts)) for x in values]
    money, groups, decimals, unit = found.groups("")
    places, grouping = len(decimals[1:]), "," * bool(groups)
    texts = (f"{x:{grouping}.{places}f}" for x in values.round(places) + 0.0)
    return [money + text.replace(".", decimals[:1]) + unit for text in texts]


def _date(day: float) -> datetime.date:
    return EPOCH + datetime.timedelta(round(day))


def _unpadded(text: str) -> str:
    return re.sub(r"\b0", "", text.strip().lower())
