"""A config as an experiment file."""

from typing import Any

import yaml

from dpkfc.experiment.config.compose import choices_of, varied
from dpkfc.experiment.config.schema import Config

_GROUPS = ("dataset", "model", "optimizer", "method", "privacy")
_PLACES_AND_TIMES = {
    *("task", "launcher", "experiment", "wandb", "name", "output_root", "data_root", "cache_root"),
    *("audit", "edit_path", "ledger_root"),
    *("release", "diagnostics"),  # they follow the data set that the winner is used on
    *("device", "checkpoint_seconds", "eval_epochs", "rerun", "dry_run", "seed", "fast", "trial"),
}


def experiment_file(config: Config, comment: list[str]) -> str:
    """Groups are chosen by name, so that the command line can still choose others."""
    chosen, values = choices_of(config), config.model_dump(exclude=_PLACES_AND_TIMES)
    if config.method == varied(config, {}, dropping="method.").method:
        del values["method"]
    for group in ("dataset", "model", "optimizer", "privacy"):
        del values[group]["name"]
    values["dataset"] = {
        key: value
        for key, value in values["dataset"].items()
        if value or key not in ("budget", "ledger", "unrelated")
    }
    defaults = [{f"override /{group}": chosen[group]} for group in _GROUPS]
    tree = {"defaults": defaults} | {key: value for key, value in values.items() if value != {}}
    header = "".join(f"# {line}\n" for line in ["@package _global_", *comment])
    return header + yaml.safe_dump(_literal(tree), sort_keys=False, allow_unicode=True)


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
