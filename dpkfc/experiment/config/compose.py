"""Make the config of one point: its groups' files, then its overrides, then the checks."""

import copy
import math
import re
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any, TypeAlias, get_args

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, MissingMandatoryValue, OmegaConfBaseException

from dpkfc.errors import UsageError
from dpkfc.experiment.config.builders import CHOOSERS, LIGHT_PARTS, load_builders, options_under
from dpkfc.experiment.config.hydra_keys import RUN_DIR, SWEEP_DIR, at_time, placed_in, translated
from dpkfc.experiment.config.schema import BENCHMARKS, Config
from dpkfc.experiment.config.targets import name_after_targets
from dpkfc.experiment.config.yaml_files import DEFAULTED, ConfigFile, ConfigFiles
from dpkfc.options import GROUPS, flatten, keys_of, validate

KEYS = keys_of(Config)
BUDGET = ("epsilon", "noise_multiplier")
_BETWEEN_GROUPS = (
    *(f"default_{group}" for group in DEFAULTED),
    *("default_model_for_texts", "default_method_for_texts", "defaults_for_models"),
    *("nonprivate_lr", "fixed_lr"),
)
_UNPROTECTED = {"release": False, "diagnostics": True}

Point: TypeAlias = dict[str, Any]  # overrides, by dotted key; "~key" deletes one


