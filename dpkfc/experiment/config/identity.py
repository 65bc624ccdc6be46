"""The run id: the same command finds its own run again."""

import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from dpkfc import registry
from dpkfc.errors import UsageError
from dpkfc.experiment.config.builders import PARTS, options_under
from dpkfc.experiment.config.schema import Config
from dpkfc.files import expanded
from dpkfc.options import GROUPS, Node, affects_result, flatten, names_file

# Raise this whenever a change to the code alters what an unchanged config computes.
RESULTS_VERSION = 1


class Fingerprints(NamedTuple):
    """Hashes of the data that a result depends on."""

    private: str
    public: str | None = None


def settings(config: Config) -> dict[str, Any]:
    """List the keys that affect this run's result, normalised, by dotted name."""
    tree = _affecting(config, config)
    for prefix in PARTS:
        options = options_under(config, prefix)
        if prefix in tree:
            tree[prefix] = _without_extras(tree[prefix], getattr(config, prefix))
            tree[prefix] |= _recorded(prefix, options, config)
    if "public_options" in tree:  # the fingerprint covers what its files hold
        known = config.public in registry.datasets.names()
        fields = registry.datasets.schema(str(config.public)).model_fields if known else {}
        untyped = FieldInfo(annotation=Any)
        tree["public_options"] = {
            name: value
            for name, value in config.public_options.items()
            if not names_file(name, fields.get(name, untyped))
        }
    for part in (tree["dataset"], tree["model"], tree.get("public_options", {})):
        if isinstance(source := part.get("source"), str):
            part["source"] = _name_or_content(source, by_content=part is tree["model"])
    if config.method.is_oracle:
        tree["noise_of_epsilon"] = tree.pop("epsilon")
    if config.parent.path:
        tree.setdefault("parent", {})["weights"] = weights_digest(config.parent.path)
    named = {f"{group}.name": group for group in GROUPS}
    return {named.get(key, key): value for key, value in sorted(flatten(tree).items())}


def with_settings_of(other: Config, config: Config) -> Config:
    """Copy a config with another's settings. Its files, places and task stay as they are."""
    fields = Config.model_fields
    taken = {name: x for name, x in other if affects_result(fields[name], other)}
    for name in ("dataset", "public_options", "parent"):  # the same command names the same data
        taken.pop(name, None)
    return config.model_copy(update=taken)


def _without_extras(values: dict[str, Any], node: Node | dict[str, Any]) -> dict[str, Any]:
    fields = type(node).model_fields if isinstance(node, Node) else {}
    return {name: value for name, value in values.items() if name in fields}


def _recorded(prefix: str, options: BaseModel, config: Config) -> dict[str, Any]:
    """A builder's options. No path is recorded: a data set's fingerprint covers its files."""
    values, fields = _affecting(options, config), type(options).model_fields
    values |= {
        name: x
        for name, x in options
        if isinstance(x, Path) and name in fields and affects_result(fields[name], config)
    }
    for name in [name for name in values if name in fields and names_file(name, fields[name])]:
        path = values.pop(name)
        if prefix != "dataset" and isinstance(path, Path) and path.is_file():
            values[name] = f"file {_file_digest(path, path.stat().st_mtime_ns)}"
        elif prefix != "dataset":
            values[name] = f"path {hashlib.sha256(str(path).encode()).hexdigest()[:12]}"
    return values


def _affecting(node: BaseModel, config: Config) -> dict[str, Any]:
    """The options that declare an effect under this config, unless they are at their default."""
    values = node.model_dump(exclude_defaults=True)
    for name, field in type(node).model_fields.items():
        if not affects_result(field, config):
            values.pop(name, None)
        elif name in values and isinstance(child := getattr(node, name), Node):
            values[name] = _affecting(child, config)
    return values


@functools.cache
def _name_or_content(source: str, by_content: bool) -> str:
    """A name on the hub stands for itself. A folder's path is not recorded."""
    folder = expanded(source.removeprefix("local-dir:"))
    if not os.path.isdir(folder):  # noqa: PTH112 (pathlib's raises on a long name)
        return source
    if not by_content:
        return "folder"
    total = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return f"folder {total.hexdigest()[:12]}"


def weights_digest(run_folder: str) -> str:
    """Hash a finished run's weights."""
    path = expanded(run_folder) / "model.safetensors"
    try:
        return _file_digest(path, path.stat().st_mtime_ns)
    except OSError as error:
        raise UsageError(
            f"parent.path={run_folder} has no weights to read ({error.strerror}). Name the folder "
            "of a finished run."
        ) from None


@functools.lru_cache(maxsize=16)
def _file_digest(path: Path, written_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def label(config: Config) -> str:
    """Make the readable part of the id. Unlike the whole, it says nothing of the data."""
    words = [config.dataset.name, config.model.name, config.method.name]
    if config.method.private and config.epsilon:
        words.append(f"{'noise_of_' * config.method.is_oracle}eps{config.epsilon:g}")
    elif config.method.private:
        words.append(f"sigma{config.noise_multiplier:g}")
    if config.method.private and config.privacy.name not in ("auto", "gaussian"):
        words.append(config.privacy.name)
    words.append(f"seed{config.seed}")
    return "-".join(re.sub(r"[^\w.]", "_", word)[:40] for word in words)


def run_id(config: Config, data: Fingerprints) -> str:
    """Name a run by its settings and its data, unless it is stored under a name already."""
    if config._stored_id:
        return config._stored_id
    content = json.dumps([RESULTS_VERSION, settings(config), data], default=str)
    return f"{label(config)}-{hashlib.sha256(content.encode()).hexdigest()[:10]}"
