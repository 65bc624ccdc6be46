"""Which registered builders a config chooses, and the options that it gives them."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
from more_itertools import always_iterable

from dpkfc import registry
from dpkfc.errors import UsageError
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.config.targets import TARGET_GROUPS, register_target
from dpkfc.options import Component, Node, flatten, validate
from dpkfc.registry import Registry

# The key under which options are set -> the keys that choose the builders which share them.
CHOOSERS: dict[str, dict[str, Registry]] = {
    "dataset": {"dataset.name": registry.datasets},
    "model": {"model.name": registry.models},
    "optimizer": {"optimizer.name": registry.optimizers},
    "method": {
        "method.preconditioner": registry.preconditioners,
        "method.probes": registry.probes,
        "method.output_probes": registry.probes,
    },
    "privacy": {"privacy.name": registry.mechanisms},
    "clipping_options": {"clipping": registry.clippings},
    "lr_schedule_options": {"lr_schedule": registry.lr_schedules},
    "loss_options": {"loss": registry.losses},
    "metric_options": {"metrics": registry.metrics},
    "public_options": {"public": registry.datasets},
    "task": {"task.name": registry.tasks},
    "audit": {"audit.name": registry.audits},
    "launcher": {"launcher.name": registry.launchers},
}
_PLAIN: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(pydantic.JsonValue)
# The builders of a run's own parts.
PARTS = [x for x in CHOOSERS if x not in ("public_options", "task", "audit", "launcher")]
# Those that are checked with the config. The others may be slow to import, and come later.
LIGHT_PARTS = [x for x in PARTS if x not in ("dataset", "model", "optimizer")]


def load_builders(values: Mapping[str, Any]) -> None:
    """Import the plugins and the `_target_`s that `values`, by dotted key, name."""
    for key, module in values.items():
        try:
            if key.startswith("plugins."):
                if not all(part.isidentifier() for part in str(module).split(".")):
                    raise ModuleNotFoundError("it is no module's name")
                importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(
                f"{key}={module} cannot be imported ({error}). Install it, or pass the folder that "
                "holds it with --config-dir."
            ) from None
    for group in TARGET_GROUPS:
        register_target(group, values.get(f"{group}.name"))


def schema_under(prefix: str, values: Mapping[str, Any]) -> type[pydantic.BaseModel]:
    """Join the options of the builders that `values`, by dotted key, choose under a prefix."""
    schemas = (
        builders.schema(str(name))
        for key, builders in CHOOSERS[prefix].items()
        for name in always_iterable(values.get(key))
    )
    return _joined(*dict.fromkeys(schemas))


def lacks_option(schema: type[pydantic.BaseModel], name: str) -> bool:
    """Whether these builders would refuse an option of this name."""
    return name not in schema.model_fields and schema.model_config["extra"] != "allow"


def options_under(config: Config, prefix: str) -> pydantic.BaseModel:
    """Check the options under a prefix against the builders that share it."""
    heads = {key.partition(".")[0] for key in CHOOSERS[prefix]}
    schema = schema_under(prefix, flatten(config.model_dump(include=heads)))
    ours = getattr(type(getattr(config, prefix)), "model_fields", {})
    for name in schema.model_fields.keys() & ours:
        warnings.warn(
            f"{prefix}.{name} is a key of dpkfc's own, so your builder's option of that "
            "name always has its default. Rename the option.",
            stacklevel=1,
        )
    return validate(schema, _given(config, prefix), f"{prefix}.")


def refuse_unknown_options(config: Config) -> None:
    """Check the names of all options, and not whether those that are needed are there."""
    for prefix in _in_use(config):
        schema = schema_under(prefix, flatten(config.model_dump()))
        if any(lacks_option(schema, name) for name in _given(config, prefix)):
            options_under(config, prefix)


def _in_use(config: Config) -> list[str]:
    return [*PARTS, "launcher", "task", *["audit"] * (config.task.name == "audit")]


def with_defaults(config: Config) -> dict[str, Any]:
    """Write out a config, with the default of each option that its builders have."""
    values = config.model_dump()
    for prefix in _in_use(config):
        for name, field in schema_under(prefix, flatten(values)).model_fields.items():
            with contextlib.suppress(ValueError):  # it is required, or YAML cannot hold it
                values[prefix].setdefault(name, _PLAIN.validate_python(_listed(field.default)))
    return values


def _listed(value: Any) -> Any:
    if isinstance(value, tuple):
        return [*value]
    return str(value) if isinstance(value, Path) else value


def build(config: Config, builders: Registry, name: str, *arguments: Any) -> Any:
    """Call a builder with those options under its prefix that it declares."""
    declared = builders.schema(name).model_fields
    own = {key: x for key, x in _given(config, builders.prefix).items() if key in declared}
    return builders.build(Component(name=name, **own), *arguments)


@functools.cache
def _joined(*schemas: type[pydantic.BaseModel]) -> type[pydantic.BaseModel]:
    return pydantic.create_model("Options", __base__=schemas or Node)


def _given(config: Config, prefix: str) -> Mapping[str, Any]:
    node = getattr(config, prefix)
    return node if isinstance(node, dict) else node.model_extra or {}
