"""`-m`: validate every point, run those that are not done, and list each that did not finish."""

import contextlib
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Protocol

from dpkfc import registry
from dpkfc.errors import RunsFailedError, UsageError
from dpkfc.escape import plain
from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.charging import preview
from dpkfc.experiment.assembly.devices import CPU, check_device_name, choose_device
from dpkfc.experiment.assembly.discovery import rehearsed
from dpkfc.experiment.assembly.finding import find, require_resumable
from dpkfc.experiment.assembly.plugins import warn_of_changed_code
from dpkfc.experiment.config.compose import KEYS, typed_overrides
from dpkfc.experiment.config.identity import label, settings
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.report.comparison import advice, compare
from dpkfc.experiment.report.runs import load_runs
from dpkfc.experiment.report.settings import differing, shown
from dpkfc.experiment.report.tables import show, summary_table
from dpkfc.experiment.runs.folder import RunFolder, require_writable
from dpkfc.experiment.runs.group import launched_as
from dpkfc.experiment.runs.status import SUBMISSIONS, RunState, inspect
from dpkfc.experiment.sweep.submission import Submission, freeze
from dpkfc.files import private_files
from dpkfc.tasks import worker
from dpkfc.tasks.train import needs_weights, set_aside
from dpkfc.terminal import print_table, warn


class Launcher(Protocol):
    """Runs a submission's jobs somewhere."""

    def queued(self, sweep_folder: Path) -> set[str]:
        """The ids of runs that an earlier command left waiting."""

    def run(self, submission: Submission) -> bool:
        """Whether the jobs have ended. If it cannot start them, it deletes the submission."""


def launch(configs: Sequence[Config], advise: bool = True) -> None:
    """Run those of the configs that are not finished, through their launcher."""
    first, folder = configs[0], configs[0].sweep_folder
    if len({(c.sweep_folder, repr(c.launcher), c.dry_run) for c in configs}) > 1:
        raise UsageError("name, output_root, dry_run and launcher.* take one value in a sweep")
    if launched_as().size > 1:
        raise UsageError("start a sweep from one process, and set launcher.tasks_per_node")
    launcher: Launcher = registry.launchers.build(first.launcher)
    require_writable(folder)
    runs = validated(configs)

    def states() -> list[RunState]:
        queued = launcher.queued(folder)
        return [
            inspect(RunFolder(folder / identity), queued=identity in queued) for identity in runs
        ]

    before = states()
    due, releases = {}, []
    for run in before:
        config = runs[run.run_id]
        if run.state == "finished" and not config.rerun:
            warn_of_changed_code(config, run.result)
            if needs_weights(run.folder, run.result or {}):
                due[run.run_id] = config
        elif run.state != "running":
            due[run.run_id] = config
            if config.release:
                releases.append(config)
    for config in releases:
        require_resumable(find(config))
    totals = preview(map(find, releases))
    if first.dry_run:
        header, names = _varying_values(configs, runs)
        rows = ((*names[x.run_id], x.state, "run" if x.run_id in due else "skip") for x in before)
        print_table((*header, "state", "action"), rows)
    print(
        f"{len(configs)} points, {len(runs)} distinct runs, {len(due)} to run",
        *totals,
        sep="\n",
        flush=True,
    )
    if first.dry_run:
        return
    with private_files(any(config.release for config in configs)):
        if due and not _start(launcher, due):
            print(f"follow it with: dpkfc task=status {_address(first)}")
            return
    if advise:
        _summarise(folder, runs)
    _conclude(states(), first)
    if advise:
        print(f"compare them with: dpkfc task=report {_address(first)}")


def validated(configs: Sequence[Config]) -> dict[str, Config]:
    """List the distinct runs by id. Building each kind of run once also fetches its data."""
    runs: dict[str, Config] = {}
    problems: dict[str, str] = {}
    built = set()
    for config in configs:
        try:
            registry.tasks.options(config.task)
            (choose_device if config.launcher.name == "local" else check_device_name)(config)
            run = find(config)
            runs.setdefault(run.folder.path.name, run.config)
            if (kind := repr(settings(run.config) | {"seed": None})) not in built:
                built.add(kind)
                inputs = rehearsed(run, shows=config.dry_run and len(built) == 1)
                assemble(run.settled, inputs, CPU, run.plan_for)
        except UsageError as error:
            if len(configs) == 1:
                raise
            problems.setdefault(str(error), label(config))
    if problems:
        lines = "".join(f"\n  {where}: {problem}" for problem, where in problems.items())
        raise UsageError(f"nothing was started, because of these grid points:{lines}")
    return runs


def _varying_values(
    configs: Sequence[Config], runs: Mapping[str, Config]
) -> tuple[list[str], dict[str, list[str]]]:
    """Name the keys that vary, and each run's values. "-" is for a key that a run does not read."""
    keys = differing([typed_overrides(config) for config in configs])
    if not keys:
        return ["run"], {identity: [label(config)] for identity, config in runs.items()}
    read = {key for config in runs.values() for key in settings(config)}

    def value(config: Config, key: str) -> str:
        typed = typed_overrides(config)
        is_idle = key in read and key not in settings(config)
        is_unread = is_idle and key in KEYS and KEYS[key].is_required()
        if key not in typed or (is_unread and typed[key] != math.inf):
            return "-"
        return plain(shown(typed, key))

    return keys, {identity: [value(x, key) for key in keys] for identity, x in runs.items()}


def _start(launcher: Launcher, due: Mapping[str, Config]) -> bool:
    jobs = {identity: worker.job_of(config) for identity, config in due.items()}
    home, moved = next(iter(due.values())).sweep_folder, {}
    submission = freeze(home, jobs, worker.__name__, worker.libraries_of(due.values()))
    for identity, config in due.items():
        if config.rerun:
            with (folder := RunFolder(config.sweep_folder / identity)).locked():
                moved[folder.path] = set_aside(config, folder)
    try:
        return launcher.run(submission)
    except UsageError:
        for home, old in moved.items():
            if old and not submission.folder.exists():  # nothing was started
                with contextlib.suppress(OSError):
                    old.rename(home)
        raise


def _summarise(folder: Path, ids: Collection[str]) -> None:
    """Print the report's table of this command's runs, and not of others under the same name."""
    runs = [run for run in load_runs([folder], may_be_empty=True) if run.run_id in ids]
    if panels := compare(runs).panels:
        print()
    for panel in panels:
        show(summary_table(panel))
        if reason := advice(panel):
            sys.stdout.flush()
            warn(plain(f"{panel.title}: {reason}."))


def _conclude(runs: list[RunState], config: Config) -> None:
    if unfinished := [run for run in runs if run.state not in ("finished", "running")]:
        lines = "".join(f"\n  {run.run_id} ({run.state}): {run.reason}" for run in unfinished)
        raise RunsFailedError(
            f"{len(unfinished)} of {len(runs)} runs did not finish:{lines}\n"
            f"The jobs' output is under {config.sweep_folder / SUBMISSIONS}. The same command"
            f"{', without rerun=true,' * config.rerun} retries them."
        )
    busy = sum(run.state == "running" for run in runs)
    elsewhere = f", and {busy} queued or running from an earlier command" if busy else ""
    print(f"{len(runs) - busy} runs finished{elsewhere}")


def _address(config: Config) -> str:
    if Path(config.output_root) == Path("outputs").absolute():
        return f"name={quote(config.name)}"
    return f"name={quote(config.name)} output_root={quote(config.output_root)}"
