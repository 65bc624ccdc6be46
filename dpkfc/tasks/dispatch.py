"""Hand a command's configs to their task, or to a launcher."""

from more_itertools import unique_everseen

from dpkfc import registry
from dpkfc.errors import UsageError
from dpkfc.experiment.config.schema import Config

_READ_SWEEPS = ("status", "report", "dashboard")
_OF_A_RUN = {"train", "tune", "select", "audit", "budget"}
_FITS = ("posterior", "synthesize", "curve")  # a run, and then files that follow from its weights


def dispatch(configs: list[Config], multirun: bool) -> None:
    """Run the points of one command."""
    if (tasks := {config.task.name for config in configs}) <= _OF_A_RUN:
        from dpkfc.experiment.assembly.defaults import with_suited_defaults

        configs = [*map(with_suited_defaults, configs)]
    first = configs[0]
    if len(tasks) > 1 and (lone := tasks & {*_READ_SWEEPS, "tune", "audit"}):
        raise UsageError(f"task={min(lone)} needs a command of its own")
    if first.task.name in _READ_SWEEPS:  # whole sweeps, whatever their other axes
        if any(config.task != first.task for config in configs):
            raise UsageError("each task.* key takes one value here. Quote one that has a comma.")
        registry.tasks.build(first.task, [*unique_everseen(configs, lambda x: x.sweep_folder)])
    elif not multirun and len(configs) > 1:
        raise UsageError(f"these values make a grid of {len(configs)} runs. Add -m to run it.")
    elif first.task.name in ("tune", "audit"):
        registry.tasks.build(first.task, configs)
    elif (multirun or first.dry_run) and tasks <= {"train", *_FITS}:
        from dpkfc.tasks.multirun import launch

        if len(configs) > 1 and any(getattr(config.task, "output", None) for config in configs):
            raise UsageError("each run of a sweep writes into its folder. Leave task.output out.")
        launch(configs)
        if not first.dry_run and getattr(first.launcher, "wait", True):
            for config in (config for config in configs if config.task.name in _FITS):
                registry.tasks.build(config.task, config.model_copy(update={"rerun": False}))
    elif any(config.launcher.name != "local" for config in configs):
        raise UsageError(
            f"launcher={first.launcher.name} submits training sweeps only, and this command would "
            "run on this machine. Add -m to submit it, or leave launcher out."
        )
    elif any(config.dry_run and config.task.name == "train" for config in configs):
        raise UsageError("dry_run=true lists runs of task=train alone. Leave the other tasks out.")
    else:
        for config in configs:
            registry.launchers.options(config.launcher)
            registry.tasks.build(config.task, config)
