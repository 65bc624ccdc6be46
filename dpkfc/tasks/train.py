"""task=train."""

import contextlib
from pathlib import Path
from typing import Any

from dpkfc.config.schema import Config
from dpkfc.errors import UsageError
from dpkfc.files import NewerFormatError
from dpkfc.parts.assemble import assemble, choose_device
from dpkfc.parts.data import fingerprints, load_private
from dpkfc.registry import tasks
from dpkfc.runs.checkpoint import LATEST, WEIGHTS
from dpkfc.runs.folder import RunFolder, require_writable
from dpkfc.runs.group import process_group, seat
from dpkfc.runs.progress import summary
from dpkfc.runs.record import initial_result
from dpkfc.runs.recorder import Recorder
from dpkfc.runs.session import Session
from dpkfc.runs.signals import deferring_signals
from dpkfc.terminal import warn
from dpkfc.training.ranks import Ranks


@tasks.register("train")
def train(config: Config) -> None:
    if config.dry_run:
        from dpkfc.sweep.launch import launch

        launch([config], ())
        return
    device = choose_device(config, seat().local_rank)
    require_writable(config.sweep_folder)
    result = initial_result(config, fingerprints(config))
    folder = RunFolder(config.sweep_folder / result["run_id"])
    with process_group(device), contextlib.ExitStack() as held:
        ranks = Ranks.current()
        if len(set(ranks.gather(folder.path.name))) > 1:
            raise UsageError("the ranks have different settings or data. Give each the same.")
        if ranks.from_leader(lambda: _is_complete(config, folder)):
            return
        assembly = assemble(config, load_private(config), device)
        if not ranks.from_leader(lambda: _claim(config, folder, held)):
            return
        data = assembly.prepare(resuming=ranks.from_leader((folder.path / LATEST).exists))
        recorder = Recorder(config, folder, result) if ranks.leads else None
        with deferring_signals() as signals:
            try:
                Session(config, data, assembly.training, recorder, signals).run(assembly.model)
            except BaseException as error:
                if recorder:
                    recorder.abandon(error)
                raise


def _claim(config: Config, folder: RunFolder, held: contextlib.ExitStack) -> bool:
    """Lock the run. False if another process finished it in the meantime."""
    held.enter_context(folder.locked())
    if config.rerun:
        set_aside(config, folder)
    return not _is_complete(config, folder)


def set_aside(config: Config, folder: RunFolder) -> Path | None:
    if (old := folder.set_aside()) is not None:
        print(f"set aside: {old}")
        if config.release:
            warn("the earlier run's budget stays spent, and this run's adds to it")
    return old


def _is_complete(config: Config, folder: RunFolder) -> bool:
    result = None if config.rerun else stored_result(folder)
    if result is None or result.get("status") != "complete":
        return False
    if (folder.path / LATEST).exists() and not (folder.path / WEIGHTS).exists():
        return False  # resuming writes them again
    print(f"already complete; rerun=true trains it again\n\n{summary(result)}")
    print(f"{'folder':<20} {folder.path}")
    return True


def stored_result(folder: RunFolder) -> dict[str, Any] | None:
    """A damaged result is rewritten from the checkpoint."""
    try:
        return folder.result()
    except NewerFormatError:
        raise
    except UsageError as error:
        warn(f"{error} The run counts as unfinished.")
        return None
