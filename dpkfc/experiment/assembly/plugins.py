"""The code outside dpkfc that a run depends on."""

import hashlib
import sys
import warnings
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.config.targets import TARGET_GROUPS, is_target

_PINNED = ("torch", "dp-accounting", "opacus")


def outside_code(config: Config) -> dict[str, str]:
    """Hash what a job uses but its copy of dpkfc lacks. It refuses to run if that changes."""
    installed = (name for name in _PINNED if any(metadata.distributions(name=name)))
    versions = {name: metadata.version(name) for name in installed}
    return versions | {str(path): digest for path, digest in _hashes(config).items()}


def plugin_code(config: Config) -> dict[str, str]:
    """Hash each file of a config's plugins, by a name that does not show where they are."""
    places = [place.parent for place in plugin_places(config)]
    return {
        str(path.relative_to(next(filter(path.is_relative_to, places)))): digest[:16]
        for path, digest in _hashes(config).items()
    }


def warn_of_changed_code(config: Config, result: Mapping[str, Any] | None) -> None:
    """Say so if a plugin has been edited since a stored run began."""
    before, now = (result or {}).get("plugin_code") or {}, plugin_code(config)
    if changed := [name for name, digest in before.items() if now.get(name, digest) != digest]:
        warnings.warn(
            f"the code in {', '.join(changed)} has changed since stored runs began, so their "
            "results are from the earlier code. Add rerun=true, or choose a new name, to run it.",
            stacklevel=1,
        )


def _hashes(config: Config) -> dict[Path, str]:
    return {
        path: hashlib.sha256(path.read_bytes()).hexdigest()
        for place in plugin_places(config)
        # A lone module may import the modules beside it.
        for path in (place.rglob("*.py") if place.is_dir() else place.parent.glob("*.py"))
    }


def plugin_places(config: Config) -> list[Path]:
    """Find each plugin's file or, if it is in a package, that package's folder."""
    parts = {group: getattr(config, group).name for group in TARGET_GROUPS}
    targets = [name for group, name in parts.items() if is_target(group, name)]
    modules = [sys.modules[name.partition(".")[0]] for name in config.plugins.values()]
    for module in (sys.modules[name.partition(".")[0]] for name in targets):
        if "site-packages" not in str(module.__file__):  # torch is not the user's to edit
            modules.append(module)
    return [Path(place) for m in modules for place in getattr(m, "__path__", [str(m.__file__)])]
