"""Find the YAML files of each group, ours and the user's, and compose them with Hydra."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from dpkfc import migrations
from dpkfc.errors import UsageError
from dpkfc.experiment.config.hydra_keys import LAUNCHERS, is_hydra_key, translated
from dpkfc.files import expanded
from dpkfc.options import GROUPS, flatten, suggestion

PACKAGE = Path(__file__).resolve().parents[2]
ROOT = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent  # a wheel, or a checkout
OPTIONAL_GROUPS = ("experiment", "sweeps")
DEFAULTED = ("model", "optimizer", "method")  # another file may name these, as default_model does
_HEADER = "# @package _global_"

Choices: TypeAlias = tuple[tuple[str, Any], ...]  # an option of each group

for _name in LAUNCHERS.keys() - {"basic"}:  # so that a file may choose one without its plugin
    ConfigStore.instance().store(_name, {}, group="hydra/launcher")


@dataclass
class ConfigFile:
    """What one YAML file states.

    Attributes:
        choices: the option of each group in its defaults list.
        yields_to: the groups that come after `_self_` in that list, and so override its values.
    """

    path: Path
    values: dict[str, Any] = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)
    yields_to: list[str] = field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        """Whether it comes with dpkfc."""
        return self.path.is_relative_to(ROOT / "conf")

    @property
    def hydra_keys(self) -> dict[str, Any]:
        """Its choices and values for Hydra itself, by dotted key."""
        stated = self.choices | flatten(self.values)
        return {key: value for key, value in stated.items() if is_hydra_key(key)}


class _Composition(NamedTuple):
    tree: DictConfig
    files: dict[str, ConfigFile]  # by group


# Hydra is slow, so its results are kept for each set of folders that cannot change. Users' may.
COMPOSITIONS: dict[tuple[Path, ...], dict[Choices, _Composition]] = {(): {}}


class ConfigFiles:
    """The files in conf/ and in the user's `folders`, which are laid out in the same way.

    `primary` names a file in one of the folders that is laid over the groups, as with Hydra's
    --config-name.
    """

    def __init__(self, folders: Sequence[str | Path] = (), primary: str | None = None) -> None:
        self.folders = tuple(dict.fromkeys(expanded(str(folder)).resolve() for folder in folders))
        for folder in self.folders:
            if not folder.is_dir():
                raise UsageError(f"--config-dir {folder} is not a folder")
            if str(folder) not in sys.path:
                sys.path.append(str(folder))
        self._composed = COMPOSITIONS.get(self.folders, {})
        self.primary = self._find_primary(primary) if primary else None

    def options(self, group: str) -> dict[str, Path]:
        """List a group's files by name, ours and the user's."""
        found: dict[str, Path] = {}
        for home in (ROOT if group == "sweeps" else ROOT / "conf", *self.folders):
            for path in (home / group).glob("*.yaml"):
                if found.setdefault(path.stem, path) != path:
                    raise UsageError(f"{path} would be hidden by {found[path.stem]}. Rename it.")
        return found

    def groups(self, point: Mapping[str, Any]) -> DictConfig:
        """Compose the files that a point chooses, without its other overrides."""
        return self._composition(point).tree

    def chosen(self, point: Mapping[str, Any]) -> dict[str, ConfigFile]:
        """Read the file that a point chooses in each group, and last the primary one."""
        files = self._composition(point).files
        return files | ({"primary": self.primary} if self.primary else {})

    def overlay(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """List the primary file's values that stand, by dotted key."""
        if self.primary is None:
            return {}
        files, values = self.chosen(point), self.primary.values
        later = {k for x in self.primary.yields_to if x in files for k in flatten(files[x].values)}
        # The options that it gives one builder are not for another that the command chooses.
        others = {
            x for x in GROUPS if x in point and point[x] != self.primary.choices.get(x, point[x])
        }
        kept = {key: value for key, value in values.items() if key not in ("hydra", *others)}
        return {key: value for key, value in flatten(kept).items() if key not in later}

    def _composition(self, point: Mapping[str, Any]) -> _Composition:
        stated = {**(self.primary.choices if self.primary else {}), **point}
        choices = tuple((key, stated[key]) for key in GROUPS if key in stated)
        chosen, later = self._compose(choices).tree.hydra.runtime.choices, dict[str, Any]()
        for groups in (DEFAULTED[:1], DEFAULTED[1:]):  # Hydra lets no group choose a later one
            composed = self._compose((*choices, *later.items())).tree
            later |= {x: composed[f"default_{x}"] for x in groups if chosen[x] is None}
        own = (flatten(self.primary.values) if self.primary else {}) | {**point}
        if "method" in later and own.get("dataset.text", composed.dataset.get("text")):
            later["method"] = composed.get("default_method_for_texts", later["method"])
        launcher = stated.get("hydra/launcher", chosen["hydra/launcher"])
        if launcher != "basic" and "launcher" not in stated:
            later |= translated("hydra/launcher", launcher)
        return self._compose((*choices, *later.items()))

    def _compose(self, choices: Choices) -> _Composition:
        if choices not in self._composed:
            self._composed[choices] = self._compose_groups(choices)
        return self._composed[choices]

    def _compose_groups(self, choices: Choices) -> _Composition:
        overrides = []
        for group, choice in choices:
            if choice is None and group in OPTIONAL_GROUPS:
                continue
            if str(choice) not in (names := sorted(self.options(group))):
                raise UsageError(
                    f"{group}={choice} does not exist.{suggestion(str(choice), names)} "
                    f"Choose from {', '.join(names)}."
                )
            overrides.append(f"{group}='{choice}'")
        homes = [QuotedString(f"file://{home}", Quote.single) for home in (ROOT, *self.folders)]
        overrides.append(f"hydra.searchpath=[{','.join(home.with_quotes() for home in homes)}]")
        with _reading(), hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
            tree = hydra.compose("config", overrides, return_hydra_config=True)
        paths = {x: self.options(x).get(tree.hydra.runtime.choices.get(x)) for x in GROUPS}
        return _Composition(tree, {x: _group_file(x, path) for x, path in paths.items() if path})

    def _find_primary(self, name: str) -> ConfigFile | None:
        file_name = name.removesuffix(".yaml") + ".yaml"
        paths = [home / expanded(file_name) for home in (*self.folders, Path.cwd())]
        if not (path := next(filter(Path.is_file, paths), None)):
            if file_name == "config.yaml":  # ours
                return None
            raise UsageError(
                f"--config-name {name}: there is no {paths[0]}. Name its folder with --config-path."
            )
        file = _load(path, includes=[])
        for group in GROUPS:  # a run's config.yaml has no defaults list, and names its parts
            node = file.values.get(group)
            choice = node.get("name") if isinstance(node, dict) else node
            if isinstance(choice, str) and choice in self.options(group):
                file.choices.setdefault(group, choice)
        file.values = migrations.config(file.values, path)
        file.values.pop("experiment", None)
        if unknown := [x for x in file.choices if x not in GROUPS and not is_hydra_key(x)]:
            raise UsageError(
                f"{path} chooses from {unknown[0]}, which is no group."
                f"{suggestion(unknown[0], [*GROUPS])} The groups are {', '.join(GROUPS)}."
            )
        return file


