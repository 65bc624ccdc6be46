"""Find a config's run. A release is paid for once, whatever the defaults have become since."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dpkfc import migrations
from dpkfc.data.overlap import files_of, origin_of
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.accounts import concealed, ledger_of, subject_of
from dpkfc.experiment.assembly.plan import UNBUILT, Built, build_plan, with_chosen
from dpkfc.experiment.assembly.reading import Inputs, plain_fingerprints, read
from dpkfc.experiment.config.identity import Fingerprints, run_id, settings, with_settings_of
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.findings import Findings
from dpkfc.experiment.runs.folder import FINISHED, RunFolder
from dpkfc.files import expanded, read_versioned
from dpkfc.options import affects_result, flatten, validate
from dpkfc.privacy.plan import PrivacyPlan

# They say what a run is for, so they must agree even where nobody has stated them.
_AIMS = (
    *("dataset", "epsilon", "noise_multiplier", "seed"),
    *("validation", "trial", "fast", "parent.weights"),
)


@dataclass(frozen=True)
class Run:
    """A config, with the data that it reads and the folder of its result, which need not exist.

    Attributes:
        inputs: as they are read, with its noisy count once that is known.
        hashes: of the data, as its id and its result have them.
        roles: what discovery has found, once it has.
        built: what is known of its model.
    """

    config: Config
    inputs: Inputs
    hashes: Fingerprints
    folder: RunFolder
    roles: dict[str, Any] | None = None
    built: Built = UNBUILT

    @classmethod
    def of(cls, config: Config, inputs: Inputs) -> "Run":
        """Name a run by its settings and its data."""
        private, public = plain_fingerprints(config, inputs)
        hashes = Fingerprints(concealed(config, private), public and concealed(config, public))
        run = cls(config, inputs, hashes, RunFolder(config.sweep_folder / run_id(config, hashes)))
        return run if config.rerun else run.knowing(Findings.load(run.folder))

    @property
    def findings(self) -> Findings:
        """Its count and its roles, as far as it knows them."""
        inputs = self.inputs
        return Findings(counts=inputs.counts, roles=self.roles, pays=inputs.pays or inputs.weighs)

    def knowing(self, findings: Findings) -> "Run":
        """Let it go by these findings."""
        pays, weighs = (x and findings.pays for x in (self.inputs.pays, self.inputs.weighs))
        inputs = replace(self.inputs, counts=findings.counts, pays=pays, weighs=weighs)
        return replace(self, inputs=inputs, roles=findings.roles)

    @cached_property
    def settled(self) -> Config:
        """Its config with what `auto` chose when a release began, whatever the rule is by now."""
        with contextlib.suppress(UsageError):
            if self.config.release and not self.config.rerun and (result := self.folder.result()):
                return with_chosen(self.config, result.get("chosen") or {})
        return self.config

    @cached_property
    def plan(self) -> PrivacyPlan | None:
        """Its plan, unless it trains without privacy. An automatic clip norm stands at 1."""
        return self.plan_for(self.built)

    def plan_for(self, built: Built) -> PrivacyPlan | None:
        """Plan it for such a model."""
        if not self.config.method.private:
            return None
        return build_plan(self.settled, self.inputs, built=built)


def find(config: Config, reader: Callable[[Config], Inputs] = read) -> Run:
    """Read a config's data, and find its run: a stored release of its command, or a new one."""
    run = Run.of(config, reader(config))
    stored = as_stored(config, lambda x: (run if x is config else Run.of(x, reader(x))).hashes)
    return run if stored is config else Run.of(stored, reader(stored))


def digest_of(config: Config, *options: object) -> str:
    """Hash a run's id with a task's options, to name that task's output."""
    about = json.dumps([Run.of(config, read(config)).folder.path.name, *options])
    return hashlib.sha256(about.encode()).hexdigest()[:10]


def as_stored(config: Config, hashes: Callable[[Config], Fingerprints]) -> Config:
    """Give a config the id and the settings of the release that its command has made, if any."""
    if not config.release or config.rerun or config._stored_id:
        return config
    if (config.sweep_folder / run_id(config, hashes(config))).exists():
        return config
    for folder, result, stored in _asked_for_alike(config):
        with contextlib.suppress(UsageError):  # today's data may not suit its settings
            if _reads_the_same(stored, result, hashes) or _has_its_files(config, folder, result):
                stored._stored_id = folder.path.name
                return stored
    return config


def was_split_by_position(run: Run) -> bool:
    """Whether a stored run trained on other rows than it would today."""
    result = run.folder.result() if run.config._stored_id else None
    if not (result and migrations.predates_the_ledger(result)):
        return False
    return result["data_fingerprint"] != run.inputs.data.fingerprint


def require_resumable(run: Run) -> None:
    """Raise if an unfinished release of this command cannot go on, since its rows were others."""
    config, folder = run.config, run.folder
    if not config.release or config.rerun:
        return
    anew = "add rerun=true to start anew, which spends the budget again"
    if was_split_by_position(run):
        raise UsageError(
            f"the unfinished run {folder.path} {migrations.BY_POSITION}. It cannot go on with "
            f"today's split: {anew}."
        )
    for other, result, _ in () if folder.path.exists() else _asked_for_alike(config):
        began = result["steps_planned"] and result["status"] not in FINISHED
        if began and _is_on_same_people(run, other):
            raise UsageError(
                f"the unfinished run {other.path} has these settings, but had other rows: the "
                "data, ledger_root or dpkfc's way to hold rows out has changed since. Change it "
                f"back to finish that run, or {anew}."
            )


