"""Read `key=value` arguments, with Hydra's grammar."""

import csv
import itertools
import os
import re
from collections.abc import Iterable
from types import NoneType
from typing import Any, TypeAlias

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException

from dpkfc.errors import UsageError
from dpkfc.experiment.config.hydra_keys import is_hydra_key, translated
from dpkfc.experiment.config.yaml_files import OPTIONAL_GROUPS
from dpkfc.files import expanded
from dpkfc.options import GROUPS

MOST_POINTS = 100_000
Axes: TypeAlias = dict[str, list[Any]]  # the values of each dotted key


def split(arguments: Iterable[str]) -> dict[str, str]:
    """Cut arguments at their first "=". As in Hydra, the last of a repeated key wins."""
    return {key: text for argument in arguments for key, text in _split(argument).items()}


def _split(argument: str) -> dict[str, str]:
    key, equals, text = argument.partition("=")
    key, plain = key.lstrip("+"), key.lstrip("+~")
    if not (plain and (equals or key != plain)):
        raise UsageError(f"'{argument}' is not of the form key=value. --help-all lists every key.")
    if is_hydra_key(plain):
        return {"~" * (key != plain) + k: x or "null" for k, x in translated(plain, text).items()}
    if (group := re.split(r"@|\.name$", plain)[0]) in GROUPS and group != plain:
        effect = "move the group" if "@" in key else "change a label and none of its settings"
        raise UsageError(f"{key} would {effect}. Use {group}={text}.")
    if key != plain and plain in GROUPS:
        if plain not in OPTIONAL_GROUPS:
            raise UsageError(f"every run has a {plain}. Choose another with {plain}=NAME.")
        return {plain: "null"}
    return {key: text if equals else "null"}


def parse(
    key: str, text: str, is_text: bool, may_sweep: bool = True, names: list[str] | None = None
) -> list[Any]:
    """Read the values of one key. Text stays text, so name=007 is no number.

    A comma separates values only if the command `may_sweep`, and the text is no file's name.
    `names` are a group's options, which glob() chooses from.
    """
    is_one = "," not in text or not may_sweep or os.path.exists(expanded(text))  # noqa: PTH110
    is_pattern = names is not None and re.match(r"(glob|choice|sort|shuffle)\(", text)
    if is_text and is_one and not is_pattern and text != "null" and not text.startswith(("'", '"')):
        return [text]
    try:
        # Under another key, since any heading may be part of ours.
        override = OverridesParser.create().parse_override(f"key={text}")
        if isinstance(pattern := override.value(), Glob):
            return _matching(key, text, pattern, names)
        if override.is_interval_sweep():
            raise UsageError(f"{key}={text} has no list of values. task=tune searches a range.")
        found: Iterable[Any] = (
            override.sweep_iterator() if override.is_sweep_override() else [override.value()]
        )
        values = list(itertools.islice(found, MOST_POINTS + 1))
    except UsageError:
        raise
    except (HydraException, ValueError):
        if key.startswith("dataset.") and (words := re.fullmatch(r"\[([^][]*)\]", text)):
            # Hydra's grammar has no place for words such as <=50K or größer.
            return [next(csv.reader([words[1]], quotechar="'", skipinitialspace=True))]
        raise UsageError(
            f"cannot read '{key}={text}'. Write a value, a list like 1,2,3 or range(5), or text in "
            f"""quotes, as in "{key}='a b'"."""
        ) from None
    return [_plain(value, key, is_text) for value in values]


def _matching(key: str, text: str, pattern: Glob, names: list[str] | None) -> list[Any]:
    if names is None:
        raise UsageError(f"glob() chooses among a group's files, and {key} is no group")
    if not (matches := pattern.filter(names)):
        raise UsageError(f"{key}={text} matches nothing. Choose from {', '.join(names)}.")
    return matches


def _plain(value: Any, key: str, is_text: bool) -> Any:
    value = Override._convert_value(value)
    if isinstance(value, float):
        value = float(f"{value:.15g}")  # range(0.1,0.5,0.1) yields 0.30000000000000004
    if isinstance(value, list) and key in (*GROUPS, "seed", "epsilon"):
        raise UsageError(
            f"{key} takes one value. To sweep, write a,b without brackets, and add -m."
        )
    return str(value) if is_text and not isinstance(value, list | NoneType) else value
