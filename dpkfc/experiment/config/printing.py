"""What --cfg and --info print."""

from collections.abc import Iterator
from typing import Any

import yaml

from dpkfc.errors import UsageError
from dpkfc.experiment.config.builders import refuse_unknown_options, with_defaults
from dpkfc.experiment.config.compose import typed_overrides
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.config.yaml_files import ROOT, ConfigFiles
from dpkfc.options import flatten, suggestion

INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_FOR_HYDRA = ("output_root", "name", "launcher")


def config_text(config: Config, part: str = "job", package: str | None = None) -> str:
    """Write a config as YAML, or only the node under the dotted key `package`."""
    refuse_unknown_options(config)
    node: Any = with_defaults(config)
    if part == "hydra":
        node = {key: node[key] for key in _FOR_HYDRA}
    known = [*node, *flatten(node)]
    for key in package.split(".") if package and package != "_global_" else ():
        if not (isinstance(node, dict) and key in node):
            raise UsageError(f"--package {package} is no key.{suggestion(str(package), known)}")
        node = node[key]
    return str(yaml.safe_dump(node, sort_keys=False, allow_unicode=True)).removesuffix("...\n")


def info_lines(files: ConfigFiles, config: Config, kind: str) -> Iterator[str]:
    """List where a config comes from."""
    chosen = files.chosen(typed_overrides(config))
    sections = {
        "searchpath": [*map(str, (ROOT / "conf", *files.folders))],
        "defaults": [f"{group}: {file.path}" for group, file in chosen.items()],
        "plugins": [f"{label}: {module}" for label, module in config.plugins.items()] or ["none"],
        "config": config_text(config).splitlines(),
    }
    for title, lines in sections.items():
        if kind.removesuffix("-tree") in ("all", title):
            yield from (f"{title}:", *(f"  {line}" for line in lines))