def changed_defaults(
    trial: Config, searched: Iterable[str], folders: Iterable[Path]
) -> dict[str, Any]:
    """Find the defaults under which a search's command has paid for trials, if they were others."""
    ours, free = settings(trial), {*searched, *trial._stated, *_AIMS}
    for folder, result in _releases(folders) if trial.release and trial._command else ():
        if _choices(folder.command(), trial) == _choices(trial._command, trial):
            # A key is missing from the settings where it is idle, or at its default.
            # One that is newer than the run is missing from its config too.
            stored = validate(Config, folder.config())
            theirs = flatten(stored.model_dump()) | result["settings"]
            now = flatten(trial.model_dump())
            keys = (ours.keys() | result["settings"].keys()) & theirs.keys() - free
            own = now | ours
            return {k: theirs[k] for k in sorted(keys) if k in own and theirs[k] != own[k]}
    return {}


def paid_under_other_defaults(changed: Mapping[str, Any]) -> UsageError:
    """Make the error for a search that cannot be found again without these values."""
    return UsageError(
        f"this command has paid for a search under another default for {', '.join(changed)}, and "
        "would pay again. To go on with it, state the settings that CHANGELOG.md lists for it. To "
        "start anew, choose another name."
    )


def _choices(command: Iterable[str], config: Config) -> set[str]:
    """The overrides of a command, without those that only say where and how it runs."""
    idle = {key for key, x in Config.model_fields.items() if not affects_result(x, config)}
    overrides = (word for word in command if "=" in word)
    return {
        word
        for word in overrides
        if word.startswith(("task=", "experiment=")) or re.split("[.=]", word)[0] not in idle
    }


def _releases(folders: Iterable[Path]) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
    for folder in map(RunFolder, sorted(folders)):
        with contextlib.suppress(UsageError):
            if (result := folder.result()) and result["secure_noise"]:
                yield folder, result


def _asked_for_alike(config: Config) -> Iterator[tuple[RunFolder, dict[str, Any], Config]]:
    """The stored releases that agree with a config in all that either command has stated."""
    own = settings(config)
    # A key is missing from the settings where it is idle, or at its default.
    ours = flatten(config.model_dump()) | own
    stated = config._stated - ({"delta"} if config.delta == "auto" else set())  # once a number
    for folder, result in _releases(config.sweep_folder.glob(f"*-seed{config.seed}-*")):
        recorded = result["settings"]
        keys = {*_AIMS, *stated, *migrations.stated_keys(result, folder.command())}
        keys &= own.keys() | recorded.keys()
        if any(ours.get(key) != recorded[key] for key in keys & recorded.keys()):
            continue  # which spares reading most configs
        with contextlib.suppress(UsageError):
            made = validate(Config, folder.config())
            theirs = flatten(made.model_dump()) | recorded
            is_alike = (made.task.name, made.experiment) == (config.task.name, config.experiment)
            if is_alike and all(ours.get(key) == theirs.get(key) for key in keys):
                yield folder, result, with_settings_of(made, config)


def _reads_the_same(
    stored: Config, result: dict[str, Any], hashes: Callable[[Config], Fingerprints]
) -> bool:
    candidates = [hashes(stored)]
    if migrations.predates_the_ledger(result):
        candidates = [
            plain_fingerprints(stored, read(stored, by_position=x)) for x in (False, True)
        ]
    recorded = result["data_fingerprint"], result["settings"].get("public_data")
    return recorded in [(private, public and public[:8]) for private, public in candidates]


def _has_its_files(config: Config, folder: RunFolder, result: dict[str, Any]) -> bool:
    """Whether a table is untouched since an earlier version's run, which read cells otherwise."""
    is_earlier = not (Findings.load(folder).pays or migrations.predates_the_ledger(result))
    if not (is_earlier and config.dataset.name == "csv"):
        return False
    made = validate(Config, folder.config())
    reading = [
        (x.split_seed, x.text.tokenizer, x.edit_path, files_of(x.dataset)) for x in (made, config)
    ]
    changes = (expanded(path).stat().st_ctime for path in files_of(config.dataset).values())
    is_same_place = _has_read(folder, origin_of(config.dataset)[1])
    return reading[0] == reading[1] and is_same_place and max(changes) < folder.started_at()


def _has_read(folder: RunFolder, place: str) -> bool:
    with contextlib.suppress(UsageError, KeyError):
        uses = read_versioned(folder.path / parent.FILE, parent.VERSION)["readings"]
        return any(place in x["marks"] for x in uses if x["run_id"] == folder.path.name)
    return False


def _is_on_same_people(run: Run, other: RunFolder) -> bool:
    accounts = ledger_of(run.config).accounts_of(subject_of(run.config, run.inputs.source))
    reservations = {entry.reservation for account in accounts for entry in account.entries}
    with contextlib.suppress(UsageError):
        if other.reservation() in reservations:
            return True
    return _has_read(other, origin_of(run.config.dataset)[1])
