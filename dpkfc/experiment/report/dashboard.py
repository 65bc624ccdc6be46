"""The W&B dashboard, as code. It names only what `runs/tracker.py` sends."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from more_itertools import map_reduce

from dpkfc.errors import UsageError
from dpkfc.experiment.runs.leading import (
    BEATEN,
    data_of,
    leading_metric,
    shareable_scores_of,
    usual_metric,
)
from dpkfc.experiment.runs.metric_names import name_of
from dpkfc.experiment.runs.options import Wandb
from dpkfc.experiment.runs.tracker import mode_of
from dpkfc.extras import require

_GROUP_BY = ("dataset", "model", "method", "epsilon")
_MOST_RUNS = 100


@dataclass(frozen=True)
class Lead:
    """A metric that gets its own sections. `is_noisy` adds one for release runs' noisy scores."""

    metric: str
    is_noisy: bool = False


def leads_of(results: Iterable[Mapping[str, Any]], wanted: str | None) -> list[Lead]:
    """Choose a metric for each data set. W&B sees the choice, so it rests on shareable scores."""
    noisy: dict[str, bool] = {}
    for alike in map_reduce(results, data_of).values():
        metric = wanted or leading_metric([*map(shareable_scores_of, alike)])
        metric = metric or usual_metric(alike[0])
        is_noisy = any(metric in result.get("noisy_scores", {}) for result in alike)
        noisy[metric] = noisy.get(metric, False) or is_noisy
    # Sorted, since the order of the runs follows from a hash of the data.
    return [Lead(*pair) for pair in sorted(noisy.items())]


def workspace(groups: Sequence[str], entity: str, project: str, leads: Sequence[Lead]) -> Any:
    """Build the view of some groups' runs, without the service."""
    views = _require("wandb_workspaces.workspaces")
    panels = _require("wandb_workspaces.reports.v2")

    def scatter(title: str, x: str, y: str) -> Any:
        return panels.ScatterPlot(title=title, x=panels.SummaryMetric(x), y=panels.SummaryMetric(y))

    def bars(title: str, *metrics: str) -> Any:
        return panels.BarPlot(
            title=title, metrics=[*metrics], groupby_aggfunc="mean", groupby_rangefunc="stddev"
        )

    def lines(title: str, x: str, *y: str) -> Any:
        return panels.LinePlot(
            title=title, x=x, y=[*y], groupby_aggfunc="mean", groupby_rangefunc="stddev"
        )

    noisy, results, curves, pinned = [], [], [], []
    for lead in leads:
        test, constant = f"test_{lead.metric}", f"test_constant_{lead.metric}"
        name = name_of(lead.metric)
        if lead.is_noisy:
            pinned.append(key := f"noisy_{lead.metric}")
            noisy += [
                scatter(f"Noisy {name} against epsilon", "epsilon_spent", key),
                bars(f"Noisy {name}", key),
            ]
        pinned.append(test)
        results += [
            scatter(f"Test {name} against epsilon", "epsilon_spent", test),
            bars(f"Final test {name}, and a constant's", test, constant),
        ]
        curves += [
            lines(f"Test {name} by epoch", "epoch", test, constant),
            lines(f"Test {name} by epsilon spent", "epsilon_spent", test),
            lines(f"Validation {name} by epoch", "epoch", f"validation_{lead.metric}"),
        ]
    sections = {
        "Scores of release runs": noisy,
        "Results": [*results, bars("Share of runs that beat a constant", BEATEN)],
        "Learning curves": [*curves, lines("Test loss by epoch", "epoch", "test_loss")],
        "Privacy and cost": [
            lines("Epsilon spent by epoch", "epoch", "epsilon_spent"),
            scatter("Noise multiplier against epsilon", "epsilon_spent", "noise_multiplier"),
            bars("Seconds a run", "seconds"),
        ],
    }
    quoted = [f"'{_escaped(group)}'" for group in groups]
    wanted = f"[{', '.join(quoted)}]" if groups[1:] else quoted[0]
    return views.Workspace(
        entity=entity,
        project=project,
        name="dpkfc: " + re.sub(r"[^\w .-]", "_", " and ".join(groups)),  # W&B refuses symbols here
        sections=[
            views.Section(name=title, panels=members, is_open=True)
            for title, members in sections.items()
            if members
        ],
        settings=views.WorkspaceSettings(max_runs=_MOST_RUNS),
        runset_settings=views.RunsetSettings(
            filters=f"Metric('Group') {'in' if groups[1:] else '=='} {wanted}",
            groupby=[views.Config(key) for key in _GROUP_BY],
            pinned_columns=[f"summary:{x}" for x in (*pinned, BEATEN, "epsilon_spent", "status")],
        ),
    )


def publish(groups: Sequence[str], options: Wandb, leads: Sequence[Lead]) -> str:
    """Save a new view, and return its address."""
    preview = "or add dry_run=true to see the panels without the service"
    if (mode := mode_of(options)) in ("offline", "disabled"):
        source = "WANDB_MODE" if options.mode == "auto" else "wandb.mode"
        raise UsageError(f"{source}={mode} keeps W&B from publishing. Remove it, {preview}.")
    _require("wandb_workspaces")
    wandb = _require("wandb")
    try:
        if not wandb.login(prompt=False, verify=False):
            raise UsageError(
                "W&B has no key, or is set offline. Run `wandb login` or set WANDB_API_KEY, "
                f"{preview}."
            )
        if not (entity := options.entity or wandb.Api().default_entity):
            raise UsageError("your W&B account has no default entity. Set wandb.entity.")
        return str(workspace(groups, entity, options.project, leads).save().url)
    except UsageError:
        raise
    except Exception as error:  # the client's errors share no base class
        raise UsageError(
            f"W&B did not take the dashboard ({error}). Check the connection, your key, "
            f"wandb.entity, and that the project {options.project} has runs."
        ) from error


def _escaped(text: str) -> str:
    """The library rewrites = < > even inside quotes, and then parses the filter as Python."""
    return "".join(f"\\U{ord(sign):08x}" for sign in text)


def _require(module: str) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return require(module, "dashboard")
