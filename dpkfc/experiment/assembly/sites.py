"""Training across sites: what it rules out, and who keeps which rows in a simulation."""

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from dpkfc.data import Data, Split
from dpkfc.data.holdout import combined
from dpkfc.data.schema import Schema
from dpkfc.data.source import Source
from dpkfc.data.types import digest
from dpkfc.engine.batches import tensors_of
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.mechanisms import build_mechanism
from dpkfc.experiment.assembly.reading import Inputs
from dpkfc.experiment.config.identity import settings
from dpkfc.experiment.config.schema import Config
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy.streams import Streams
from dpkfc.version import __version__


def refuse_across_sites(
    config: Config, inputs: Inputs, preconditioner: Preconditioner | None
) -> None:
    """Raise for whatever sites cannot do, each on its own rows."""
    inputs.require_roles("training across sites")
    reads_rows = preconditioner and (
        preconditioner.releases(1) or preconditioner.reads_private_data
    )
    refused = {
        f"method={config.method.name}": reads_rows or not config.method.private,
        f"privacy={config.privacy.name}": build_mechanism(config).zero_out
        or config.privacy.name == "banded",
        "optimizer=disk": config.optimizer.name == "disk",
        "public_mix": config.public_mix,
        "parent.path": config.parent.path,
        "several processes": Ranks.current().size > 1,
    }
    for name in (name for name, is_set in refused.items() if is_set):
        hint = " For sites without noise, set epsilon=inf." * (not config.method.private)
        raise UsageError(f"{name} does not work across sites. Leave it out.{hint}")


def rows_of_sites(config: Config, rows: Split) -> list[Tensor]:
    """Divide the rows among the simulated sites: as the data says, or by a hash of each unit."""
    count, places = config.sites.count, rows.sites
    if places is None:
        assert count
        keys = rows.content_keys() if rows.users is None else rows.users
        places = combined(keys, Streams.create(config.split_seed).seed("sites")) % np.uint64(count)
    names, numbers = np.unique(places, return_inverse=True)
    if count not in (None, len(names)):
        raise UsageError(f"sites.count={count}, but the data fills {len(names)} sites. Change it.")
    order, sizes = torch.from_numpy(numbers.argsort(kind="stable")), np.bincount(numbers).tolist()
    parts = [*order.split(sizes)]
    if rows.owners is not None and sum(len(rows.owners[x].unique()) for x in parts) > rows.units:
        raise UsageError(
            "a user has rows at several sites, and would be charged by each. Keep one site's rows "
            "of each user, or give them another id at each site and accept that."
        )
    return parts


def units_of_sites(config: Config, rows: Split) -> list[int]:
    """Count the units of each simulated site, or else of all rows."""
    if not config.has_sites or config.sites.role != "simulation":
        return [rows.units]
    return [rows.rows(own).units for own in rows_of_sites(config, rows)]


def noise_factor(config: Config, data: Data) -> float:
    """Compute how many times its sites raise the variance of a run's noise."""
    if not config.has_sites or config.sites.role == "site":
        return 1.0
    count = config.sites.count or len(rows_of_sites(config, data.train))
    return count**2 / (config.sites.per_round or count)


def site_streams(rows: Split, streams: Streams | None) -> Streams:
    """Give a site streams of its own. Seeded ones follow from its rows, in a simulation too."""
    if streams is None:
        return Streams.create(None)
    return streams.branch(f"site {digest(tensors_of(rows.inputs, rows.targets))}")


def terms_of(config: Config, data: Data | None = None) -> dict[str, Any]:
    """List what all sites and their coordinator must agree on. Only sites know the schema."""
    terms = {
        key: value
        for key, value in settings(config).items()
        if key == "dataset.rows_per_user"
        or not (key.startswith("dataset.") or key in ("sites.role", "sites.count"))
    }
    terms["the version of dpkfc"] = __version__
    if data is not None:
        schema = Schema.of(data)  # how a file is spelled is each site's own affair
        source = Source(
            schema.source.labels, schema.source.texts, other_class=schema.source.other_class
        )
        terms["schema"] = TypeAdapter(Schema).dump_python(
            replace(schema, source=source), mode="json"
        )
        terms["unit"] = data.train.unit
    return json.loads(json.dumps(terms))


def hash_of(terms: dict[str, Any]) -> str:
    """Hash the terms, for each request to repeat."""
    return hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()[:16]
