"""task=dashboard."""

from collections.abc import Sequence
from typing import Annotated

from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.report.dashboard import Lead, leads_of, publish, workspace
from dpkfc.experiment.runs.status import states_of
from dpkfc.registry import option, tasks
from dpkfc.terminal import print_table, warn


@tasks.register("dashboard")
def dashboard(
    configs: Sequence[Config],
    *,
    metric: Annotated[str | None, option("such as auc; null suits the data")] = None,
) -> None:
    """Publish a W&B view of the runs under one or more names."""
    config, groups = configs[0], [x.name for x in configs]
    metric = metric and metric.removeprefix("test_")
    runs = (run for x in configs for run in states_of(x.sweep_folder, may_be_empty=True))
    leads = leads_of((run.result for run in runs if run.result), metric)
    if not (leads or metric):
        warn(
            f"{config.output_root} has no run of this name to choose a metric by, so the "
            "view shows accuracy. Set output_root or task.metric for another."
        )
    leads = leads or [Lead(metric or "accuracy")]
    if not config.dry_run:
        print(f"published: {publish(groups, config.wandb, leads)}")
        return
    entity, project = config.wandb.entity or "<your default entity>", config.wandb.project
    view = workspace(groups, entity, project, leads)
    print(f"would publish to {entity}/{project}, for the runs in group {', '.join(groups)}\n")
    print_table(
        ("section", "kind", "panel"),
        ((s.name, type(panel).__name__, panel.title) for s in view.sections for panel in s.panels),
    )
