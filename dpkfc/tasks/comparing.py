"""Compare a synthetic set with the file that its generator was fitted to."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from dpkfc import registry
from dpkfc.data import Data, Split
from dpkfc.data.storage import locate
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.rows import TableFile
from dpkfc.evaluation.nearest import Nearness, nearness
from dpkfc.experiment.assembly.discovery import as_trained
from dpkfc.experiment.assembly.finding import Run
from dpkfc.experiment.report.synthetic import comparison_page
from dpkfc.files import write_text
from dpkfc.releases.synthesis.fidelity import Fidelity
from dpkfc.shipping.inputs import Reader
from dpkfc.shipping.model import Model

_MOST_COMPARED, _MOST_ATTACKED = 50_000, 2000


def compare(run: Run, model: Model, made: Mapping[str, Sequence[str]]) -> None:
    """Write `comparison.html` for the cells of a set, and print its gist."""
    writer, path = model.generator.writer, run.folder.path / "comparison.html"
    headings = {x.name: x.heading for x in writer.source.written if x.name in writer.table.columns}
    real = _real_cells(run, model, headings)
    own = {heading: made[heading][:_MOST_COMPARED] for heading in headings.values()}
    if min(len(next(iter(real.values())).codes), len(next(iter(own.values())))) < 10:
        return
    fidelity, attack = Fidelity(real, writer.chunk(own).columns), _attack(run, model, own)
    target = headings.get(writer.source.outcome or "", [*own][-1])
    write_text(path, comparison_page(fidelity, target, attack))
    print(f"\ncompared with the real rows, NOT PRIVATE: {path}")
    print(f"{fidelity.impossible:.1%} of the synthetic rows could not be real")
    for fault in [x for x in fidelity.faults if x.share >= 0.005][:5]:
        print(f"  {fault.share:.1%}: {fault.text}")


def _real_cells(run: Run, model: Model, headings: Mapping[str, str]) -> dict[str, Cells]:
    """Read some of the real rows, in random order."""
    options, source = dict(registry.datasets.options(run.config.dataset)), model.schema.source
    reading: dict[str, Any] = {key: options[key] for key in ("encoding", "quotes", "sheet")}
    file, parts = (
        TableFile(locate(options["path"], folder=None), source, [*headings], **reading),
        [],
    )
    for chunk in file.chunks():
        texts = (chunk[x].texts.take(chunk[x].codes).cast(pa.large_string()) for x in headings)
        parts.append(pa.table([*texts], [*headings.values()]))
    table = pa.concat_tables(parts)
    table = table.take(np.random.default_rng(0).permutation(len(table))[:_MOST_COMPARED])
    source = replace(source, missing=model.generator.writer.reading.missing)
    return {x: Cells(table[x].combine_chunks(), source) for x in headings.values()}


def _attack(run: Run, model: Model, made: Mapping[str, Sequence[str]]) -> Nearness | None:
    if (data := as_trained(run)).test.units < 20:
        return None
    with warnings.catch_warnings(action="ignore"):  # of the cells that say "other"
        schema = replace(model.schema, source=model.generator.writer.reading)
        stored = Reader(schema).read(pd.DataFrame(made)).stored
    members, others = (_features(data, x.one_row_each()) for x in (data.train, data.test))
    return nearness(members, others, torch.as_tensor(data.prepare(torch.from_numpy(stored))))


def _features(data: Data, split: Split) -> torch.Tensor:
    some = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:_MOST_ATTACKED]
    return torch.as_tensor(data.fetcher(split, torch.device("cpu"))(some)[0])
