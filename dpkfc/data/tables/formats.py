"""Name the format of a number or a date, and write one in it."""

import datetime
import math
import re

import numpy as np
from pyarrow import compute

from dpkfc.data.spelling import EPOCH
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells

NUMBER = re.compile(r"0([.,]0{1,12})?")
DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%d %B %Y"),
)


def formats_of(cells: Cells) -> list[str]:
    """Give each distinct text its format, or none if it is no number and no date."""
    shapes = compute.replace_substring_regex(cells.texts, r"^[\s+-]*\d*|\s+$", "")
    shapes = compute.replace_substring_regex(shapes, r"\d", "0").to_pylist()
    is_number = ~np.isnan(cells.numbers) & ~cells.missing
    found = [
        f"0{x[:13]}" if is_it and NUMBER.fullmatch(f"0{x[:13]}") else ""
        for x, is_it in zip(shapes, is_number, strict=True)
    ]
    for place, dressed in cells.dressed.items():
        found[place] = f"{0:.{next((n for n in range(2) if dressed.value * 10**n % 1 == 0), 2)}f}"
    days = cells.dates()
    for place in np.flatnonzero(~np.isnan(days)).tolist():
        date, text = _date(days[place]), _unpadded(cells.text(place))
        found[place] = next((x for x in DATES if text.startswith(_unpadded(f"{date:{x}}"))), "")
    return found


def usual_format(low: float, high: float) -> str:
    """Choose the format that shows three digits of a range, for want of a better one."""
    places = min(12, max(0, 2 - math.floor(math.log10(high - low))))
    return f"{0:.{places}f}"


def written(values: Array, form: str) -> list[str]:
    """Write numbers, or days since 1970, in a format."""
    if not NUMBER.fullmatch(form):
        return [f"{_date(day):{form}}" for day in values]
    places = len(form[2:])
    texts = (f"{x:.{places}f}" for x in values.round(places) + 0.0)
    return [text.replace(".", form[1:2]) for text in texts]


def _date(day: float) -> datetime.date:
    return EPOCH + datetime.timedelta(round(day))


def _unpadded(text: str) -> str:
    return re.sub(r"\b0", "", text.strip().lower())
