"""Data frames, and the files of statistics packages, as Arrow's batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from dpkfc.data.source import Source
from dpkfc.data.tables.cells import as_text
from dpkfc.errors import UsageError
from dpkfc.extras import require

PACKAGES = {".dta": "Stata", ".sav": "SPSS", ".zsav": "SPSS", ".sas7bdat": "SAS", ".xpt": "SAS"}


def frame_of(path: Path) -> Any:
    """Read a file of Stata, SPSS or SAS, with its value labels in place of their codes."""
    reader, suffix = require("pyreadstat", "stats"), path.suffix.lower()
    try:
        if suffix == ".xpt":
            return reader.read_xport(path)[0]
        if suffix == ".sas7bdat":  # its labels are in a catalog of their own
            catalog = path.with_suffix(".sas7bcat")
            return reader.read_sas7bdat(path, catalog_file=catalog if catalog.exists() else None)[0]
        frame, about = (reader.read_dta if suffix == ".dta" else reader.read_sav)(path)
    except (reader.ReadstatError, reader.PyreadstatError) as error:
        raise UsageError(
            f"{path} cannot be read as a file of {PACKAGES[suffix]}: {error}."
        ) from None
    for name, labels in about.variable_value_labels.items():
        # Labels such as 0 "no pain" and 10 "worst" only mark points of a scale.
        points = {*labels} & {*range(11), 100}
        marks = () if any(x + 1 in points for x in points) else points
        words = {code: label for code, label in labels.items() if code not in marks}
        frame[name] = frame[name].astype(object).map(lambda x, words=words: words.get(x, x))
    return frame


def batches_of(given: Any, source: Source, texts: Sequence[str] = ()) -> list[pa.RecordBatch]:
    """Turn a data frame, or what makes one, into Arrow's batches.

    A list of strings is a text column.
    """
    import pandas as pd

    is_one_row = isinstance(given, dict) and all(map(pd.api.types.is_scalar, given.values()))
    is_one_row |= isinstance(given, pd.Series) and not texts
    frame = pd.DataFrame([given] if is_one_row else given)
    if len(texts) == 1 == frame.shape[1] and not isinstance(given, pd.DataFrame | dict):
        frame.columns = texts
    columns = []
    for _, column in frame.items():
        if column.dtype.kind in "biuf":
            dense = column.to_numpy() if isinstance(column.dtype, pd.SparseDtype) else column
            columns.append(pa.array(dense, from_pandas=True))
        else:
            cells = column.astype(object).where(column.notna(), None)
            columns.append(pa.array([as_text(x, source) for x in cells], pa.large_string()))
    return pa.table(columns, [*map(str, frame.columns)]).to_batches(2**14)
