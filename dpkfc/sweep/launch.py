"""`-m`: validate every point, run those that are not done, and list each that did not finish."""

from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from dpkfc import registry
from dpkfc.config.identity import label, run_id, settings
from dpkfc.config.schema import Config
from dpkfc.errors import RunsFailedError, UsageError
from dpkfc.parts.assemble import CPU, assemble, check_device_name, choose_device
from dpkfc.parts.data import fingerprints, load_private
from dpkfc.runs.folder import RunFolder, require_writable
from dpkfc.runs.group import seat
from dpkfc.sweep.submission import freeze
from dpkfc.sweep.survey import RunState, inspect
from dpkfc.tasks.train import set_aside
from dpkfc.terminal import print_table


def launch(configs: Sequence[Config], config_folders: Sequence[Path]) -> None:
    first = configs[0]
    if any(
        (c.sweep_folder, c.launcher, c.dry_run)
        != (first.sweep_folder, first.launcher, first.dry_run)
        for c in configs
    ):
        raise UsageError("name, output_root, dry_run and launcher.* take one value in a sweep")
    if seat().size > 1:
        raise UsageError(
            "start a sweep from one process; launcher.tasks_per_node gives each run several"
        )
    launcher = registry.launchers.build(first.launcher)
    require_writable(first.sweep_folder)
    runs = _validate(configs)

    def states() -> list[RunState]:
        return [inspect(RunFolder(first.sweep_folder / identity), {}) for identity in runs]

    before = states()
    due = {
        run.run_id: runs[run.run_id]
        for run in before
        if run.state != "running" and (run.state != "finished" or runs[run.run_id].rerun)
    }
    if first.dry_run:
        rows = [(run.run_id, run.state, "run" if run.run_id in due else "skip") for run in before]
        print_table(("run", "state", "action"), rows)
    print(f"{len(configs)} points, {len(runs)} distinct runs, {len(due)} to run", flush=True)
    if first.dry_run:
        return
    options = f"name={quote(first.name)}"
    if Path(first.output_root) != Path("outputs").absolute():
        options += f" output_root={quote(first.output_root)}"
    logs = None
    if due:
        for identity, config in due.items():
            if config.rerun:
                with (folder := RunFolder(first.sweep_folder / identity)).locked():
                    set_aside(config, folder)
        submission = freeze(due, config_folders)
        logs = submission.folder / "logs"
        if not launcher.run(submission):
            print(f"follow it with: dpkfc task=status {options}")
            return
    after = states()
    if unfinished := [run for run in after if run.state not in ("finished", "running")]:
        lines = "".join(f"\n  {run.run_id} ({run.state}): {run.reason}" for run in unfinished)
        raise RunsFailedError(
            f"{len(unfinished)} of {len(runs)} runs did not finish:{lines}\n"
            f"The jobs' output is in {logs}. The same command retries them."
        )
    busy = sum(run.state == "running" for run in after)
    elsewhere = f", and {busy} running in another process" if busy else ""
    print(f"{len(runs) - busy} runs finished{elsewhere}; compare with: dpkfc task=report {options}")


def _validate(configs: Sequence[Config]) -> dict[str, Config]:
    """The distinct runs by id. Building each kind of run once also fetches its data."""
    runs: dict[str, Config] = {}
    problems: dict[str, str] = {}
    built = set()
    for config in configs:
        try:
            registry.tasks.options(config.task)
            (choose_device if config.launcher.name == "local" else check_device_name)(config)
            runs.setdefault(run_id(config, fingerprints(config)), config)
            if (kind := repr(settings(config) | {"seed": None})) not in built:
                built.add(kind)
                assemble(config, load_private(config), CPU)
        except UsageError as error:
            problems.setdefault(str(error), label(config))
    if problems:
        lines = "".join(f"\n  {where}: {problem}" for problem, where in problems.items())
        raise UsageError(f"nothing was started, because of these grid points:{lines}")
    return runs
