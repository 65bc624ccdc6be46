"""Hydra's `_target_`: a class or a function that builds a part, named by its import path."""

import inspect
import pydoc
from collections.abc import Callable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig

from dpkfc import registry
from dpkfc.errors import UsageError
from dpkfc.options import GROUPS

# Each group's registry, and the names of the arguments that its builders get.
_BUILDERS = {
    "dataset": (registry.datasets, ("request",)),
    "model": (registry.models, ("data",)),
    "optimizer": (registry.optimizers, ("params", "lr")),
}
TARGET_GROUPS = tuple(_BUILDERS)
_POSITIONAL = "positional"  # stands for _args_, as no option may begin with an underscore


def name_after_targets(tree: DictConfig, is_lr_typed: bool) -> None:
    """Rewrite each group's node that has a `_target_`, so that its `name` is that import path."""
    for group in GROUPS:
        if not (isinstance(node := tree.get(group), DictConfig) and "_target_" in node):
            continue
        if group not in _BUILDERS:
            raise UsageError(
                f"{group}._target_ is not used: only {', '.join(_BUILDERS)} take one. Register a "
                "builder instead, as docs/extending.md shows."
            )
        node.name = node.pop("_target_")
        for key in ("_partial_", "_convert_", "_recursive_"):
            node.pop(key, None)
        if "_args_" in node:
            node[_POSITIONAL] = node.pop("_args_")
        if group == "optimizer" and "lr" in node:
            rate = node.pop("lr")
            tree.lr = tree.lr if is_lr_typed else rate


def register_target(group: str, name: object) -> None:
    """If a part's name is an import path, register a builder that calls what is there."""
    builders, given = _BUILDERS[group]
    if isinstance(name, str) and "." in name and name not in builders.names():
        builders.register(name)(_builder(group, name, given))


def is_target(group: str, name: str) -> bool:
    """Whether a part is built by a `_target_`."""
    return "." in name and _BUILDERS[group][0][name].__module__ == __name__


def _builder(group: str, path: str, given: tuple[str, ...]) -> Callable[..., Any]:
    """Wrap a target, so that its own parameters are the options."""
    if not callable(target := pydoc.locate(path)):
        raise UsageError(
            f"{group}._target_={path} names no class or function. Check it, and install its "
            "module or pass the folder that holds it with --config-dir."
        )
    parameters = inspect.signature(target).parameters

    def build(*arguments: Any, **options: Any) -> Any:
        stated = {"_args_": options.pop(_POSITIONAL), "_target_": path} | {
            name: value
            for name, value in options.items()
            if value is not getattr(parameters.get(name), "default", _unset) and value is not _unset
        }
        ours = {name: x for name, x in zip(given, arguments, strict=True) if name in parameters}
        try:
            return instantiate(stated, _partial_=True, _convert_="all")(**ours)
        except (InstantiationException, TypeError) as error:
            reason = " ".join(str(error).split())
            raise UsageError(f"{group}._target_={path} cannot be built: {reason}") from error

    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, keyword, default=_unset if p.default is p.empty else p.default)
        for name, p in parameters.items()
        if name not in given and p.kind in (p.POSITIONAL_OR_KEYWORD, keyword) and name[0] != "_"
    ]
    options.append(inspect.Parameter(_POSITIONAL, keyword, default=()))
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        build.takes_any_option = True  # type: ignore[attr-defined]
    build.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    return build


def _unset() -> None:
    """The default of a parameter that has none, since `_args_` may give it."""
