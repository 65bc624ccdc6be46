"""Numbers that may be codes, such as 007 and 250.10, whose zeros are part of their spelling."""

import re

import numpy as np

from dpkfc.data.holdout import Keys
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells, hashes

_CODE_NAME = re.compile(
    r"(?:^|_)(?:id|code|type|dx|diag|diagnosis|icd\d*|drg|cpt|zip|postcode)(?:_?\d+)?$"
)
_MEASURE_NAME = re.compile(r"(?:^|_)(?:age|days|months|years?|time|count|n|num|score|since)(?:_|$)")
_PADDED, _TRAILING = r"^\s*0\d+(?:\.\d+)?\s*$", r"^\s*\d+\.\d*[1-9]0+\s*$"


def names_measure(name: str) -> bool:
    """Whether a column's name says that it holds a quantity."""
    return bool(_MEASURE_NAME.search(name))


def names_codes(name: str) -> bool:
    """Whether a column's name says that it holds codes."""
    return bool(_CODE_NAME.search(name)) and not names_measure(name)


def padded(cells: Cells) -> Array:
    """Mark each distinct text that is a number with leading zeros."""
    return cells.match(_PADDED) & ~cells.missing


def spelled_out(name: str, cells: Cells) -> Array:
    """Mark each distinct text whose zeros tell it from other codes of the same value."""
    if not names_codes(name):
        return padded(cells)
    return cells.match(f"{_PADDED}|{_TRAILING}") & ~cells.missing


def code_keys(name: str, cells: Cells) -> Keys:
    """Hash each distinct text by its meaning, but those that are spelled out by their word."""
    keys, places = cells.meanings.copy(), np.flatnonzero(spelled_out(name, cells))
    keys[places] = hashes(cells.words_at(places))
    return keys
