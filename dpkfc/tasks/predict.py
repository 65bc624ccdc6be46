"""task=predict and task=evaluate."""

import csv
import io
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from dpkfc.data.spelling import DecimalMark, Word
from dpkfc.engine.batches import IGNORED
from dpkfc.errors import UsageError
from dpkfc.escape import spreadsheet
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import finite
from dpkfc.experiment.runs.progress import no_better_than_a_constant, score_lines
from dpkfc.files import private_files, write_json, write_text
from dpkfc.registry import option, tasks
from dpkfc.shipping.inputs import NewRows, Reader
from dpkfc.shipping.masks import require_place, write_masks
from dpkfc.shipping.model import Model, load
from dpkfc.terminal import print_table, warn

Folder = Annotated[Path, option("an exported model, or a finished run's folder")]
Input = Annotated[Path, option("a table, a .npz file, or images, scans or sounds")]
Columns = Annotated[list[Word] | None, option("the headings, if the table has none")]
Decimal = Annotated[DecimalMark | None, option("point or comma; null is as in training")]
DayFirst = Annotated[bool | None, option("settles 01/02/2020; null is as in training")]
Encoding = Annotated[str, option("of a file with no byte-order mark")]
Quotes = Annotated[bool | None, option('whether " encloses cells or is plain text')]
Sheet = Annotated[str | None, option("of a workbook; null is the first")]
_READING = re.compile(r"dataset\.(?=columns|decimal|day_first|encoding|quotes|sheet)")


@tasks.register("predict")
def predict(
    config: Config,
    *,
    model: Folder,
    input: Input,
    output: Annotated[Path, option("the CSV file to write; for masks, a folder or a .npz file")],
    keep: Annotated[list[Word], option("columns to copy into it, such as an id")] = [],  # noqa: B006
    columns: Columns = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = "utf-8",
    quotes: Quotes = None,
    sheet: Sheet = None,
) -> None:
    """Write a row of predictions for each row of the input, in order, or a mask for each."""
    trained = _loaded(config, model, columns, decimal, day_first)
    if trained.schema.objective == "segmentation":
        _predict_masks(config, trained, input, output, model)
        return
    _require_free(output, input, model)
    if output.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl", ".gz"):
        raise UsageError(f"task.output={output} would hold CSV. End its name in .csv.")
    reader = Reader(
        trained.schema, keep=[*map(str, keep)], encoding=encoding, quotes=quotes, sheet=sheet
    )
    rows = _read(reader, input)
    chances = trained.predictions(rows)
    decided, classes = trained.decisions(chances), trained.classes or []
    table: dict[str, Any] = {**rows.kept, "prediction": decided}
    if decided.ndim == 2:
        table["prediction"] = [";".join(itertools.compress(classes, row)) for row in decided]
    table |= {f"probability_{name}": chances[:, place] for place, name in enumerate(classes)}
    if rows.unseen:
        table["unseen"] = [";".join(rows.unseen.get(row, ())) for row in range(len(chances))]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_cell, table))
    writer.writerows(map(_cell, row) for row in zip(*table.values(), strict=True))
    if not config.dry_run:
        with private_files():
            write_text(output, text.getvalue(), "task.output")
    print(f"{'would write' if config.dry_run else 'wrote'} {len(chances):,} rows to {output}")


@tasks.register("evaluate")
def evaluate(
    config: Config,
    *,
    model: Folder,
    input: Input,
    output: Annotated[Path | None, option("a JSON file for the scores")] = None,
    columns: Columns = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = "utf-8",
    quotes: Quotes = None,
    sheet: Sheet = None,
) -> None:
    """Score a model on labelled rows. The scores have no privacy guarantee."""
    if output:
        _require_free(output, input, model)
    trained = _loaded(config, model, columns, decimal, day_first)
    reader = Reader(
        trained.schema, with_targets=True, encoding=encoding, quotes=quotes, sheet=sheet
    )
    rows = _read(reader, input)
    scores = {f"test_{name}": score for name, score in trained.scores(rows).items()}
    assert rows.targets is not None
    labels = rows.targets[rows.targets != IGNORED] if rows.targets.ndim == 1 else rows.targets
    print(f"{len(labels):,} rows, scored without noise")
    print_table(
        (), ((name.removeprefix("test "), x) for name, x in score_lines(scores, "test").items())
    )
    if len(labels.unique()) == 1:
        warn("all these rows have the same label, so the scores say little")
    elif doubt := no_better_than_a_constant(scores):
        warn(doubt.partition(". More")[0])
    if output and not config.dry_run:
        write_json(output, {"format_version": 1} | finite(scores), "task.output")


def _predict_masks(config: Config, trained: Model, source: Path, output: Path, model: Path) -> None:
    if source.suffix.lower() == ".npz":
        _require_free(output, source, model)
    require_place(output, source)
    rows = _read(Reader(trained.schema), source)
    if not config.dry_run:
        with private_files():
            write_masks(trained, rows, source, output)
    print(f"{'would write' if config.dry_run else 'wrote'} {len(rows.stored):,} masks to {output}")


def _loaded(
    config: Config, folder: Path, columns: Columns, decimal: Decimal, day_first: DayFirst
) -> Model:
    """Load a model, and let its schema say how the new file is written."""
    model = load(folder)
    model.module.to(choose_device(config))
    stated: dict[str, Any] = {"decimal": decimal, "day_first": day_first}
    for key, value in stated.items():
        if value is None and (inherited := getattr(model.schema.source, key)) is not None:
            print(f"reading with task.{key}={str(inherited).lower()}, as in training")
    stated["header"] = tuple(map(str, columns)) if columns else None
    source = replace(model.schema.source, **{k: x for k, x in stated.items() if x is not None})
    model.schema = replace(model.schema, source=source)
    return model


def _read(reader: Reader, path: Path) -> NewRows:
    try:
        return reader.read(path)
    except UsageError as error:  # the reader names the options of training
        raise UsageError(_READING.sub("task.", str(error))) from None


def _require_free(output: Path, source: Path, model: Path) -> None:
    if output.is_dir() or not output.resolve().parent.is_dir():
        raise UsageError(f"task.output={output} must name a file, in a folder that exists")
    if output.resolve() == source.resolve() or (
        output.exists() and output.resolve().parent == model.resolve()
    ):
        raise UsageError(
            f"task.output={output} would replace the input or a file of the model. Name another."
        )


def _cell(value: object) -> str:
    """A plain number, such as the class -1, cannot be a formula."""
    if not isinstance(value, str):
        return f"{value:.10g}"
    return value if re.fullmatch(r"-?\d+(\.\d+)?", value) else spreadsheet(value)
