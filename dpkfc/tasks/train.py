"""task=train."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dpkfc import migrations
from dpkfc.data import Data
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.assemble import Assembly, assemble, build_model
from dpkfc.experiment.assembly.charging import preview
from dpkfc.experiment.assembly.devices import CPU, choose_device
from dpkfc.experiment.assembly.discovery import as_trained, find_out, keep
from dpkfc.experiment.assembly.finding import Run, find, require_resumable, was_split_by_position
from dpkfc.experiment.assembly.objective import evaluator_of
from dpkfc.experiment.assembly.plugins import warn_of_changed_code
from dpkfc.experiment.assembly.record import initial_result, open_record, recorder_of
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.checkpoint import (
    LATEST,
    WEIGHTS,
    has_intact_weights,
    load_checkpoint,
    save_weights,
)
from dpkfc.experiment.runs.folder import FINISHED, RunFolder, require_writable
from dpkfc.experiment.runs.group import launched_as, process_group
from dpkfc.experiment.runs.options import SessionOptions
from dpkfc.experiment.runs.progress import WIDTH, no_better_than_a_constant, summary
from dpkfc.experiment.runs.scoring import Scorer
from dpkfc.experiment.runs.session import Session
from dpkfc.experiment.runs.signals import deferring_signals
from dpkfc.files import NewerFormatError, private_files
from dpkfc.models.adapters import restore, stored_weights
from dpkfc.models.classifier import with_frozen_backbone
from dpkfc.registry import tasks
from dpkfc.terminal import say, warn
from dpkfc.waiting import doing

Form = Callable[[], Data]  # gives data like a stored run's, to build its model again


@tasks.register("train")
def train(config: Config) -> None:
    """Train one run, or resume it, unless it is complete."""
    carry_out(config, find)


def carry_out(config: Config, finder: Callable[[Config], Run]) -> Run:
    """Take a run through its stages: read, count and discover, plan, charge, fit and record."""
    if config.sites.role != "simulation":
        raise UsageError("sites.role is for task=site and task=coordinate to set. Leave it out.")
    device = choose_device(config, launched_as().local_rank)
    require_writable(config.sweep_folder)
    with doing("reading the data"):
        run = finder(config)
    config, folder, form = run.config, run.folder, partial(as_trained, run)
    with process_group(device), private_files(config.release), contextlib.ExitStack() as held:
        ranks, result = Ranks.current(), initial_result(config, run.hashes)
        if len(set(ranks.gather(folder.path.name))) > 1:
            raise UsageError("the ranks have different settings or data. Give each the same.")
        if ranks.leads and not config.rerun:
            with contextlib.suppress(UsageError):  # a damaged result is reported below
                if (stored := folder.result()) and stored["steps"]:
                    warn_of_changed_code(config, stored)
                    result["plugin_code"] = stored.get("plugin_code")
        if ranks.from_leader(lambda: is_complete(config, folder, form)):
            if was_split_by_position(run):
                warn(f"this run {migrations.BY_POSITION}.")
            return run
        ranks.from_leader(lambda: require_resumable(run))
        with doing("counting the rows, and calibrating the noise"):
            run = run.knowing(ranks.from_leader(partial(find_out, run)))
        if reason := _found_nothing(run):
            ranks.from_leader(lambda: claim(config, folder, held, form) and keep(run, whole=False))
            raise UsageError(f"{reason}. Only the count and the discovery are charged.")
        with doing("building the model, and checking its gradients"):
            assembly = assemble(run.settled, run.inputs.with_roles(run.roles), device, run.plan_for)
        run = replace(run, built=assembly.built)
        ranks.from_leader(lambda: preview([run]))
        if not ranks.from_leader(lambda: claim(config, folder, held, form)):
            return run
        with doing("preparing the model and its inputs"):
            data = assembly.prepare(resuming=ranks.from_leader((folder.path / LATEST).exists))
        opening, scorer = partial(open_record, run, assembly), scorer_of(assembly, data)
        recorder = recorder_of(config, folder, result, opening) if ranks.leads else None
        with deferring_signals() as signals, recorder or contextlib.nullcontext():
            Session(assembly.release, scorer, recorder, signals).run(assembly.model)
    return run


def _found_nothing(run: Run) -> str | None:
    """The noise can hide what a discovery was likely to find."""
    discovery = run.inputs.discovery
    return discovery.shortfall(run.roles or {}) if discovery else None


def trained(config: Config, *models: str) -> Run:
    """Finish the run of a task that needs one of these models."""
    if config.model.name not in models:
        raise UsageError(f"task={config.task.name} needs model={' or '.join(models)}")
    if launched_as().size > 1:
        raise UsageError(f"start task={config.task.name} from one process")
    return carry_out(config, find)


def scorer_of(assembly: Assembly, data: Data) -> Scorer:
    """Say when a run evaluates and saves, and how it is scored on its prepared `data`."""
    config, schedule = assembly.config, assembly.release.spending.schedule
    is_warm = bool(config.eval_start or config.public_phase.steps or config.parent.path)
    period = config.eval_epochs
    if config.epochs == "auto" or config.steps or config.has_sites:  # an epoch may be one step
        period = max(period, schedule.epochs_at(schedule.steps) / 5)
    options = config.only(SessionOptions, eval_start=is_warm, eval_epochs=period)
    return Scorer(options, data, evaluator_of(config, data), config.text.beams)


def claim(config: Config, folder: RunFolder, held: contextlib.ExitStack, form: Form) -> bool:
    """Lock the run. False if another process finished it in the meantime."""
    held.enter_context(folder.locked())
    if config.rerun:
        set_aside(config, folder)
    return not is_complete(config, folder, form)


def set_aside(config: Config, folder: RunFolder) -> Path | None:
    """Move a run's folder out of the way for `rerun=true`, and return its new place."""
    if (old := folder.set_aside()) is not None:
        say(f"set aside: {old}")
        if config.release:
            warn("the earlier run's budget stays spent, and this run's adds to it")
    return old


