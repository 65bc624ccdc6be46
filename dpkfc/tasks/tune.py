"""task=tune. Each point of a grid is a study, and all get as many trials."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Annotated, Any

from dpkfc.errors import RunsFailedError, UsageError
from dpkfc.experiment.assembly.charging import preview
from dpkfc.experiment.assembly.finding import digest_of
from dpkfc.experiment.assembly.refusals import TUNED
from dpkfc.experiment.config.compose import folders_of, varied
from dpkfc.experiment.config.identity import label
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.config.winner import experiment_file
from dpkfc.experiment.runs.folder import require_writable
from dpkfc.experiment.tuning.study import Trial
from dpkfc.files import private_files, write_text, writing
from dpkfc.registry import option, tasks
from dpkfc.tasks.multirun import validated
from dpkfc.tasks.rounds import run_round, runs_here
from dpkfc.tasks.search import FOLDER, Search, space_around
from dpkfc.terminal import print_table

CAVEAT = "Tuning is not charged to epsilon: each trial spends the whole of it again."


@tasks.register("tune")
def tune(
    configs: Sequence[Config],
    *,
    trials: Annotated[int, option("for each method", gt=0)] = 20,
    parallel: Annotated[int, option("trials of a method that start together", gt=0)] = 1,
    metric: Annotated[str | None, option("null is accuracy, auc, dice or rmse, as suits")] = None,
    space: Annotated[dict[str, Any], option("KEY=[LOW,HIGH], more choices, or null")] = {},  # noqa: B006
) -> None:
    """Search each config's settings on validation data, and write the winners as experiments."""
    first = configs[0]
    if len({(repr(c.task), repr(c.launcher), c.sweep_folder, c.dry_run) for c in configs}) > 1:
        raise UsageError("name, output_root, dry_run, task.* and launcher.* take one value here")
    if first.rerun:
        raise UsageError("rerun does not apply to task=tune. Choose another name to start anew.")
    require_writable(first.sweep_folder)
    as_runs = [varied(config, {"task": "train", "lr": config.lr}) for config in configs]
    searches = [
        Search(run, space_around(run, space), metric or "") for run in validated(as_runs).values()
    ]
    # What the trials that are not yet charged would add, if each cost as much as the first.
    planned = (run for x in searches if x.config.release for run in x.planned(trials))
    warning = [f"A release is refused if it {TUNED}."] if first.is_sensitive else []
    print(CAVEAT, *warning, *preview(planned), sep="\n", flush=True)
    if first.dry_run:
        rows = [(label(s.config), trials, ", ".join(s.space.ranges)) for s in searches]
        print_table(("study", "trials", "keys"), rows)
        return
    here = parallel == 1 and runs_here(first)
    for done in range(0, trials, parallel):
        asked = [(s, s.study.ask()) for s in searches for _ in range(min(parallel, trials - done))]
        if not run_round(runs := [search.run_at(trial.point) for search, trial in asked], here):
            print("trials are still queued or running; the same command goes on from them")
            return
        for (search, trial), run in zip(asked, runs, strict=True):
            search.study.tell(trial, run.folder, run.error)
            outcome = f"failed: {trial.error}" if trial.score is None else f"{trial.score:.4f}"
            name = f"{label(search.config)} trial {trial.asked.number}"
            print(f"{name}: {_words(trial)}: {outcome}", flush=True)
    with private_files(any(config.release for config in configs)):
        _conclude(searches, first)


def _conclude(searches: Sequence[Search], config: Config) -> None:
    home = config.sweep_folder / FOLDER
    rows = [
        (_write(search, best, home), f"{best.score:.4f}", _words(best))
        for search in searches
        if (best := search.study.best)
    ]
    print_table(("experiment", searches[0].study.metric, "settings"), rows)
    if failed := ", ".join(label(x.config) for x in searches if not x.study.best):
        raise RunsFailedError(f"every trial of {failed} failed, for the reasons above")
    places = " ".join(f"--config-dir {quote(str(path))}" for path in (*folders_of(config), home))
    kept = [
        quote(f"{key}={getattr(config, key)}")
        for key in ("data_root", "cache_root", "ledger_root", "output_root", "name")
    ]
    command = f"dpkfc {places} {' '.join(kept)} experiment={rows[0][0]} seed={config.seed + 1}"
    if not config.dataset.is_benchmark:
        command += " release=false, or on other people with dataset.path=THEIR_FILE"
    print(f"train a winner on a fresh seed with: {command}")


def _write(search: Search, best: Trial, home: Path) -> str:
    """Returns the name of the experiment."""
    from dpkfc.experiment.report.artifacts import write_artifacts
    from dpkfc.experiment.tuning.figure import draw

    config, study = search.config, search.study
    digest = digest_of(config, study.metric, repr(study.space))[:6]
    name = f"{label(config).rpartition('-')[0]}-{config.optimizer.name}-{digest}"
    summary = f"the best of {len(study.trials)} trials, with {study.metric} {best.score:.4f}"
    with writing(home):
        (home / "experiment").mkdir(exist_ok=True)
    text = experiment_file(search.winner(best.point), [summary, CAVEAT])
    write_text(home / "experiment" / f"{name}.yaml", text)
    shares = [{"key": key, "share": share} for key, share in study.importance().items()]
    tables = {"trials": study.rows(), "importance": shares}
    write_artifacts(home / name, tables, partial(draw, study.metric), [name, CAVEAT])
    return name


def _words(trial: Trial) -> str:
    return " ".join(f"{key}={value}" for key, value in trial.point.items())
