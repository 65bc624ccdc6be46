"""The roles of a run's settings, and how to name what differs between runs."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

Settings: TypeAlias = Mapping[str, Any]

# Each name stands for a key and for all the keys under it.
# fast tests on fewer rows.
PROBLEM = ("dataset", "model", "text", "rgb", "validation", "public_share", "shots", "fast")
BUDGET = ("epsilon", "noise_multiplier")
ACCOUNTING = ("delta", "privacy")
_NOT_TEXT = re.compile(r"default|null|true|false|-?[0-9.]+")  # so such text is quoted


def only(settings: Settings, names: Collection[str]) -> dict[str, Any]:
    """Keep the keys under these names."""
    return {key: value for key, value in settings.items() if key.partition(".")[0] in names}


def without(settings: Settings, names: Collection[str]) -> dict[str, Any]:
    """Drop the keys under these names."""
    return {key: value for key, value in settings.items() if key.partition(".")[0] not in names}


def frozen(settings: Settings) -> str:
    """Make a key that is equal exactly when the settings are."""
    return json.dumps(settings, sort_keys=True)


def differing(several: Collection[Settings]) -> list[str]:
    """List the keys whose values are not the same in all."""
    keys = {key for settings in several for key in settings}
    return sorted(key for key in keys if len({shown(settings, key) for settings in several}) > 1)


def shown(settings: Settings, key: str) -> str:
    """A value as it is typed. A key is absent while at its neutral default."""
    if key not in settings:
        return "default"
    value = settings[key]
    if isinstance(value, str) and not _NOT_TEXT.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def labelled(name: str, settings: Settings, keys: Iterable[str]) -> str:
    """Follow a name with the values of some keys."""
    details = ", ".join(f"{key}={shown(settings, key)}" for key in keys)
    return f"{name} ({details})" if details else name
