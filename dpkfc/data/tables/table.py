"""`dataset=csv`: a table, whose columns have stated roles or are discovered."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from dpkfc.data.examples import Classes, TestPath, TestShare, Unit
from dpkfc.data.source import Source
from dpkfc.data.spelling import MISSING, DecimalMark, Word, word
from dpkfc.data.storage import locate
from dpkfc.data.tables.reader import TableReader
from dpkfc.data.tables.roles import Roles
from dpkfc.data.tables.rows import TableFile
from dpkfc.data.types import Data, DataRequest, Weighing
from dpkfc.errors import UsageError
from dpkfc.options import flatten
from dpkfc.registry import datasets, option

# A heading with a full stop, such as Age.Years, arrives as a nested key.
_BY_HEADING = BeforeValidator(lambda value: flatten(value) if isinstance(value, dict) else value)
_UNPAID = (
    "dataset.roles={} was found by a run without release=true, or has left the folder of a run of "
    "dpkfc 0.1.0, which holds its cost. It can give rows away. Name the file in a release's "
    "folder, or leave it out, so that this run pays for the roles."
)


@datasets.register("csv")
def table(
    request: DataRequest,
    *,
    path: Annotated[str, option("a CSV, Excel, Parquet, JSON Lines, Stata, SPSS or SAS file")],
    label: Annotated[
        str | list[str] | None, option("the column to predict; for multilabel, several")
    ] = None,
    objective: Annotated[
        Literal["classification", "regression", "multilabel", "density"],
        option("what the label is; density models all columns"),
    ] = "classification",
    ranges: Annotated[dict[str, list[float]], option("as ranges.age=[0,100]"), _BY_HEADING] = {},  # noqa: B006
    dates: Annotated[
        dict[str, list[str]], option("as dates.seen=[2020-01-01,2024-12-31]"), _BY_HEADING
    ] = {},  # noqa: B006
    categories: Annotated[
        dict[str, list[Word]], option("as categories.sex=[f,m]"), _BY_HEADING
    ] = {},  # noqa: B006
    buckets: Annotated[
        dict[str, PositiveInt], option("hashes, as buckets.city=32"), _BY_HEADING
    ] = {},  # noqa: B006
    blanks: Annotated[
        dict[str, list[float]],
        option("a range's codes for missing, as blanks.age=[999]"),
        _BY_HEADING,
    ] = {},  # noqa: B006
    formats: Annotated[
        dict[str, Word], option("for synthesis, as formats.age=0"), _BY_HEADING
    ] = {},  # noqa: B006
    rules: Annotated[list[str], option('for synthesis, as ["discharged >= admitted"]')] = [],  # noqa: B006
    discover: Annotated[bool, option("false leaves out the columns without a role")] = True,
    other: Annotated[list[Word], option("columns that may hold unlisted values")] = [],  # noqa: B006
    ignore: Annotated[list[Word], option("columns to leave out")] = [],  # noqa: B006
    roles: Annotated[Path | None, option("a file of roles, such as a run's roles.yaml")] = None,
    text: Annotated[str | None, option("a column of text")] = None,
    user: Annotated[str | None, option("the column that says whose a row is")] = None,
    weigh: Annotated[
        Literal["rows", "users"], option("with a user, what predictions are calibrated for")
    ] = "rows",
    site: Annotated[str | None, option("the column that says where a row is kept")] = None,
    unit: Unit = None,
    columns: Annotated[
        list[Word] | None, option("the headings, if the file has none; or the keys to read")
    ] = None,
    missing: Annotated[list[Word], option("cells that count as empty")] = [*MISSING],  # noqa: B006
    decimal: Annotated[DecimalMark | None, option("point or comma; settles 1,234")] = None,
    day_first: Annotated[bool | None, option("settles 01/02/2020")] = None,
    sheet: Annotated[str | None, option("of a workbook; null is the first")] = None,
    encoding: Annotated[str, option("of a file with no byte-order mark")] = "utf-8",
    quotes: Annotated[bool | None, option('whether " encloses cells or is plain text')] = None,
    test_path: TestPath = None,
    test_share: TestShare = 0.2,
    classes: Classes = None,
) -> Data:
    """Read a table.

    The roles that are stated cost nothing, and the others are left to discovery.
    """
    features: dict[str, Any] = {"ranges": ranges, "dates": dates, "categories": categories}
    ids = {kind: x for kind, x in {"users": user, "sites": site}.items() if x is not None}
    ignore = [*ignore, *ids.values()]
    for name in (name for name, form in formats.items() if isinstance(form, float)):
        raise UsageError(
            f"dataset.formats.{name} was read as a number, which loses its decimals. Quote it, as "
            f"in \"dataset.formats.{name}='0.00'\"."
        )
    features["formats"] = {name: str(form) for name, form in formats.items()}
    outcome, labels = None, _label_columns(label, objective)
    if objective == "density":  # a label is then a column like any other
        if text is not None or buckets:
            raise UsageError("a synthetic table has no text and no hashes. Ignore those columns.")
        outcome, labels = next(iter(labels), None), ()
        if outcome and classes:
            features["categories"], classes = categories | {outcome: classes}, None
    elif rules:
        raise UsageError("dataset.rules is for task=synthesize. Leave it out.")
    features |= {"buckets": buckets, "blanks": blanks}
    stated = Roles(classes=classes, other=other, ignore=ignore, **features)
    from_file = Roles.read(roles) if roles else Roles()
    source = Source(
        labels=labels,
        texts=() if text is None else (text,),
        header=None if columns is None else tuple(map(str, columns)),
        missing=tuple(map(word, missing)),
        decimal=decimal,
        day_first=day_first,
        outcome=outcome,
        rules=(*rules,),
    )
    needed = [*source.labels, *source.texts, *stated.features, *ids.values()]
    needed += filter(None, [outcome])
    files = [
        TableFile(Path(Path(x).name), source, needed, frame=frame)
        if frame is not None
        else TableFile(
            locate(x, folder=None),
            source,
            needed,
            encoding,
            quotes,
            sheet=sheet if x == path else None,
        )
        for x, frame in ((path, request.frame), (test_path, None))
        if x is not None
    ]
    reader = TableReader(files, stated, from_file, objective, test_share, request, ids, discover)
    data = reader.data()
    objection = reader.objection(is_by_row=unit == "row")
    if from_file.unprotected:
        objection = _UNPAID.format(roles)
    if user is not None and weigh == "rows" and objective != "density":
        data = replace(data, weighing=Weighing())
    return replace(data, cost=from_file.cost, objection=objection or data.objection)


def _label_columns(label: str | list[str] | None, objective: str) -> tuple[str, ...]:
    if label is None:
        if objective != "density":
            raise UsageError("dataset.label has no value. Set dataset.label=...")
        return ()
    if isinstance(label, str):
        label = label.strip("[]").split(",") if objective == "multilabel" else [label]
    if len(label) != 1 and not (label and objective == "multilabel"):
        raise UsageError("dataset.label names one column, unless dataset.objective=multilabel.")
    return tuple(label)
