"""task=export."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from dpkfc import migrations
from dpkfc.data import schema as schemas
from dpkfc.data.schema import Schema
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.accounts import ledger_of
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.assembly.record import label_exposure
from dpkfc.experiment.assembly.refusals import TUNED, UNLOADABLE
from dpkfc.experiment.config.builders import load_builders
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.config.targets import is_target
from dpkfc.experiment.runs.checkpoint import WEIGHTS, has_intact_weights
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.options import flatten, validate
from dpkfc.privacy.ledger.account import Total
from dpkfc.privacy.statement import with_subject
from dpkfc.registry import option, tasks
from dpkfc.shipping.folder import intact_schema
from dpkfc.shipping.model import finished_result, parts_of_run
from dpkfc.shipping.writing import Format, require_exportable, write_export
from dpkfc.terminal import warn

_IN_THE_CARD = ("unit", "attack_curve", "epsilon_of_change", "noisy_scores")


@tasks.register("export")
def export(
    config: Config,
    *,
    model: Annotated[Path, option("a finished run's folder")],
    output: Annotated[Path, option("the new folder, which may be shared")],
    format: Annotated[
        Format, option("onnx adds model.onnx; adapter or whole is for a language model")
    ] = "auto",
    allow_seeded: Annotated[bool, option("export a run whose guarantee does not hold")] = False,
) -> None:
    """Write what may leave of a run: weights, schema, statement and model card."""
    result, trained = finished_result(model), validate(Config, RunFolder(model).config())
    load_builders(flatten(trained.model_dump()))
    if is_target("model", trained.model.name):
        raise UsageError(UNLOADABLE)
    if (model / schemas.FILE).exists():
        schema = intact_schema(model, result.get("schema_sha256"))
    else:
        schema, result = _of_earlier_version(model, trained, result)
    if fault := _why_unprotected(trained, result) or migrations.fault_of_selection(result, model):
        if not allow_seeded:
            raise UsageError(
                f"{model} {fault}. To export it all the same, add task.allow_seeded=true."
            )
        warn(f"this run {fault}.")
        result |= {"secure_noise": False}
    elif result.get("labels_unprotected"):
        warn(
            "the names of the classes were read from the rows without noise. Check them "
            "before you share."
        )
    parts = parts_of_run(model, result, schema)
    statement = with_subject(parts.statement, result, _total(trained, result))
    if fault:
        statement = statement.replace("\n\n", f"\n\n**This run {fault}.**\n\n", 1)
    require_exportable(parts, output, format)
    if config.dry_run:
        print(f"would export to {output}")
        return
    data = result.get("subject", {}).get("data", result["dataset"])
    about = {key: result.get(key) for key in _IN_THE_CARD}
    write_export(replace(parts, statement=statement), output, {"data": data} | about, format)
    print(f"exported to {output}: {', '.join(sorted(path.name for path in output.iterdir()))}")


def _why_unprotected(trained: Config, result: dict[str, Any]) -> str | None:
    if result["epsilon"] is None:
        return "has no privacy guarantee"
    if not result["secure_noise"]:
        return "drew its noise from a seed, so anyone can regenerate it. Train with release=true"
    options = trained.dataset.model_extra or {}
    held_out = trained.validation or trained.public_share or not options.get("test_path")
    if migrations.predates_the_ledger(result) and held_out and not trained.dataset.is_benchmark:
        return migrations.BY_POSITION
    if trained.trial and not trained.dataset.is_benchmark:
        return f"is a trial of a search. The best {TUNED}"
    if result.get("has_lone_label"):
        return (
            "has a class that one row alone holds, and so gives that row away. State "
            "dataset.classes"
        )
    return None


def _total(trained: Config, result: dict[str, Any]) -> Total | None:
    """The account's total as it is now, or else as it was when the run began."""
    if not result.get("ledger"):
        return None
    then = Total(**result["ledger"])
    totals = [x.total() for x in ledger_of(trained).accounts() if x.name == then.account]
    return max([then, *totals], key=lambda total: total.runs)


def _of_earlier_version(
    folder: Path, trained: Config, result: dict[str, Any]
) -> tuple[Schema, dict[str, Any]]:
    """Such a run saved neither its schema nor the hash of its weights."""
    data = read(trained, public=False, by_position=True).data
    if data.fingerprint != result["data_fingerprint"]:
        raise UsageError(
            f"{folder} has no schema.json, and its data has changed since, so its inputs are "
            "unknown."
        )
    if not has_intact_weights(folder, None):
        raise UsageError(
            f"{folder / WEIGHTS} is damaged. Its training command writes it anew at no cost."
        )
    digest = hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()
    return Schema.of(data), result | {"weights_sha256": digest} | label_exposure(data)
