"""Find the YAML files of each group, ours and the user's, and compose them with Hydra."""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import Overrides, _create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import GroupDefault, InputDefault
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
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
    values: dict[str, Any]
    choices: dict[str, Any]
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

    def default(self, group: str, has_texts: bool, has_masks: bool) -> Any:
        """Name a group's default. A data set may have another for texts, which a task overrules."""
        key, own = f"default_{group}", self.files["dataset"].values
        if self.tree.dataset.get("name") == "text":  # only a model that writes reads it
            return own.get(key, self.tree[key])
        if has_masks and group == "model":
            return "unet"
        if has_texts and self.tree[key] == own.get(key, self.tree[key]):
            return self.tree.get(f"{key}_for_texts", self.tree[key])
        return self.tree[key]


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
        own = (flatten(self.primary.values) if self.primary else {}) | {**point}
        for groups in (DEFAULTED[:1], DEFAULTED[1:]):  # Hydra lets no group choose a later one
            composed = self._compose((*choices, *later.items()))
            has_texts = bool(own.get("dataset.text", composed.tree.dataset.get("text")))
            objective = own.get("dataset.objective", composed.tree.dataset.get("objective"))
            kinds = has_texts, objective == "segmentation"
            later |= {x: composed.default(x, *kinds) for x in groups if chosen[x] is None}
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
        file = _primary_file(path)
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


class _Repository(ConfigRepository):
    """Hydra's reader of the files beside `path`.

    The groups' files and our config.yaml read as empty. They are composed apart, in our order and
    for each point, since a run must know which of its values the user stated.
    """

    def __init__(self, path: Path) -> None:
        hydra.version.setbase("1.3")
        self.config_search_path = create_config_search_path(str(path.parent))
        super().__init__(self.config_search_path)
        self._folder = path.parent
        has_own_config = path.name != "config.yaml" and self.config_exists("config")
        self._empty = set() if has_own_config else {"config"}

    def load_config(self, config_path: str) -> Any:
        if config_path in self._empty:
            return ConfigResult("dpkfc", config_path, OmegaConf.create(), {"package": None})
        loaded = super().load_config(config_path)
        if loaded is None:
            return None
        if not isinstance(loaded.config, DictConfig):
            raise UsageError(
                f"{self._folder / config_path} must hold keys and their values, and not a list"
            )
        self._empty |= {f"{group}/{x}" for group, x in _choices(loaded.defaults_list or ()).items()}
        return loaded


def _choices(entries: Iterable[InputDefault]) -> dict[str, Any]:
    return {str(x.group).lstrip("/"): x.value for x in entries if isinstance(x, GroupDefault)}


def _group_file(group: str, path: Path) -> ConfigFile:
    """Without the header, Hydra files a file's keys under the name of its group."""
    loaded = _Repository(path).load_config(path.name)
    values: Any = OmegaConf.to_container(loaded.config)
    if loaded.header["package"] != "_global_":
        if group in (*OPTIONAL_GROUPS, *values):
            raise UsageError(
                f"{path} must begin with the line '# @package _global_', with nothing before it, "
                "not even a byte-order mark."
            )
        values = {group: values}
    return ConfigFile(path, values, _choices(loaded.defaults_list))


def _primary_file(path: Path) -> ConfigFile:
    """Have Hydra follow a file's defaults list, and merge it with the files that it includes.

    `hydra.compose` cannot: it refuses a choice from a group that our config.yaml lists unless that
    has `override`, and refuses `override` unless the file includes ours.
    """
    repository = _Repository(path)
    overrides = Overrides(repository, [])
    with _reading(), warnings.catch_warnings(action="ignore"):  # `_self_` may be left out
        entries, _ = _create_defaults_list(
            repository, path.name, overrides, prepend_hydra=False, skip_missing=True
        )
        loader = ConfigLoaderImpl(repository.config_search_path)
        merged = loader._compose_config_from_defaults_list(entries, repository)
    values: Any = OmegaConf.to_container(merged)
    choices = overrides.override_choices | overrides.known_choices
    # Hydra's result has no place for a group that is null or ??? until a command chooses from it.
    listed = repository.load_config(path.name).defaults_list
    later = itertools.dropwhile(lambda entry: not entry.is_self(), listed)
    return ConfigFile(path, values, choices, [*_choices(later)])


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except RecursionError:
        raise UsageError("a config file cannot be used: it includes itself") from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError) as error:
        raise UsageError(f"a config file cannot be used: {' '.join(str(error).split())}") from None
