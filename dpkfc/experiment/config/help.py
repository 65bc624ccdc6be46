"""The text of `--help`, drawn from the YAML files, the schema and the registered builders."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from dpkfc import registry
from dpkfc.experiment.config.builders import CHOOSERS, LIGHT_PARTS, schema_under
from dpkfc.experiment.config.compose import KEYS
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.config.yaml_files import ConfigFiles
from dpkfc.options import GROUPS, flatten, keys_of

_USAGE = """\
Differentially private deep learning with DP-KFC.

  dpkfc [GROUP=NAME ...] [KEY=VALUE ...]         one run
  dpkfc -m KEY=A,B 'seed=range(5)' ...           a sweep over every combination
"""
_MAIN_KEYS = ("epsilon", "delta", "release", "seed", "lr", "clip", "batch_size", "epochs", "name")
_MAIN_GROUPS = {
    "dataset": "csv for your table; text, npz, image_folder, hf; or a benchmark, as mnist",
    "model": "logreg, mlp, cnn, bert, ...",
    "method": "dp_kfac_pink, dp_sgd, nonprivate, ...",
    "task": "train, export, predict, report, tune, audit, posterior, synthesize, ...",
    "launcher": "local or slurm, for a sweep",
}
_MORE = """
  dpkfc dataset=csv dataset.path=visits.csv dataset.label=readmitted epsilon=1

  --help-all               every group, key and flag
  task=NAME --help         the keys of one task
  --cfg job                the config that a command would run with"""
_FLAGS = """\
  -m, --multirun           run a sweep
  -cd, --config-dir DIR    also look for groups and modules in DIR
  -cn, --config-name NAME  lay NAME.yaml over the groups; -cp, --config-path DIR says where it is
  -c, --cfg job            print the composed config and stop; -p, --package KEY prints a part
  -i, --info               print the files and plugins that are used, and stop
  -h, --help               the main keys; with task=NAME, those of that task
  --hydra-help             what Hydra's own keys mean here
  --version                print the version
"""
HYDRA_HELP = """\
Hydra's own keys, and what they mean here:

  hydra.run.dir=DIR, hydra.sweep.dir=DIR   output_root and name: each run gets a folder inside DIR
  hydra.job.name=NAME                      name
  hydra.mode=MULTIRUN                      -m
  hydra.searchpath=[file://DIR]            --config-dir DIR
  hydra/launcher=submitit_slurm            launcher=slurm
  hydra/launcher=basic|joblib|submitit_local   launcher=local
  hydra.launcher.KEY                       launcher.KEY
  hydra.sweeper.params, in a file          the values of a sweep

Any other is refused with the name of what to use in its place."""
_SHIPPED = ("device", "physical_batch_size")
# The keys beside their own that these tasks read. The others read those of a training run.
_READ_BY = {
    "report": ("name", "output_root", "dry_run"),
    "status": ("name", "output_root"),
    "dashboard": ("name", "wandb.mode", "wandb.project", "wandb.entity", "dry_run"),
    "ledger": ("dataset.ledger", "ledger_root"),
    "export": ("dry_run",),
    "predict": _SHIPPED,
    "evaluate": _SHIPPED,
}


def help_text(files: ConfigFiles, config: Config) -> str:
    """Write the text of `--help`, with a config's values."""
    if config.task.name != "train":
        return "\n".join(_task(files, config))
    keys = (_option(f"  {key}", getattr(config, key), KEYS[key], 26) for key in _MAIN_KEYS)
    groups = (_line(f"  {x}={getattr(config, x).name}", _MAIN_GROUPS[x], 26) for x in _MAIN_GROUPS)
    return "\n".join([_USAGE, *keys, "", *groups, _MORE])


def all_keys(files: ConfigFiles, config: Config) -> str:
    """Write the text of `--help-all`, with a config's values."""
    groups = (line for group in GROUPS for line in _group(files, group))
    return "\n".join([_USAGE, _FLAGS, *groups, "Keys", *_keys(config)])


def _task(files: ConfigFiles, config: Config) -> Iterator[str]:
    name, values = config.task.name, flatten(config.model_dump())
    path = files.options("task").get(name)
    yield f"dpkfc task={name} [KEY=VALUE ...]: {_first_comment(path) if path else ''}\n"
    yield from _options(registry.tasks.schema(name), "task", values)
    yield from (_option(f"  {key}", values[key], KEYS[key]) for key in _READ_BY.get(name, ()))
    if name == "audit":
        yield from ("", *_group(files, "audit"))
    if name not in _READ_BY:
        yield "\nIt also reads the keys of a training run, which `dpkfc --help-all` lists."


def _group(files: ConfigFiles, group: str) -> Iterator[str]:
    # The options of the light parts are listed under "Keys".
    builders = None if group in LIGHT_PARTS else CHOOSERS.get(group, {}).get(f"{group}.name")
    yield f"{group}="
    for name, path in sorted(files.options(group).items()):
        yield _line(f"  {name}", _first_comment(path))
        if builders and name in builders.names():
            yield from _options(builders.schema(name), group, {}, indent=6)
    yield ""


def _keys(config: Config) -> Iterator[str]:
    values = flatten(config.model_dump())
    for prefix in LIGHT_PARTS:
        yield from _options(schema_under(prefix, values), prefix, values)
    for key, field in KEYS.items():
        if field.description:
            yield _option(f"  {key}", values.get(key, {}), field)


def _options(schema: Any, prefix: str, values: dict[str, Any], indent: int = 2) -> Iterator[str]:
    for key, field in keys_of(schema, f"{prefix}.").items():
        default = "?" if field.is_required() else field.default
        yield _option(" " * indent + key, values.get(key, default), field)


def _option(key: str, value: Any, field: Any, width: int = 37) -> str:
    shown = json.dumps(value) if value is None or isinstance(value, bool) else value
    description = field.description or ""
    if get_origin(field.annotation) is Literal:
        description += f" ({'|'.join(map(str, get_args(field.annotation)))})"
    return _line(f"{key}={shown}", description, width)


def _line(left: str, right: str, width: int = 37) -> str:
    return f"{left:<{width}} {right}".rstrip()


def _first_comment(path: Path) -> str:
    comments = [line for line in path.read_text("utf-8").splitlines() if line.startswith("#")]
    return next((line.lstrip("# ") for line in comments if "@package" not in line), "")
