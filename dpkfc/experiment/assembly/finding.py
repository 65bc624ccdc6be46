"""Find a config's run. A release is paid for once, whatever the defaults have become since."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dpkfc import migrations
from dpkfc.data.overlap import origin_of
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.budget import subject_of
from dpkfc.experiment.assembly.data import concealed, ledger_of, plain_fingerprints
from dpkfc.experiment.config.identity import Fingerprints, run_id, settings, with_settings_of
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import FINISHED, RunFolder
from dpkfc.files import read_versioned
from dpkfc.options import validate

# They say what a run is for, so they must agree even where nobody has stated them.
_AIMS = ("dataset", "epsilon", "noise_multiplier", "seed", "validation", "trial", "fast")


def fingerprints(config: Config) -> Fingerprints:
    """Hash the data for the run's id."""
    private, public = plain_fingerprints(config)
    return Fingerprints(concealed(config, private), public and concealed(config, public))


def digest_of(config: Config, *options: object) -> str:
    """Hash a run's id with a task's options, to name that task's output."""
    about = json.dumps([run_id(config, fingerprints(config)), *options])
    return hashlib.sha256(about.encode()).hexdigest()[:10]


def folder_of(config: Config) -> RunFolder:
    """Find the folder of a config's run, which need not exist yet."""
    config = as_stored(config)
    return RunFolder(config.sweep_folder / run_id(config, fingerprints(config)))


def as_stored(config: Config, hashes: Callable[[Config], Fingerprints] = fingerprints) -> Config:
    """Give a config the id and the settings of the release that its command has made, if any."""
    if not config.release or config.rerun or config._stored_id:
        return config
    if (config.sweep_folder / run_id(config, hashes(config))).exists():
        return config
    for folder, result, stored in _asked_for_alike(config):
        with contextlib.suppress(UsageError):  # today's data may not suit its settings
            if _reads_the_same(stored, result, hashes):
                stored._stored_id = folder.path.name
                return stored
    return config


def was_split_by_position(config: Config) -> bool:
    """Whether the config's stored run trained on other rows than it would today."""
    result = folder_of(config).result() if config._stored_id else None
    if not (result and migrations.predates_the_ledger(result)):
        return False
    return result["data_fingerprint"] != plain_fingerprints(config).private


def require_resumable(config: Config) -> None:
    """Raise if an unfinished release of this command cannot go on, since its rows were others."""
    if not config.release or config.rerun:
        return
    folder, anew = folder_of(config), "add rerun=true to start anew, which spends the budget again"
    if was_split_by_position(config):
        raise UsageError(
            f"the unfinished run {folder.path} {migrations.BY_POSITION}. It cannot go on with "
            f"today's split: {anew}."
        )
    for other, result, _ in () if folder.path.exists() else _asked_for_alike(config):
        began = result["steps_planned"] and result["status"] not in FINISHED
        if began and _is_on_same_people(config, other):
            raise UsageError(
                f"the unfinished run {other.path} has these settings, but had other rows: the "
                "data, ledger_root or dpkfc's way to hold rows out has changed since. Change it "
                f"back to finish that run, or {anew}."
            )


def require_same_defaults(trial: Config, searched: Iterable[str], folders: Iterable[Path]) -> None:
    """Raise if a search's command has paid for these trials under other defaults."""
    ours, free = settings(trial), {*searched, *trial._stated, *_AIMS}
    for folder, result in _releases(folders) if trial.release and trial._command else ():
        theirs = result["settings"]
        changed = [k for k in sorted(theirs.keys() & ours.keys() - free) if theirs[k] != ours[k]]
        if changed and sorted(folder.command()) == sorted(trial._command):
            raise UsageError(
                f"this command has paid for {folder.path} under another default for "
                f"{', '.join(changed)}, and would pay again. To go on with that search, state its "
                "settings, which CHANGELOG.md lists. To start anew, choose another name."
            )


def _releases(folders: Iterable[Path]) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
    for folder in map(RunFolder, sorted(folders)):
        with contextlib.suppress(UsageError):
            if (result := folder.result()) and result["secure_noise"]:
                yield folder, result


def _asked_for_alike(config: Config) -> Iterator[tuple[RunFolder, dict[str, Any], Config]]:
    """The stored releases that agree with a config in all that either command has stated."""
    ours = settings(config)
    for folder, result in _releases(config.sweep_folder.glob(f"*-seed{config.seed}-*")):
        keys = {*_AIMS, *config._stated, *migrations.stated_keys(result, folder.command())}
        theirs = result["settings"]
        if any(ours[key] != theirs[key] for key in keys & ours.keys() & theirs.keys()):
            continue  # which spares reading most configs
        with contextlib.suppress(UsageError):
            made = validate(Config, folder.config())
            stored = with_settings_of(made, config)
            # A key is missing from the settings where it is idle, or at today's default.
            theirs = settings(stored)
            is_alike = (made.task.name, made.experiment) == (config.task.name, config.experiment)
            if is_alike and all(ours.get(key) == theirs.get(key) for key in keys):
                yield folder, result, stored


def _reads_the_same(
    stored: Config, result: dict[str, Any], hashes: Callable[[Config], Fingerprints]
) -> bool:
    candidates = [hashes(stored)]
    if migrations.predates_the_ledger(result):
        candidates = [plain_fingerprints(stored, by_position) for by_position in (False, True)]
    recorded = result["data_fingerprint"], result["settings"].get("public_data")
    return recorded in [(private, public and public[:8]) for private, public in candidates]


def _is_on_same_people(config: Config, other: RunFolder) -> bool:
    accounts = ledger_of(config).accounts_of(subject_of(config))
    reservations = {entry.reservation for account in accounts for entry in account.entries}
    with contextlib.suppress(UsageError, KeyError):
        if other.reservation() in reservations:
            return True
        uses = read_versioned(other.path / parent.FILE, parent.VERSION)["readings"]
        place = origin_of(config.dataset)[1]
        return any(place in x["marks"] for x in uses if x["run_id"] == other.path.name)
    return False
