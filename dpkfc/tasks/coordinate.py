"""task=coordinate."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import PositiveInt, TypeAdapter, ValidationError
from torch import nn

from dpkfc import migrations
from dpkfc.data import Data, Split
from dpkfc.data.schema import Schema
from dpkfc.data.spelling import listing
from dpkfc.engine.batches import Fetch, map_batch, trainable_parameters
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.assembly.finding import as_stored
from dpkfc.experiment.assembly.plan import user_level
from dpkfc.experiment.assembly.reading import Inputs, named_public, read, reads_public
from dpkfc.experiment.assembly.record import (
    describe,
    initial_result,
    recorder_of,
    statement_of,
)
from dpkfc.experiment.assembly.sites import hash_of, terms_of
from dpkfc.experiment.assembly.training import require_guarantee
from dpkfc.experiment.config.identity import Fingerprints
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.checkpoint import LATEST
from dpkfc.experiment.runs.folder import RunFolder, require_writable
from dpkfc.experiment.runs.session import Session
from dpkfc.experiment.runs.signals import interrupted_by_signals
from dpkfc.files import read_versioned, write_json
from dpkfc.options import Node, flatten
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.schedule import RoundSchedule
from dpkfc.registry import datasets, option, tasks
from dpkfc.releases.federated.coordinator import Federation
from dpkfc.releases.federated.wire import Letter, packed
from dpkfc.tasks.train import claim, is_complete, scorer_of
from dpkfc.terminal import warn

VERSION = 2
FILE = "sites.json"
_Reply = TypeVar("_Reply", bound=Node)


@tasks.register("coordinate")
def coordinate(
    config: Config,
    *,
    public_keys: Annotated[Path, option("a folder with each site's, as NAME.pub")],
    address: Annotated[str, option("the HOST:PORT to listen at")] = "127.0.0.1:9092",
    certificate: Annotated[Path | None, option("for TLS, in PEM form")] = None,
    key: Annotated[Path | None, option("that certificate's private key")] = None,
    timeout: Annotated[float, option("seconds that a round waits for a site", gt=0)] = 600.0,
) -> None:
    """Train a model across real sites, without a row of theirs."""
    from dpkfc.releases.federated import flower

    if not (named := {path.stem: path for path in sorted(public_keys.glob("*.pub"))}):
        raise UsageError(
            f"task.public_keys={public_keys} has no NAME.pub. Put one for each site there."
        )
    require_guarantee(config := _without_files(config, len(named)))
    require_writable(config.sweep_folder)
    link = flower.Link(named, timeout)
    sites = Fingerprints(hash_of(dict.fromkeys(named)))
    config = as_stored(config, lambda _: sites)
    result = initial_result(config, sites)
    folder = RunFolder(config.sweep_folder / result["run_id"])
    remote = partial(_Remote, config, link, folder, [*named])
    if is_complete(config, folder, lambda: remote().data()):
        return
    if config.dry_run:
        print(f"would coordinate {listing([*named])} at {address}")
        return
    with interrupted_by_signals(), contextlib.ExitStack() as held:
        if claim(config, folder, held, lambda: remote().data()):
            held.enter_context(link.serving(address, certificate, key))
            print(f"listening at {address} for {listing([*named], 20)}", flush=True)
            _train(config, remote(), folder, result)


def _without_files(config: Config, sites: int) -> Config:
    """The coordinator reads no file, but a reader's options are checked all the same."""
    has_path = "path" in datasets.schema(config.dataset.name).model_fields
    dataset = config.dataset.model_copy(update={"path": "sites"} if has_path else {})
    counted = config.sites.model_copy(update={"count": sites})
    return config.model_copy(update={"dataset": dataset, "sites": counted})


class _Hello(Node):
    terms: dict[str, Any]


class _Count(Node):
    units: PositiveInt