class Composer:
    """Composes the configs of one command.

    Args:
        folders: hold the user's own groups and modules, laid out like conf/.
        primary: the file that --config-name names.
        is_sweep: whether hydra.sweep.dir goes before hydra.run.dir.
        command: the arguments as they were typed, for the record.
    """

    def __init__(
        self,
        folders: Sequence[str | Path] = (),
        primary: str | None = None,
        is_sweep: bool = False,
        command: Sequence[str] = (),
    ) -> None:
        self.files, self._command = ConfigFiles(folders, primary), [*command]
        self._folder_keys = (SWEEP_DIR, RUN_DIR) if is_sweep else (RUN_DIR, SWEEP_DIR)
        self._started = time.localtime()

    def tree(self, point: Point) -> DictConfig:
        """Merge a point's files and overrides, and neither resolve nor check them."""
        composed = self.files.groups(point)
        choices, kept = composed.hydra.runtime.choices, [str(x) for x in composed if x != "hydra"]
        tree = copy.deepcopy(OmegaConf.masked_copy(composed, kept))
        OmegaConf.set_struct(tree, False)
        tree.experiment = choices.get("experiment")
        for group in GROUPS:
            if isinstance(node := tree.get(group), DictConfig) and "name" not in node:
                node.name = choices[group]
        stated = self.files.overlay(point) | self._hydra_keys_of_files(point) | point
        folders = [x for source in (point, stated) for x in self._folder_keys if x in source]
        if folders:
            tree.runs_folder = at_time(str(stated[folders[0]]), self._started)
        for key, value in stated.items():
            try:
                if key.startswith("~"):
                    _delete(tree, key[1:], value)
                elif key not in (*GROUPS, *folders):
                    OmegaConf.update(tree, key, value)
            except (OmegaConfBaseException, TypeError, ValueError) as error:
                if isinstance(error, UsageError):
                    raise
                raise UsageError(f"cannot set {key}: {str(error).splitlines()[0]}") from None
        name_after_targets(tree, "lr" in point)
        if suited := tree.get("defaults_for_models", {}).get(tree.model.name):
            files = self.files.chosen(point).values()
            taken = {*flatten(stated), *(key for file in files for key in flatten(file.values))}
            plain: Any = OmegaConf.to_container(suited)
            for key, value in flatten(plain).items():
                if key not in taken:
                    OmegaConf.update(tree, key, value)
        return tree

    def config(self, point: Point) -> Config:
        """Compose and check the config of one point."""
        tree = self.tree(point)
        try:
            _keep_words(tree.dataset)
            values: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
        except MissingMandatoryValue as error:
            raise UsageError(f"{error.full_key} has no value. Set {error.full_key}=...") from None
        except OmegaConfBaseException as error:
            raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
        for key in _BETWEEN_GROUPS:
            values.pop(key, None)
        if folder := values.pop("runs_folder", None):
            values |= placed_in(str(folder), point)
        if "epochs" in point and "steps" not in point:
            values.pop("steps", None)
        if (values["dataset"]["name"], values["task"]["name"]) == ("text", "synthesize"):
            values["dataset"].setdefault("objective", "density")
        config = validate(Config, _one_budget(values, point) | self._protection(values, point))
        if config.method.private and config.epsilon is None and config.noise_multiplier is None:
            raise UsageError("epsilon is null. Set it or noise_multiplier, or method=nonprivate.")
        _refuse_idle_keys(config, point)
        load_builders(flatten(values))
        for prefix in LIGHT_PARTS:
            if _is_set(config, prefix, point):
                options_under(config, prefix)
        config._origin, config._command = (self, point), self._command
        config._stated = self._stated(point)
        return config

    def _stated(self, point: Point) -> frozenset[str]:
        """The keys that the command or the user's own files set, by their names in `settings`."""
        own = [file for file in self.files.chosen(point).values() if not file.is_ours]
        keys = [*flatten(point), *(key for x in own for key in (*flatten(x.values), *x.choices))]
        return frozenset(re.sub(r"^~|\.(name|_target_)$", "", key) for key in keys)

    def _hydra_keys_of_files(self, point: Point) -> Point:
        found: Point = {}
        for file in self.files.chosen(point).values():
            for key, value in file.hydra_keys.items():
                try:
                    if not key.startswith(("hydra.sweeper.params.", "hydra/launcher")):
                        found |= translated(key, value)
                except UsageError as error:
                    warnings.warn(f"{file.path}: {error}", stacklevel=1)
        if point.get("launcher") == "local":  # a trial run of a cluster's file
            for_cluster = {key for key in found if key.startswith("launcher.")} - {"launcher.jobs"}
            return {key: value for key, value in found.items() if key not in for_cluster}
        return found

    def _protection(self, values: dict[str, Any], point: Point) -> dict[str, Any]:
        """Settle `release` and `diagnostics` by the data set that the config has resolved to."""
        dataset = values["dataset"].get("name") if isinstance(values["dataset"], dict) else None
        is_own, settled = str(dataset) not in BENCHMARKS, {}
        if values["release"] is None:
            settled["release"] = is_own
        suspect = [
            k for k, x in _UNPROTECTED.items() if is_own and values[k] is x and k not in point
        ]
        for file in self.files.chosen(point).values():
            stated = [key for key in suspect if key in file.values]
            if stated and self._is_for_other_data(file, dataset):
                settled |= {key: not _UNPROTECTED[key] for key in stated}
                typed = " ".join(f"{key}={_UNPROTECTED[key]}".lower() for key in stated)
                warnings.warn(
                    f"{file.path} has {typed}, which does not carry over to dataset={dataset}. "
                    "If you mean it, give it on the command line.",
                    stacklevel=2,
                )
        return settled

    def _is_for_other_data(self, file: ConfigFile, dataset: object) -> bool:
        """Whether a file names another data set, or is a winner's that copied a tuning command."""
        named = dataset
        if choice := file.choices.get("dataset"):
            node = self.files.groups({"dataset": choice}).dataset
            named = node.get("_target_", node.get("name", choice))
        named = (file.values.get("dataset") or {}).get("name", named)
        return named != dataset or _is_winner(file)


def varied(config: Config, overrides: Point, dropping: str | tuple[()] = "task.") -> Config:
    """Compose the same command with these overrides, and without the keys under `dropping`."""
    composer, point = config._origin
    kept = {key: value for key, value in point.items() if not key.lstrip("~").startswith(dropping)}
    return composer.config(kept | overrides)


