"""Typed options, of which each component's config is made."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dpkfc.errors import UsageError

GROUPS = (
    *("dataset", "model", "method", "privacy", "optimizer"),
    *("experiment", "task", "audit", "launcher", "sweeps"),
)
STRICT = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
_TEXT_NAMES = re.compile(r"\w*path|label|\w*text|image|source|revision")
_Model = TypeVar("_Model", bound=BaseModel)


def option(description: str, *, affects: bool | Callable[[Any], Any] = True, **limits: Any) -> Any:
    """Describe an option, as in `width: Annotated[int, option("hidden units", gt=0)] = 512`.

    Args:
        description: its line in `--help-all`.
        affects: whether it can change a run's result, and so belongs in the run id. A function
            decides that from the run's config.
        limits: pydantic's constraints, such as `gt=0`.
    """
    extra: Any = {"affects": affects}
    return Field(description=description, json_schema_extra=extra, **limits)


def affects_result(field: Any, config: object) -> bool:
    """Evaluate what `option(affects=...)` declared for a field."""
    rule = (field.json_schema_extra or {}).get("affects", True)
    return bool(rule(config) if callable(rule) else rule)


class Node(BaseModel):
    """A frozen, strictly typed group of options."""

    model_config = STRICT

    def only(self, kind: type[_Model], **changes: Any) -> _Model:
        """Cut out the smaller config of a component that this one is composed of."""
        return kind(**{name: getattr(self, name) for name in kind.model_fields} | changes)


class Component(Node):
    """A registered builder's name. The other keys are its options, which the registry checks."""

    model_config = ConfigDict(extra="allow")
    name: str


def validate(schema: type[_Model], values: Mapping[str, Any], prefix: str = "") -> _Model:
    """Check values against a schema, and raise a `UsageError` that names each bad key."""
    try:
        return schema.model_validate(dict(values))
    except ValidationError as error:
        # Of a value that fits no side of "a number, or auto", the number's complaint says more.
        faults = [x for x in error.errors() if x["loc"][-1:] != ("literal['auto']",)]
        problems = [_explain(schema, problem, prefix) for problem in faults]
        raise UsageError("\n".join(dict.fromkeys(problems))) from None


def suggestion(word: str, choices: list[str]) -> str:
    """Suggest the closest choice, in a sentence to append to an error."""
    close = difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def keys_of(schema: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """List the field of every leaf, by dotted key."""
    keys: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        kind = field.annotation
        if not get_args(kind) and isinstance(kind, type) and issubclass(kind, BaseModel):
            keys |= keys_of(kind, f"{prefix}{name}.")
        else:
            keys[prefix + name] = field
    return keys


def _explain(schema: type[BaseModel], problem: Mapping[str, Any], prefix: str) -> str:
    key = prefix + ".".join(x for x in map(str, problem["loc"]) if not x.startswith("constrained-"))
    if problem["type"] == "extra_forbidden":
        hint = suggestion(key, list(keys_of(schema, prefix)))
        return f"unknown key {key}.{hint} --help-all lists every key."
    if problem["type"] == "missing":
        return f"{key} has no value. Set {key}=..."
    if problem["type"] == "model_type" and key in GROUPS:
        return f"{key} is a group. In a YAML file, list 'override /{key}: NAME' under defaults."
    value = problem["input"]
    shown = repr(value) if isinstance(value, str) and problem["type"].endswith("_type") else value
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    return f"{key}={shown} is not valid: {reason}."


def types_of(annotation: Any) -> set[Any]:
    """List the alternatives of a declared type, without None and without annotations."""
    if get_origin(annotation) is Annotated:
        return types_of(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return set().union(*map(types_of, get_args(annotation)))
    return {annotation} - {NoneType}


def is_text(name: str, field: Any) -> bool:
    """Whether an option's value is taken as it is typed, and never read as a number or a list.

    The declared type decides. Only where that allows both does the name count.
    """
    kinds = types_of(field.annotation)
    is_open = not kinds.isdisjoint({Any, str})
    return kinds <= {str, Path} or (is_open and bool(_TEXT_NAMES.fullmatch(name)))


def names_file(name: str, field: Any) -> bool:
    """Whether an option is declared as a `Path`, or is text with a name that ends in "path"."""
    return Path in types_of(field.annotation) or (name.endswith("path") and is_text(name, field))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into one, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
