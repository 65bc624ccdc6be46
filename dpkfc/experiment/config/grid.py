"""Expand a command's `key=values` arguments into the points of a grid."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from more_itertools import unique_everseen
from omegaconf import OmegaConf

from dpkfc.errors import UsageError
from dpkfc.experiment.config.builders import CHOOSERS, lacks_option, load_builders, schema_under
from dpkfc.experiment.config.compose import BUDGET, KEYS, Composer, Point
from dpkfc.experiment.config.hydra_keys import is_hydra_key
from dpkfc.experiment.config.overrides import MOST_POINTS, Axes, parse, split
from dpkfc.options import GROUPS, flatten, is_text

_PARAMS = "hydra.sweeper.params."


def grid(composer: Composer, arguments: Sequence[str], multirun: bool = True) -> list[Point]:
    """List a point for each combination of the values."""
    texts = _with_axes_of_files(composer, split(arguments), multirun)
    # An option's type is its builder's to declare, so the keys that choose builders go first.
    options = [key for key in texts if _is_option(key)]
    axes = {key: _values(composer, key, text) for key, text in texts.items() if key not in options}
    schemas = {key: _schemas(composer, key, axes) for key in options}
    for key in options:
        name = key.split(".")[1]
        fields = [x.model_fields[name] for _, x in schemas[key] if name in x.model_fields]
        as_text = bool(fields) and all(
            is_text(name, x) if key.count(".") == 1 else x.annotation == dict[str, str]
            for x in fields
        )
        axes[key] = parse(key, texts[key], as_text, multirun or "sweeps" in texts)
    combinations = itertools.product(*(axes[key] for key in texts))
    points = [
        dict(zip(texts, x, strict=True)) for x in itertools.islice(combinations, MOST_POINTS + 1)
    ]
    if not 0 < len(points) <= MOST_POINTS:
        raise UsageError(f"a grid needs between 1 and {MOST_POINTS} points; check its ranges")
    for key in options:
        points = _only_where_it_exists(key, schemas[key], points)
    return points


def _is_option(key: str) -> bool:
    is_ours = key in (*GROUPS, *KEYS) or key.endswith("._target_")
    return "." in key and key.partition(".")[0] in CHOOSERS and not is_ours


def _values(composer: Composer, key: str, text: str) -> list[Any]:
    plain = key.lstrip("~")
    as_text = (
        is_text(plain, KEYS[plain])
        if plain in KEYS
        else key.startswith("plugins.") or is_hydra_key(key)
    )
    names = sorted(composer.files.options(key)) if key in GROUPS else None
    return parse(key, text, as_text, names=names)


def _schemas(composer: Composer, key: str, axes: Axes) -> list[tuple[Point, Any]]:
    """For each choice of builders on these axes, the options under this key's prefix."""
    prefix, found = key.partition(".")[0], []
    choosers = (*GROUPS, *CHOOSERS[prefix], f"{prefix}._target_")
    keys = [k for k in axes if k in choosers or k.startswith("plugins")]
    for values in itertools.product(*(axes[k] for k in keys)):
        choice = dict(zip(keys, values, strict=True))
        stated = flatten(OmegaConf.to_container(composer.tree(choice)))  # type: ignore[arg-type]
        load_builders(stated)
        with contextlib.suppress(UsageError):  # a name that is unknown or interpolated
            found.append((choice, schema_under(prefix, stated)))
    return found


def _only_where_it_exists(
    key: str, schemas: list[tuple[Point, Any]], points: list[Point]
) -> list[Point]:
    """Take an option from the points whose builder lacks it. If all do, it stays, as an error."""
    name = key.split(".")[1]
    lacking = [choice for choice, schema in schemas if lacks_option(schema, name)]
    if len(lacking) in (0, len(schemas)):
        return points
    for point in points:
        if {chooser: point[chooser] for chooser in lacking[0]} in lacking:
            del point[key]
    return list(unique_everseen(points, repr))


def _with_axes_of_files(
    composer: Composer, texts: dict[str, str], multirun: bool
) -> dict[str, str]:
    """Add the axes under hydra.sweeper.params. One on the command line replaces the file's."""
    named = {x: _values(composer, x, texts[x]) for x in ("sweeps", "experiment") if x in texts}
    if len(named.get("sweeps", [None])) != 1:
        raise UsageError("sweeps takes one name; run one command for each grid")
    if not (named or composer.files.primary):
        return texts
    files = composer.files.chosen(
        {key: values[0] for key, values in named.items() if len(values) == 1}
    )
    params: Mapping[str, Any] = {
        key.removeprefix(_PARAMS): values
        for kind in (("primary", "experiment", "sweeps") if multirun else ("sweeps",))
        for key, values in (files[kind].hydra_keys if kind in files else {}).items()
        if key.startswith(_PARAMS)
    }
    from_files = split(f"{key}={values}" for key, values in params.items())
    if any(texts.get(key, "null") != "null" for key in BUDGET):
        from_files = {key: values for key, values in from_files.items() if key not in BUDGET}
    return from_files | texts
