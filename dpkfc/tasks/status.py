"""task=status."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from more_itertools import map_reduce

from dpkfc.escape import plain
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.leading import (
    data_of,
    headline,
    leading_metric,
    require_recorded,
    scores_of,
)
from dpkfc.experiment.runs.status import RunState, states_of
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.registry import option, tasks
from dpkfc.terminal import print_table


@tasks.register("status")
def status(
    configs: Sequence[Config],
    *,
    metric: Annotated[str | None, option("such as auc; null suits the data")] = None,
) -> None:
    """List each run under one or more names, with its state."""
    runs = [run for config in configs for run in states_of(config.sweep_folder)]
    results = [run.result for run in runs if run.result]
    if metric := metric and metric.removeprefix("test_"):
        require_recorded(metric, map(scores_of, results))
    leading = {
        data: leading_metric([*map(scores_of, alike)], metric)
        for data, alike in map_reduce(results, data_of).items()
    }
    rows = (_row(run, leading.get(data_of(run.result or {}))) for run in runs)
    print_table(("state", "run", "steps", "epsilon", "test score"), rows)
    for run in runs:
        if run.reason and run.state != "pending":
            print(f"\n{run.run_id} ({run.state}): {run.reason}")
    counts = (f"{count} {state}" for state, count in Counter(run.state for run in runs).items())
    print(f"\n{len(runs)} runs: {', '.join(counts)}")


def _row(run: RunState, metric: str | None) -> list[str]:
    result = run.result or {}
    planned, epsilon = map(result.get, ("steps_planned", "epsilon"))
    return [
        "lost steps" if run.state == "finished" and run.reason else run.state,
        run.run_id,
        f"{result['steps']}/{planned}" if planned else "",
        "" if epsilon is None else format_epsilon(epsilon),
        plain(headline(scores_of(result), metric)),
    ]
