"""Compose the YAML groups with Hydra, apply overrides, and expand grids."""

import copy
import functools
import importlib
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from dpkfc.config.schema import Config, keys_of, suggestion, validate
from dpkfc.errors import UsageError

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent  # a wheel, or a checkout
GROUPS = (
    "dataset",
    "model",
    "method",
    "privacy",
    "optimizer",
    "experiment",
    "task",
    "launcher",
    "sweeps",
)
MOST_POINTS = 100_000
_TEXT_KEYS = {
    key for key, field in keys_of(Config).items() if field.annotation in (str, str | None)
}

Point: TypeAlias = dict[str, Any]  # overrides, by dotted key


class Composer:
    """`folders` hold the user's own groups and modules, laid out like conf/."""

    def __init__(self, folders: Sequence[str] = ()) -> None:
        self.folders = tuple(Path(folder).expanduser().resolve() for folder in folders)
        for folder in self.folders:
            if not folder.is_dir():
                raise UsageError(f"--config-dir {folder} is not a folder")
            if str(folder) not in sys.path:
                sys.path.append(str(folder))
        self._compose = functools.cache(self._compose_groups)

    def options(self, group: str) -> dict[str, Path]:
        homes = [ROOT if group == "sweeps" else ROOT / "conf", *self.folders]
        return {
            path.stem: path for home in reversed(homes) for path in (home / group).glob("*.yaml")
        }

    def axes(self, arguments: Sequence[str]) -> dict[str, list[Any]]:
        """The values of each key. An axis on the command line replaces the sweep file's."""
        axes = dict(map(_parse, arguments))
        if len(sweeps := axes.get("sweeps", [None])) != 1:
            raise UsageError("sweeps takes one name; run one command for each grid")
        if sweeps[0] is None:
            return axes
        params = self._compose((("sweeps", sweeps[0]),)).hydra.sweeper.params or {}
        from_file = dict(_parse(f"{key}={values}") for key, values in params.items())
        if "noise_multiplier" in axes:
            from_file.pop("epsilon", None)
        return from_file | axes

    def grid(self, arguments: Sequence[str]) -> list[Point]:
        axes = self.axes(arguments)
        points = list(itertools.islice(itertools.product(*axes.values()), MOST_POINTS + 1))
        if not 0 < len(points) <= MOST_POINTS:
            raise UsageError(f"a grid needs between 1 and {MOST_POINTS} points; check its ranges")
        return [dict(zip(axes, values, strict=True)) for values in points]

    def config(self, point: Point) -> Config:
        choices = tuple((key, point[key]) for key in GROUPS if key in point)
        composed = self._compose(choices)
        if "model" not in composed:  # Hydra lets no group choose one that comes after it
            composed = self._compose((*choices, ("model", composed.default_model)))
        tree = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        tree = copy.deepcopy(tree)
        OmegaConf.set_struct(tree, False)
        tree.experiment = composed.hydra.runtime.choices.get("experiment")
        try:
            for key, value in point.items():
                if key not in GROUPS:
                    OmegaConf.update(tree, key, value)
            values: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
        for key in ("default_model", "nonprivate_lr"):  # one group's word to another
            values.pop(key, None)
        config = validate(Config, _one_budget(values, point))
        import_plugins(config)
        return config

    def _compose_groups(self, choices: tuple[tuple[str, Any], ...]) -> DictConfig:
        overrides = []
        for group, choice in choices:
            if choice is None and group in ("experiment", "sweeps"):
                continue
            if str(choice) not in (names := sorted(self.options(group))):
                raise UsageError(
                    f"{group}={choice} does not exist.{suggestion(str(choice), names)} "
                    f"Choose from {', '.join(names)}."
                )
            overrides.append(f"{group}='{choice}'")
        paths = [
            QuotedString(f"file://{path}", Quote.single).with_quotes()
            for path in (ROOT, *self.folders)
        ]
        try:
            with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
                overrides.append(f"hydra.searchpath=[{','.join(paths)}]")
                return hydra.compose("config", overrides, return_hydra_config=True)
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise UsageError(
                f"a config file cannot be used: {' '.join(str(error).split())}"
            ) from None


def import_plugins(config: Config) -> None:
    for label, module in config.plugins.items():
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(
                f"plugins.{label}={module} cannot be imported ({error}). Install it, or pass the "
                "folder that holds it with --config-dir."
            ) from None


def _one_budget(values: dict[str, Any], point: Point) -> dict[str, Any]:
    """`noise_multiplier` stands in place of `epsilon`, unless only `epsilon` was typed."""
    typed = [key for key in ("epsilon", "noise_multiplier") if point.get(key) is not None]
    if len(typed) == 2:
        raise UsageError("epsilon and noise_multiplier each fix the other. Give only one of them.")
    if typed == ["epsilon"]:
        return values | {"noise_multiplier": None}
    if values["noise_multiplier"] is not None:
        return values | {"epsilon": None}
    if values["epsilon"] is None and values["method"].get("private", True):
        raise UsageError(
            "epsilon is null. Set epsilon or noise_multiplier, or use method=nonprivate."
        )
    return values


def _parse(argument: str) -> tuple[str, list[Any]]:
    key, equals, text = argument.partition("=")
    key = key.lstrip("+")
    if not (equals and key):
        raise UsageError(f"'{argument}' is not of the form key=value. --help lists every key.")
    if key.startswith("hydra"):
        raise UsageError(
            f"{key} is not used. Choose launcher=local or slurm, and set launcher.* keys."
        )
    # Text stays text: name=007 is no number, and a path may hold any character but a comma.
    if _is_text(key) and text != "null" and "," not in text and not text.startswith(("'", '"')):
        return key, [text]
    try:
        override: Override = OverridesParser.create().parse_override(f"{key}={text}")
        values: list[Any]
        if override.is_sweep_override():
            values = list(itertools.islice(override.sweep_iterator(), MOST_POINTS + 1))
        else:
            values = [override.value()]
    except HydraException:
        raise UsageError(
            f"cannot read '{argument}'. Write a value, a list like 1,2,3 or range(5), or text in "
            f"""quotes, as in "{key}='a b'"."""
        ) from None
    return key, [_plain(value, key) for value in values]


def _is_text(key: str) -> bool:
    return key in _TEXT_KEYS or key.endswith(("path", ".label", ".text"))


def _plain(value: Any, key: str) -> Any:
    value = Override._convert_value(value)
    if isinstance(value, float):
        value = float(f"{value:.15g}")  # range(0.1,0.5,0.1) yields 0.30000000000000004
    if key in GROUPS and isinstance(value, list | dict):
        raise UsageError(f"{key} takes a name. To sweep, write {key}=a,b with -m.")
    return str(value) if _is_text(key) and value is not None else value