def is_complete(config: Config, folder: RunFolder, form: Form) -> bool:
    """Tell whether a run is finished, and if so print its summary."""
    result = None if config.rerun else stored_result(folder)
    if result is None or result["status"] not in FINISHED:
        return False
    if needs_weights(folder, result):
        with folder.locked():
            _rewrite_weights(config, folder, result, form())
    cost = ", and spends its budget again" * config.release
    say(f"already complete; rerun=true trains it again{cost}\n\n{summary(result)}")
    say(f"{'folder':<{WIDTH}} {folder.path}")
    if doubt := no_better_than_a_constant(result):
        warn(doubt)
    return True


def needs_weights(folder: RunFolder, result: Mapping[str, Any]) -> bool:
    """Whether a finished run's weights are damaged, or lost while its checkpoint is kept."""
    is_kept = (folder.path / LATEST).exists() or (folder.path / WEIGHTS).exists()
    return is_kept and not has_intact_weights(folder.path, result.get("weights_sha256"))


def _rewrite_weights(config: Config, folder: RunFolder, result: dict[str, Any], data: Data) -> None:
    state = load_checkpoint(folder.path)
    if state is None or state["training"]["steps"] != result["steps"]:
        raise UsageError(
            f"{folder.path / WEIGHTS} is damaged, and so is the checkpoint that it came from. "
            "Restore either from a backup, or add rerun=true to train, and spend, again."
        )
    model = build_model(config, data, CPU, channels_last=False)
    is_head = with_frozen_backbone(model) and not state["model"].keys() >= model.state_dict().keys()
    restore(model.get_submodule("head") if is_head else model, state["model"])
    result["weights_sha256"] = save_weights(folder.path, stored_weights(model))
    folder.write_result(result)
    warn(
        f"{folder.path / WEIGHTS} was missing or damaged, and is written again from the checkpoint"
    )


def stored_result(folder: RunFolder) -> dict[str, Any] | None:
    """Read a run's result. A damaged one counts as none, and is rewritten from the checkpoint."""
    try:
        return folder.result()
    except NewerFormatError:
        raise
    except UsageError as error:
        warn(f"{error} The run counts as unfinished.")
        return None
