"""task=status."""

from collections import Counter
from collections.abc import Sequence

from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.status import RunState, states_of
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.registry import tasks
from dpkfc.terminal import print_table


@tasks.register("status")
def status(configs: Sequence[Config]) -> None:
    """List each run under one or more names, with its state."""
    runs = [run for config in configs for run in states_of(config.sweep_folder)]
    print_table(("state", "run", "steps", "epsilon", "test score"), map(_row, runs))
    for run in runs:
        if run.reason and run.state != "pending":
            print(f"\n{run.run_id} ({run.state}): {run.reason}")
    counts = (f"{count} {state}" for state, count in Counter(run.state for run in runs).items())
    print(f"\n{len(runs)} runs: {', '.join(counts)}")


def _row(run: RunState) -> list[str]:
    result = run.result or {}
    planned, epsilon, accuracy = map(result.get, ("steps_planned", "epsilon", "test_accuracy"))
    error = "" if result.get("test_rmse") is None else f"RMSE {result['test_rmse']:.4g}"
    return [
        "lost steps" if run.state == "finished" and run.reason else run.state,
        run.run_id,
        f"{result['steps']}/{planned}" if planned else "",
        "" if epsilon is None else format_epsilon(epsilon),
        error if accuracy is None else f"{accuracy:.2%}",
    ]