def choices_of(config: Config) -> dict[str, str]:
    """Name the file that was chosen in each group."""
    composer, point = config._origin
    return dict(composer.files.groups(point).hydra.runtime.choices)


def folders_of(config: Config) -> tuple[Path, ...]:
    """List the folders that the command named with --config-dir."""
    return config._origin[0].files.folders


def tuned_on(config: Config) -> list[str]:
    """List the data files whose exact scores chose a winner of task=tune that the config uses."""
    if config._origin is None:  # a job, whose sweep has asked already
        return []
    composer, point = config._origin
    winners = filter(_is_winner, composer.files.chosen(point).values())
    return [*filter(None, (file.values.get("dataset", {}).get("path") for file in winners))]


def _is_winner(file: ConfigFile) -> bool:
    return b"\n# the best of " in file.path.read_bytes()


def typed_overrides(config: Config) -> Point:
    """List the overrides that a config was composed from."""
    return dict(config._origin[1])


def _delete(tree: DictConfig, key: str, expected: Any) -> None:
    """Remove a key, as ~key does, or ~key=value if it has that value."""
    home, _, name = key.rpartition(".")
    node = OmegaConf.select(tree, home)
    if not (isinstance(node, DictConfig) and name in node.keys()):  # noqa: SIM118 (or if it is ???)
        raise UsageError(f"~{key} deletes a key that no config file sets. Leave it out.")
    if expected is not None and node[name] != expected:
        raise UsageError(f"~{key}={expected} does not match its value, which is {node[name]}")
    if not (key in KEYS and KEYS[key].is_required()):
        del node[name]
    elif key == "release" or NoneType in get_args(KEYS[key].annotation):
        node[name] = None
    else:
        raise UsageError(f"~{key} deletes a key that every run needs. Give it a value instead.")


def _keep_words(node: Any) -> None:
    """Leave a label or a category such as ${x} as it is, if no key has that name."""
    if not OmegaConf.is_config(node):
        return
    for key in node if isinstance(node, DictConfig) else range(len(node)):
        try:
            _keep_words(node[key])
        except MissingMandatoryValue:
            continue
        except InterpolationKeyError:
            if OmegaConf.is_list(node) or key in ("label", "text", "user", "site"):
                raw: Any = OmegaConf.to_container(node)
                node[key] = raw[key].replace("${", r"\${")


def _refuse_idle_keys(config: Config, point: Point) -> None:
    """Across sites, other keys set a run's length, and one that is typed in vain would mislead."""
    is_joint = config.has_sites and config.task.name != "twins"  # whose sites each fit alone
    if is_joint and (typed := point.keys() & {"batch_size", "epochs", "steps"}):
        raise UsageError(
            f"{min(typed)} does not apply across sites. Set sites.rounds and sites.rate."
        )
    if config.steps and "epochs" in point:
        raise UsageError("steps and epochs each fix the other. Give only one of them.")
    if not config.has_sites and (typed := point.keys() & {"sites.rounds", "sites.rate"}):
        raise UsageError(f"{min(typed)} needs sites. Set sites.count or dataset.site.")


def _is_set(config: Config, prefix: str, point: Point) -> bool:
    node = getattr(config, prefix)
    return bool(getattr(node, "model_extra", node)) or not point.keys().isdisjoint(CHOOSERS[prefix])


def _one_budget(values: dict[str, Any], point: Point) -> dict[str, Any]:
    """`noise_multiplier` stands in place of `epsilon`, unless only `epsilon` was typed."""
    typed = [key for key in BUDGET if point.get(key) is not None]
    if len(typed) == 2:
        raise UsageError("epsilon and noise_multiplier each fix the other. Give only one of them.")
    if typed != ["epsilon"] and values["noise_multiplier"] is not None:
        return values | {"epsilon": None}
    if values["epsilon"] == math.inf:
        return values | {"epsilon": None, "noise_multiplier": 0.0}
    return values | {"noise_multiplier": None}
