"""Bring what earlier versions have stored into today's form. No other module knows their ways."""

import contextlib
import importlib
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dpkfc.files import NewerFormatError, require_known_version

STATE_VERSION = 1
CONFIG_VERSION = ROLES_VERSION = SALT_VERSION = 2
SKETCH_LENGTH = 1024  # an account of version 1 has no hashes but sketches of at most so many
_MOVED = {"own.columns": "tables.columns", "text.words": "texts.words"}
_MOVED |= {"text.tokens": "texts.tokens"}
BY_POSITION = (
    "was made by an earlier dpkfc, which held rows out by their position in the file. Deleting one "
    "row then moves others into training, so its epsilon does not hold for the file"
)


def config(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Read the keys of a run's config.yaml.

    In version 1, a number for `lr` turned the open damping off, and one for `clip` the open loss.
    """
    kept = _without_version(values, path, CONFIG_VERSION)
    if values.get("format_version", 1) > 1 or not {"kfac", "dataset", "model"} <= kept.keys():
        return kept
    dataset, kfac = kept["dataset"], kept["kfac"]
    has_users = dataset.get("user") or dataset.get("name") in ("qmnist", "flair", "docvqa")
    if kept.get("lr", "auto") != "auto" and kfac.get("trace_damping") is None and not has_users:
        kept["kfac"] = kfac | {"trace_damping": 0.0}
    if kept.get("clip", "auto") != "auto" and kept["model"].get("name") == "logreg":
        kept["loss"] = kept.get("loss") or "plain"
    return kept


def roles(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Read the keys of a roles file.

    In version 1, one that a release had discovered did not hold its cost. Its run's lineage does.
    """
    kept = _without_version(values, path, ROLES_VERSION)
    if int(values.get("format_version", 1)) > 1 or b"stays charged" not in path.read_bytes():
        return kept
    try:
        readings = json.loads(path.with_name("lineage.json").read_bytes())["readings"]
        own = [use for use in readings if not use["as_public"]][-1]
        first = next(n for n, part in enumerate(own["releases"]) if part["failure"])
    except (OSError, ValueError, LookupError, TypeError, StopIteration):
        return kept | {"unprotected": True}
    rounds = own["releases"][first : first + 2]
    return kept | {"cost": [{"run_id": own["run_id"], "user": own["user"], "releases": rounds}]}


def account(values: Mapping[str, Any]) -> dict[str, Any]:
    """Read an account. Version 1 has sketches of rows alone, which match at a tenth."""
    if values["format_version"] > 1:
        return dict(values)
    return {**values, "sketches": [(hashes, 0.1) for hashes in values.get("sketches", ())]}


def predates_the_count(*files: Path) -> bool:
    """Whether a release has begun with its exact size and its labels taken as public.

    `files` are its own, and the first that exists decides.
    """
    with contextlib.suppress(StopIteration, OSError, ValueError, LookupError, TypeError):
        return bool(json.loads(next(filter(Path.exists, files)).read_bytes())["format_version"] < 2)
    return False


def state(values: Mapping[str, Any]) -> dict[str, Any]:
    """Read what `state_dict()` has returned."""
    return _without_version(values, "this state", STATE_VERSION)


def salt(content: bytes, path: Path) -> bytes:
    """Read a ledger's secret. Version 1 is the bare digits, and a damaged file gives none."""
    try:
        return str(_without_version(json.loads(content), path, SALT_VERSION)["salt"]).encode()
    except NewerFormatError:
        raise
    except (ValueError, TypeError, KeyError):
        return content


def tallied_steps(journal: Path) -> int | None:
    """Read the file that stood in place of a journal in the ledger. It has a byte for each step."""
    tally = journal.with_suffix("")
    return tally.stat().st_size if tally.parent.name == "steps" and tally.exists() else None


def drop_anchor(module: object, weights: dict[str, Any], prefix: str, *others: object) -> None:
    """Leave out the unused weight that AIM and a curve had in version 0.1.0."""
    weights.pop(f"{prefix}anchor", None)


def alias_pickled_modules() -> None:
    """Let the pickle of an estimator that version 0.1.0 has fitted find its classes."""
    for old, new in _MOVED.items():
        sys.modules[f"dpkfc.data.{old}"] = importlib.import_module(f"dpkfc.data.{new}")


def stated_keys(result: Mapping[str, Any], command: Iterable[str]) -> set[str]:
    """List the keys that a run's user chose. Version 0.1.0 kept the command at most."""
    if "stated" in result:
        return {*result["stated"]}
    return {word.lstrip("+~").partition("=")[0] for word in command if "=" in word}


def predates_the_ledger(result: Mapping[str, Any]) -> bool:
    """Whether a run is from before rows were held out by content, and their hashes were salted."""
    return "unit" not in result


def fault_of_selection(result: Mapping[str, Any], folder: Path) -> str | None:
    """Say so if a run won a selection whose score had too little noise for its users."""
    settings, log = result["settings"], folder / "run.log"
    is_suspect = result.get("dpkfc_version") == "0.1.0" and result.get("unit") == "user"
    if not (is_suspect and settings.get("selection.trials")):
        return None
    has_backbone = settings["model"].startswith("scatter") or (
        settings.get("trainable") == "head" and settings["model"] != "logreg"
    )
    if not has_backbone and log.exists() and b"steps on cuda" not in log.read_bytes():
        return None
    return (
        "was selected by dpkfc 0.1.0, which scored all of a user's rows under the noise for one, "
        "so its epsilon does not hold. Select again, under another name"
    )


def _without_version(values: Mapping[str, Any], what: object, newest: int) -> dict[str, Any]:
    """A file without one is of version 1."""
    kept = dict(values)
    require_known_version(what, int(kept.pop("format_version", 1)), newest)
    return kept
