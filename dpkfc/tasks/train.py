"""task=train."""

import contextlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dpkfc import migrations
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.assemble import assemble, build_model
from dpkfc.experiment.assembly.budget import preview
from dpkfc.experiment.assembly.data import load_private
from dpkfc.experiment.assembly.devices import CPU, choose_device
from dpkfc.experiment.assembly.discovery import as_trained, discover, with_roles
from dpkfc.experiment.assembly.finding import (
    as_stored,
    fingerprints,
    folder_of,
    require_resumable,
    was_split_by_position,
)
from dpkfc.experiment.assembly.objective import evaluator_of
from dpkfc.experiment.assembly.plugins import warn_of_changed_code
from dpkfc.experiment.assembly.record import initial_result, open_record, tracked_run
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
from dpkfc.experiment.runs.progress import WIDTH, summary
from dpkfc.experiment.runs.recorder import Recorder
from dpkfc.experiment.runs.scoring import Scorer
from dpkfc.experiment.runs.session import Session
from dpkfc.experiment.runs.signals import deferring_signals
from dpkfc.files import NewerFormatError, private_files
from dpkfc.models.trainable import without_adapters
from dpkfc.registry import tasks
from dpkfc.terminal import warn
from dpkfc.training.steps import Training


@tasks.register("train")
def train(config: Config) -> None:
    """Train one run, or resume it, unless it is complete."""
    if config.sites.role != "simulation":
        raise UsageError("sites.role is for task=site and task=coordinate to set. Leave it out.")
    device = choose_device(config, launched_as().local_rank)
    require_writable(config.sweep_folder)
    config = as_stored(config)
    result = initial_result(config, fingerprints(config))
    folder = RunFolder(config.sweep_folder / result["run_id"])
    with process_group(device), contextlib.ExitStack() as held:
        ranks = Ranks.current()
        if len(set(ranks.gather(folder.path.name))) > 1:
            raise UsageError("the ranks have different settings or data. Give each the same.")
        held.enter_context(private_files(config.release))
        if ranks.leads and not config.rerun:
            with contextlib.suppress(UsageError):  # a damaged result is reported below
                if (stored := folder.result()) and stored["steps"]:
                    warn_of_changed_code(config, stored)
                    result["plugin_code"] = stored.get("plugin_code")
        if ranks.from_leader(lambda: is_complete(config, folder)):
            return
        ranks.from_leader(lambda: require_resumable(config))
        assembly = assemble(config, load_private(config), device)
        ranks.from_leader(lambda: preview([(config, folder)]))
        if not ranks.from_leader(lambda: claim(config, folder, held)):
            return
        if assembly.data.discovery:  # so far it has only been checked, on rows without features
            found = with_roles(config, ranks.from_leader(lambda: discover(config, folder)))
            assembly = assemble(found, load_private(found), device)
        data = assembly.prepare(resuming=ranks.from_leader((folder.path / LATEST).exists))
        options, training = session_options(config, assembly.training), assembly.training
        scorer = Scorer(options, data, evaluator_of(assembly.config, data), config.text.beams)
        fit = partial(assembly.fit, training, data.fetcher(data.train, device))
        opening = partial(open_record, config, assembly.config, folder)
        recorder = Recorder(folder, result, tracked_run(config), opening) if ranks.leads else None
        with deferring_signals() as signals, recorder or contextlib.nullcontext():
            Session(training, scorer, recorder, signals).run(fit, assembly.model)


def trained(config: Config, *models: str) -> RunFolder:
    """Finish the run of a task that needs one of these models, and return its folder."""
    if config.model.name not in models:
        raise UsageError(f"task={config.task.name} needs model={' or '.join(models)}")
    if launched_as().size > 1:
        raise UsageError(f"start task={config.task.name} from one process")
    train(config)
    return folder_of(config)


def session_options(config: Config, training: Training) -> SessionOptions:
    """Say when a run evaluates and saves."""
    is_warm = bool(config.eval_start or config.public_phase.steps or config.parent.path)
    period = config.eval_epochs
    if (
        config.epochs == "auto" or config.steps or config.has_sites
    ):  # an epoch may then be a single step
        period = max(period, training.schedule.epochs_at(training.steps) / 5)
    return config.only(SessionOptions, eval_start=is_warm, eval_epochs=period)


def claim(config: Config, folder: RunFolder, held: contextlib.ExitStack) -> bool:
    """Lock the run. False if another process finished it in the meantime."""
    held.enter_context(folder.locked())
    if config.rerun:
        set_aside(config, folder)
    return not is_complete(config, folder)


def set_aside(config: Config, folder: RunFolder) -> Path | None:
    """Move a run's folder out of the way for `rerun=true`, and return its new place."""
    if (old := folder.set_aside()) is not None:
        print(f"set aside: {old}")
        if config.release:
            warn("the earlier run's budget stays spent, and this run's adds to it")
    return old


def is_complete(config: Config, folder: RunFolder) -> bool:
    """Tell whether a run is finished, and if so print its summary."""
    result = None if config.rerun else stored_result(folder)
    if result is None or result["status"] not in FINISHED:
        return False
    if needs_weights(folder, result):
        with folder.locked():
            _rewrite_weights(config, folder, result)
    if was_split_by_position(config):
        warn(f"this run {migrations.BY_POSITION}.")
    cost = ", and spends its budget again" * config.release
    print(f"already complete; rerun=true trains it again{cost}\n\n{summary(result)}")
    print(f"{'folder':<{WIDTH}} {folder.path}")
    return True


def needs_weights(folder: RunFolder, result: Mapping[str, Any]) -> bool:
    """Whether a finished run's weights are damaged, or lost while its checkpoint is kept."""
    is_kept = (folder.path / LATEST).exists() or (folder.path / WEIGHTS).exists()
    return is_kept and not has_intact_weights(folder.path, result.get("weights_sha256"))


def _rewrite_weights(config: Config, folder: RunFolder, result: dict[str, Any]) -> None:
    state = load_checkpoint(folder.path)
    if state is None or state["training"]["steps"] != result["steps"]:
        raise UsageError(
            f"{folder.path / WEIGHTS} is damaged, and so is the checkpoint that it came from. "
            "Restore either from a backup, or add rerun=true to train, and spend, again."
        )
    model = build_model(config, load_private(as_trained(config, folder)), CPU, channels_last=False)
    is_whole = state["model"].keys() == model.state_dict().keys()  # or its backbone was frozen
    (model if is_whole else model.get_submodule("head")).load_state_dict(state["model"])
    result["weights_sha256"] = save_weights(folder.path, without_adapters(model))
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
