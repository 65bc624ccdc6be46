"""Notice a column that tells people apart, though nobody has said that it does."""

import re
from collections.abc import Sequence

import numpy as np

from dpkfc.data.holdout import Keys
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells

_ID = "id|ids|identifier|nbr|no|nr|num|number|key|index|uuid|guid"
_PERSON = "patient|subject|person|user|customer|client|participant|respondent|speaker|author|sender"
_HOLDER = "pat|pt|subj|usubj|member|student|employee|account|household|record|nhs"
# Such a heading holds ids if its column has at least so many values.
_HEADINGS = {
    3: re.compile(
        rf"(?:.*_)?(?:(?:{_PERSON}|{_HOLDER})s?(?:_.*_|_?)(?:{_ID}|code|name)|mrn|ssn|pseudonym"
        r"|e_?mail|(?:sur|last_?|first_?|family_?|full_?|given_?|fore)name)"
    ),
    8: re.compile(rf"{_PERSON}|[epu]?id|identifier"),
    30: re.compile(rf"(?:.*_)?(?:{_ID})|id_.*|name|chart|case|phone|(?!pt$){_HOLDER}"),
}
_CERTAIN, _LIKELY, _POSSIBLE = _HEADINGS
_ID_LIKE = re.compile(r"(?:\D*\d){4}|.+@")  # P0042, 943 476 5919 or a@b.org
_NUMBERED = 500  # values, which are more than an age or a blood pressure has


def least_ids(name: str) -> int | None:
    """Say how many values make a column of this name one of ids, if any number does."""
    return next((least for least, form in _HEADINGS.items() if form.fullmatch(name)), None)


def names_people(name: str) -> bool:
    """Whether a column's name says that it tells people apart."""
    return least_ids(name) in (_CERTAIN, _LIKELY)


def has_repeated_ids(name: str, parts: Sequence[Cells], units: Keys | None = None) -> bool:
    """Whether a column holds ids that several rows have, or several of the rows' `units`.

    This reads the column without noise, and may only refuse a run.
    """
    head, least = parts[0], least_ids(name)
    numbers = head.quantities[~head.missing]
    if units is not None and not names_people(name):  # users share wards and doctors too
        return False
    is_measured = len(head.dressed) > len(numbers) / 2 and not least
    if not len(numbers) or is_measured or (numbers % 1 > 0).any():
        return False
    if np.isfinite(head.dates()).any():
        return False
    keys = np.concatenate([x.meanings[x.codes] for x in parts])
    keys = keys if units is None else np.unique(np.stack([keys, units]), axis=1)[0]
    counts = np.unique(keys[keys != 0], return_counts=True)[1]
    if len(counts) < (least or _POSSIBLE) or counts.max() == 1:
        return False
    if names_people(name):
        return True
    if not _is_flat(counts):
        return False
    if least or np.isnan(numbers).any():
        return bool(least) or _are_id_like(head.texts.filter(~head.missing).to_pylist()[:1000])
    is_numbered = len(numbers) > max(_NUMBERED, 0.95 * np.ptp(numbers))
    # Long numbers that are not round seldom repeat by chance.
    is_long = ((numbers >= 10**5).mean() > 0.98) & ((numbers % 10 > 0).mean() > 0.5)
    chance = len(keys) ** 2 / (np.ptp(numbers) + 1)
    return bool(
        is_numbered or (is_long and len(keys) - len(counts) > 3 + min(len(keys) / 4, chance))
    )


def may_name_people(name: str, found: Sequence[str], covered: float, is_varied: bool) -> bool:
    """Whether a column's common values may be people with many rows. This is post-processing.

    Args:
        found: the values that stand out of the noise.
        covered: their share of the rows, by the noisy counts.
        is_varied: whether the column clearly has many other values.
    """
    if least := least_ids(name):  # unless it has a few values in all, as a flag or a type has
        return len(found) >= min(least, 20) or covered < 0.8
    # A few values that cover all rows are classes, even if they are years or ranges of income.
    is_long = not all(x.isdecimal() and len(x) < 6 for x in found)  # unlike postal codes
    is_open = len(found) >= 20 or covered < 0.8
    return (is_varied and covered < 0.3) or (is_open and is_long and _are_id_like(found))


def objection_to_ids(what: str, name: str, *remedies: str) -> str:
    """Word the objection to ids that repeat."""
    return (
        f"{what} looks like ids, and some occur more than once. The guarantee would not protect a "
        f"person who has several rows. If it names people, set dataset.user={name}. If one row is "
        f"the unit all the same, set dataset.unit=row.{''.join(f' {x}' for x in remedies)}"
    )


def _is_flat(counts: Array) -> bool:
    """A category or a code has a few values that hold most rows, and ids have none."""
    shares = counts / counts.sum()
    is_even = np.exp(-(shares * np.log(shares)).sum()) > len(counts) / 2
    return bool(is_even or (len(counts) > 100 and shares[shares < 0.002].sum() > 0.6))


def _are_id_like(texts: Sequence[str]) -> bool:
    return sum(bool(_ID_LIKE.match(text)) for text in texts) > 0.9 * len(texts)
