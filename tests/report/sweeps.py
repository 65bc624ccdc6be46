"""Run folders with chosen results, whose settings and ids come from the real config."""

import functools
from pathlib import Path

from dpkfc.experiment.assembly.record import initial_result
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.config.grid import grid
from dpkfc.experiment.config.identity import Fingerprints
from dpkfc.experiment.runs.folder import RunFolder

_composer = Composer()


@functools.cache
def _config(*overrides):
    return _composer.config(grid(_composer, overrides)[0])


def add_run(
    sweep: Path, overrides="", seed=0, accuracy=0.9, *, data="d", curve=None, suffix="", **changes
):
    """A finished run. `curve` maps steps to accuracies, and `changes` go into result.json."""
    config = _config(*overrides.split()).model_copy(update={"seed": seed})
    result = initial_result(config, Fingerprints(data, changes.pop("public", None)))
    identity = result["run_id"] = result["run_id"] + suffix
    result["settings"] |= changes.pop("settings", {})
    curve = curve or {5: accuracy / 2, 10: accuracy}
    target = result["epsilon_target"]
    result |= {
        "status": "complete",
        "steps": max(curve),
        "epsilon": target and target - 1e-4,
        "test_accuracy": accuracy,
        **changes,
    }
    folder = RunFolder(sweep / identity)
    folder.path.mkdir(parents=True)
    folder.write_result(result)
    scores = [key for key in ("test_accuracy", "validation_accuracy") if result[key] is not None]
    folder.write_metrics(
        [{"step": s, "epoch": s / 5} | dict.fromkeys(scores, value) for s, value in curve.items()]
    )
    return folder
