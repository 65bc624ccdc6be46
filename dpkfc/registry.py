"""Builders by name. A builder's keyword-only arguments are its options in the config.

@models.register("wide")
def wide(data: Data, *, width: Annotated[int, option("hidden units", gt=0)] = 512): ...
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic

from dpkfc.errors import UsageError
from dpkfc.files import expanded
from dpkfc.options import STRICT, Component, option, types_of, validate

__all__ = [
    "clippings",
    "datasets",
    "losses",
    "lr_schedules",
    "mechanisms",
    "metrics",
    "models",
    "optimizers",
    "option",
    "preconditioners",
    "probes",
]

_F = TypeVar("_F", bound=Callable[..., Any])


class Registry:
    """The builders of one kind of part.

    Args:
        key: the config key that chooses one of them.
        homes: the modules of the built-in builders, imported when first needed.
        prefix: the key under which their options are set, if it is not `key`.
    """

    def __init__(self, key: str, homes: Sequence[str] = (), prefix: str = "") -> None:
        self.key, self._homes, self.prefix = key, homes, prefix or key
        self._builders: dict[str, Callable[..., Any]] = {}

    def register(self, name: str) -> Callable[[_F], _F]:
        """Return a decorator that adds a builder under this name."""

        def add(builder: _F) -> _F:
            if self is datasets and not builder.__module__.startswith(("dpkfc.", "functools")):
                self.names()  # or own data could take a benchmark's name, and its seeded noise
            known = self._builders.setdefault(name, builder)
            if known.__module__ != builder.__module__:
                raise UsageError(
                    f"{self.key} '{name}' is taken by {known.__module__}; rename yours"
                )
            self._builders[name] = builder
            return builder

        return add

    def names(self) -> list[str]:
        """List the builders, ours and those of the plugins imported so far."""
        for home in self._homes:
            importlib.import_module(f"dpkfc.{home}")
        return sorted(self._builders)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        for home in self._homes:  # a module of the builder's name spares importing the others
            if home.endswith(f".{name}"):
                importlib.import_module(f"dpkfc.{home}")
        if name not in self._builders and name not in self.names():
            raise UsageError(
                f"{self.key}: nothing is registered as '{name}'. Register it in a module named "
                f"under `plugins`, or choose from: {', '.join(self.names()) or 'none so far'}."
            )
        return self._builders[name]

    def schema(self, name: str) -> type[pydantic.BaseModel]:
        """Describe a builder's options, from its keyword-only arguments."""
        return _schema_of(self[name])

    def options(self, part: Component) -> pydantic.BaseModel:
        """Check a component's options against its builder, and fill in the defaults."""
        return validate(self.schema(part.name), part.model_extra or {}, prefix=f"{self.prefix}.")

    def build(self, part: Component, *arguments: Any) -> Any:
        """Call a component's builder with these arguments and its options."""
        return self[part.name](*arguments, **dict(self.options(part)))


@functools.cache
def _schema_of(builder: Callable[..., Any]) -> type[pydantic.BaseModel]:
    parameters = inspect.signature(builder, eval_str=True).parameters
    fields: dict[str, Any] = {
        name: (
            Any if p.annotation is p.empty else _reading_paths(p.annotation),
            ... if p.default is p.empty else p.default,
        )
        for name, p in parameters.items()
        if p.kind is p.KEYWORD_ONLY
    }
    rules = STRICT | pydantic.ConfigDict(arbitrary_types_allowed=True)
    if hasattr(builder, "takes_any_option"):
        rules["extra"] = "allow"
    return pydantic.create_model("Options", __config__=rules, **fields)


def _reading_paths(annotation: Any) -> Any:
    as_path = pydantic.BeforeValidator(lambda x: expanded(x) if isinstance(x, str) else x)
    return Annotated[annotation, as_path] if Path in types_of(annotation) else annotation


_OWN = ("tables.table", "images.folders", "images.arrays", "texts.text", "hub")
_BUILT_IN = ("builtin", "idx", "cifar", "medical", "synthetic", "corpora", "writing", "flair")
datasets = Registry(
    "dataset",
    [*(f"data.{x}" for x in _OWN), *(f"data.benchmarks.{x}" for x in (*_BUILT_IN, "docvqa"))],
)
models = Registry(
    "model",
    [
        "models.small",
        "models.additive",
        "models.resnet",
        "models.unet",
        "models.vit",
        "models.text",
        "models.lm",
        "models.backbones",
        "models.scattering",
        "models.wavelets",
        "models.t5",
        "releases.posterior.glm",
        "releases.posterior.regression",
        "releases.curve.convcnp",
        "releases.synthesis.marginals",
        "releases.synthesis.mixture",
        "releases.synthesis.aim",
    ],
)
optimizers = Registry("optimizer", ["experiment.assembly.optimizers"])
preconditioners = Registry("method.preconditioner", ["experiment.assembly.methods"], "method")
probes = Registry("method.probes", ["experiment.assembly.methods"], "method")
mechanisms = Registry("privacy", ["experiment.assembly.mechanisms"])
clippings = Registry("clipping", ["experiment.assembly.steps"], "clipping_options")
lr_schedules = Registry("lr_schedule", ["experiment.assembly.steps"], "lr_schedule_options")
losses = Registry("loss", ["experiment.assembly.objective"], "loss_options")
metrics = Registry("metrics", [], "metric_options")
launchers = Registry("launcher", ["experiment.sweep.local", "experiment.sweep.slurm"])
audits = Registry(
    "audit",
    [
        f"audit.{name}"
        for name in ("mechanism", "one_run", "clipbkd", "membership", "file", "provider", "secrets")
    ],
)
_TASKS = (
    *("train", "budget", "benchmark", "analyze", "tune", "select", "audit"),
    *("status", "report", "dashboard", "ledger", "export", "predict", "generate"),
    *("site", "coordinate", "posterior", "synthesize", "curve", "twins"),
)
tasks = Registry("task", [f"tasks.{name}" for name in _TASKS])
