"""task=dashboard."""

from collections.abc import Sequence
from typing import Annotated

from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.report.dashboard import publish, workspace
from dpkfc.registry import option, tasks
from dpkfc.terminal import print_table


@tasks.register("dashboard")
def dashboard(
    configs: Sequence[Config], *, metric: Annotated[str, option("such as auc or rmse")] = "accuracy"
) -> None:
    """Publish a W&B view of the runs under one or more names."""
    config, groups, metric = configs[0], [x.name for x in configs], metric.removeprefix("test_")
    if not config.dry_run:
        print(f"published: {publish(groups, config.wandb, metric)}")
        return
    entity, project = config.wandb.entity or "<your default entity>", config.wandb.project
    view = workspace(groups, entity, project, metric)
    print(f"would publish to {entity}/{project}, for the runs in group {', '.join(groups)}\n")
    print_table(
        ("section", "kind", "panel"),
        ((s.name, type(panel).__name__, panel.title) for s in view.sections for panel in s.panels),
    )