class _Remote(Federation):
    """Real sites, whose terms are checked once and then kept in the run's folder."""

    def __init__(self, config: Config, link: Any, folder: RunFolder, names: list[str]) -> None:
        self._link, path = link, folder.path / FILE
        if not path.exists():
            replies = link.exchange(Letter("hello").encoded(), names, patient=True)
            terms = _agreed(terms_of(config), {x: _read(_Hello, x, replies[x]) for x in names})
            if config.dataset.user_column and terms["unit"] != "user":
                raise UsageError(
                    "dataset.user is set here, and the sites protect only rows. Give all the same "
                    "study file, and start again. Nothing is spent."
                )
            request = Letter("count", {"terms": hash_of(terms)}).encoded()
            replies = link.exchange(request, names, patient=True)
            units = {name: _read(_Count, name, replies[name]).units for name in names}
            folder.create()
            write_json(path, {"format_version": VERSION, "terms": terms, "units": units})
        agreed = read_versioned(path, VERSION)
        # A study goes on after an upgrade, once its sites have made it too.
        self._terms, self._units = agreed["terms"] | terms_of(config), agreed["units"]
        adapter = TypeAdapter(Schema)  # which fills in the keys that a later version has added
        self._schema = adapter.validate_python(self._terms["schema"])
        self._terms["schema"] = adapter.dump_python(self._schema, mode="json")
        self.are_counted = config.is_sensitive and not migrations.predates_the_count(path)
        level = user_level(config, self._terms["unit"] == "user")
        group = level.rows if level and level.sampling == "examples" else 1
        self.terms, rate = hash_of(self._terms), config.sites.rate
        self.divisors = {
            name: RoundSchedule.at_rate(units, rate, 1).batch_size * group
            for name, units in self._units.items()
        }

    def exchange(
        self, request: bytes, names: Sequence[str], fetch: Fetch | None
    ) -> dict[str, bytes]:
        return self._link.exchange(request, names)

    def finish(self, model: nn.Module) -> None:
        """Send every site the final weights, which ends its run."""
        numbers = packed(trainable_parameters(model).values(), 32)
        letter = Letter("finish", {"terms": self.terms}, numbers).encoded()
        if absent := sorted(self.divisors.keys() - self.exchange(letter, [*self.divisors], None)):
            warn(f"the final weights have not reached {listing(absent)}. Export and send them.")

    def data(self) -> Data:
        """Make data of the sites' form and size, whose one blank row stands for all."""
        schema, count = self._schema, sum(self._units.values())
        data, users = schema.data(), np.arange(count, dtype=np.uint64)
        inputs = map_batch(lambda x: x.new_zeros(()).expand(count, *x.shape[1:]), data.train.inputs)
        shape = () if data.objective == "classification" else (data.classes,)
        targets = data.train.targets.new_zeros(()).expand(count, *shape)
        targets = targets.float() if shape else targets
        rows = Split(inputs, targets, users=users if self._terms["unit"] == "user" else None)
        return replace(data, train=rows)


def _read(kind: type[_Reply], name: str, reply: bytes) -> _Reply:
    try:
        return kind(**Letter.decoded(reply).values)
    except (ValidationError, TypeError):
        raise UsageError(f"site {name} has another version of dpkfc. Install one on all.") from None


def _agreed(own: Mapping[str, Any], hellos: Mapping[str, _Hello]) -> dict[str, Any]:
    first, model = next(iter(hellos.items()))
    expected = dict(own) | {key: model.terms.get(key) for key in ("schema", "unit")}
    ours = flatten(expected)
    for name, hello in hellos.items():
        theirs = flatten(hello.terms)
        for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            whose = f"site {first}" if key.startswith(("schema", "unit")) else "the coordinator"
            values = [json.dumps(terms.get(key))[:200] for terms in (theirs, ours)]
            raise UsageError(
                f"site {name} differs from {whose} in {key}: it has {values[0]}, and not "
                f"{values[1]}. Give all the same study file, and start again. Nothing is spent."
            )
    return expected


def _train(config: Config, sites: _Remote, folder: RunFolder, result: dict[str, Any]) -> None:
    data = sites.data()
    if reads_public(config):
        public = read(config).data.public if config.public_share else named_public(config)
        data = replace(data, public=public)
    inputs = Inputs(data, data, pays=sites.are_counted)
    assembly = assemble(config, inputs, choose_device(config), federation=sites)
    if not (folder.path / LATEST).exists():
        assembly.warm_up()

    def opening(plan: PrivacyPlan | None) -> dict[str, Any]:
        return describe(config, assembly, folder, statement_of(config, plan))

    # Waiting for sites can take long, so a signal stops it at once. Each round is saved already.
    with (recorder := recorder_of(config, folder, result, opening)):
        Session(assembly.release, scorer_of(assembly, data), recorder, set()).run(assembly.model)
