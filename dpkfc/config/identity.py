"""The run id: the same command finds its own run again."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dpkfc import registry
from dpkfc.config.schema import Config

# Raise this whenever a change to the code alters what an unchanged config computes.
RESULTS_VERSION = 1

_NEVER = {
    *("task", "launcher", "experiment", "wandb", "plugins", "name", "output_root", "data_root"),
    "split_seed",  # where it has an effect, the fingerprint shows it
    *("device", "physical_batch_size", "checkpoint_seconds", "eval_epochs", "rerun", "dry_run"),
}
_PRIVATE_ONLY = {"epsilon", "delta", "noise_multiplier", "clip", "clipping", "privacy", "engine"}
_PUBLIC_ONLY = {"public", "public_options"}
_KRONECKER_ONLY = {"kfac.side", "kfac.probe_loss", "kfac.rank"}


class Fingerprints(NamedTuple):
    """Hashes of the data that a result depends on."""

    private: str
    public: str | None = None


def settings(config: Config) -> dict[str, Any]:
    """The keys that affect this method's result, normalised, by dotted name.

    An option whose name ends in "path" stays out: the fingerprint covers what the file holds.
    """
    tree = config.model_dump(exclude=_NEVER, exclude_defaults=True)
    for parts in (registry.datasets, registry.models, registry.optimizers):
        part = getattr(config, parts.key)
        tree[parts.key] = {"name": part.name} | parts.options(part).model_dump(
            exclude_defaults=True
        )
    ignored = _ignored(config)
    return {
        key.removesuffix(".name"): value
        for key, value in sorted(flatten(tree).items())
        if key not in ignored and key.partition(".")[0] not in ignored and not key.endswith("path")
    }


def _ignored(config: Config) -> set[str]:
    method, ignored = config.method, set()
    if not method.private:
        ignored |= _PRIVATE_ONLY
    if config.trainable != "lora":
        ignored.add("lora_rank")
    if method.preconditioner == "kfac" and config.kfac.side == "input":
        ignored.add("kfac.probe_loss")
    if method.preconditioner == "diagonal" and config.kfac.diagonal_damping:
        ignored.add("kfac.damping")
    # Parts that users register may read any key, so only ours narrow the set.
    by_preconditioner = {
        None: {"kfac"},
        "kfac": {"kfac.diagonal_damping"},
        "diagonal": _KRONECKER_ONLY,
    }
    by_probes = {
        None: _PUBLIC_ONLY,
        "pink": _PUBLIC_ONLY,
        "white": _PUBLIC_ONLY | {"kfac.alpha"},
        "public": {"kfac.alpha"},
    }
    return (
        ignored
        | by_preconditioner.get(method.preconditioner, set())
        | by_probes.get(method.probes, set())
    )


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= (
            flatten(value, f"{prefix}{key}.")
            if isinstance(value, Mapping)
            else {prefix + key: value}
        )
    return flat


def label(config: Config) -> str:
    """The readable part of the id. Unlike the whole, it says nothing of the data."""
    budget = (
        [f"eps{config.epsilon:g}"] if config.epsilon else [f"sigma{config.noise_multiplier or 0:g}"]
    )
    words = [config.dataset.name, config.model.name, config.method.name]
    words += [*(budget if config.method.private else []), f"seed{config.seed}"]
    return "-".join(re.sub(r"[^\w.]", "_", word)[:40] for word in words)


def run_id(config: Config, data: Fingerprints) -> str:
    content = json.dumps([RESULTS_VERSION, settings(config), data], default=str)
    return f"{label(config)}-{hashlib.sha256(content.encode()).hexdigest()[:10]}"