def _group_file(group: str, path: Path) -> ConfigFile:
    """Without the header, Hydra files a file's keys under the name of its group."""
    file = _load(path)
    first_line = path.read_bytes().lstrip().partition(b"\n")[0]
    if first_line.split() != _HEADER.encode().split():
        if group in (*OPTIONAL_GROUPS, *file.values):
            raise UsageError(
                f"{path} must begin with the line '{_HEADER}', with nothing before it, not "
                "even a byte-order mark."
            )
        file.values = {group: file.values}
    return file


def _load(path: Path, includes: list[Path] | None = None) -> ConfigFile:
    """With a list of `includes` so far, the files beside it that it lists are read into it."""
    with _reading():
        values: Any = OmegaConf.to_container(OmegaConf.load(path))
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold keys and their values, and not a list")
    file, entries = ConfigFile(path), values.pop("defaults", None) or []
    layers, has_self = list[Any](), False
    for entry in [*entries, *["_self_"] * ("_self_" not in entries)]:
        if isinstance(entry, dict):
            stated = {key.split()[-1].lstrip("/"): choice for key, choice in entry.items()}
            file.choices |= stated
            file.yields_to += [*stated] * has_self
        elif entry == "_self_":
            layers, has_self = [*layers, values], True
        elif includes is not None:
            other = path.parent / f"{str(entry).removesuffix('.yaml')}.yaml"
            if other not in (path, *includes) and (entry != "config" or other.exists()):
                included = _load(other, [*includes, path])
                layers.append(included.values)
                file.choices |= included.choices
    with _reading():
        file.values = OmegaConf.to_container(OmegaConf.merge(*layers))  # type: ignore[assignment]
    return file


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeError, OSError) as error:
        raise UsageError(f"a config file cannot be used: {' '.join(str(error).split())}") from None
