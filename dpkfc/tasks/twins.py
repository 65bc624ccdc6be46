"""task=combine and task=twins."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from natsort import natsorted
from torch import Tensor

from dpkfc import registry
from dpkfc.data import Split
from dpkfc.data.schema import FILE, Schema
from dpkfc.data.source import Source
from dpkfc.data.spelling import column_name, listing, word
from dpkfc.data.tables.columns import Categories, Columns, Range
from dpkfc.errors import UsageError
from dpkfc.escape import spreadsheet
from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.finding import digest_of
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.assembly.sites import rows_of_sites
from dpkfc.experiment.config.schema import Config
from dpkfc.files import expanded, private_files, write_text, writing
from dpkfc.models.design import Design, Family
from dpkfc.privacy.streams import Streams
from dpkfc.registry import option, tasks
from dpkfc.releases.synthesis.generator import as_csv, synthetic_set
from dpkfc.releases.synthesis.twins import Rows, combine, fit, log_likelihood
from dpkfc.releases.synthesis.writing import Writer, in_file
from dpkfc.shipping.inputs import Reader
from dpkfc.terminal import print_table

Kind = Annotated[Family | None, option("null is logistic for two categories, else linear")]
CAVEAT = (
    "NOT PRIVATE for the local rows, which this fit reads without noise. Its intervals are not "
    "calibrated: they leave out the twins' privacy noise and the generator's bias."
)


@dataclass(frozen=True)
class _Analysis:
    """A regression of one column of a schema on the others."""

    schema: Schema
    table: Columns
    label: str
    family: Family
    design: Design

    @classmethod
    def of(cls, schema: Schema, label: str | None, family: Family | None) -> "_Analysis":
        table, label = schema.encoder, column_name(label or schema.source.outcome or "")
        assert isinstance(table, Columns)
        role = table.columns.get(label)
        is_binary = isinstance(role, Categories) and len(role.listed) == 2
        family = family or ("logistic" if is_binary else "linear")
        if not (is_binary if family == "logistic" else isinstance(role, Range)):
            raise UsageError(
                f"a {family} regression needs dataset.label to be a column with "
                f"{'two categories' if family == 'logistic' else 'a range'}, among "
                f"{listing([*table.columns], 20)}."
            )
        others = Columns({name: x for name, x in table.columns.items() if name != label})
        return cls(schema, table, label, family, Design.of(others, 0))

    def read(self, given: Any, source: Source, **reading: Any) -> Rows:
        schema = replace(self.schema, source=source)
        return self.rows(torch.from_numpy(Reader(schema, **reading).read(given).stored))

    def for_files(self) -> "_Analysis":
        """Expect the apostrophe that a published set has before a category such as +ve."""
        escaped = {
            name: replace(role, listed=tuple(map(in_file, role.listed)))
            for name, role in self.table.columns.items()
            if isinstance(role, Categories)
        }
        table = Columns({**self.table.columns, **escaped})
        return replace(self, schema=replace(self.schema, encoder=table))

    def rows(self, stored: Tensor) -> Rows:
        """Rows without an outcome are left out."""
        features, role = self.table.decode(stored).double(), self.table.columns[self.label]
        start = self.table.starts[[*self.table.columns].index(self.label)]
        before, own, after = features.tensor_split([start, start + role.slots + 1], 1)
        has_outcome, y = own[:, :2].sum(1) > 0, own[:, 1]
        if isinstance(role, Range):
            has_outcome, y = own[:, 1] == 0, own[:, 0]
            y = role.low + (y + 1) * (role.high - role.low) / 2 if self.family == "poisson" else y
        return Rows(self.design.rows(torch.cat([before, after], 1))[has_outcome], y[has_outcome])


@tasks.register("combine")
def combine_twins(
    config: Config,
    *,
    twins: Annotated[list[str], option("the other parties' folders of sets", min_length=1)],
    family: Kind = None,
    output: Annotated[Path | None, option("a CSV file for the coefficients")] = None,
) -> None:
    """Fit a regression to your own rows and other parties' synthetic ones."""
    if config.dataset.name != "csv":
        raise UsageError("task=combine reads your own table. Add dataset=csv dataset.path=FILE.")
    folders, options = [*map(expanded, twins)], dict(registry.datasets.options(config.dataset))
    schemas = _agreeing(folders)
    analysis = _Analysis.of(schemas[0], options["label"], family)
    files = [natsorted(folder.glob("set*.csv")) for folder in folders]
    if (count := min(map(len, files))) < 2:
        raise UsageError(
            "Rubin's rules need two sets or more from each party. Ask for task.sets=20."
        )
    source = Source(
        labels=(),
        texts=(),
        header=options["columns"] and tuple(map(str, options["columns"])),
        missing=tuple(map(word, options["missing"])),
        decimal=options["decimal"],
        day_first=options["day_first"],
    )
    own = analysis.read(
        options["path"], source, encoding=options["encoding"], quotes=options["quotes"]
    )
    sets = [
        [analysis.for_files().read(path, _as_written(schema)) for path in paths[:count]]
        for paths, schema in zip(files, schemas, strict=True)
    ]
    role, scale, shift = analysis.table.columns[analysis.label], 1.0, 0.0
    if isinstance(role, Range) and analysis.family == "linear":
        scale, shift = (role.high - role.low) / 2, (role.high + role.low) / 2
    found = combine(analysis.family, own, sets, analysis.design.units * scale)
    found.estimate[0] += shift
    columns = torch.stack([found.estimate, found.variance.sqrt(), *found.interval()], 1)
    is_seen = torch.cat([own.x, *(x[0].x for x in sets)]).any(0)
    named = zip(analysis.design.names, columns.tolist(), is_seen, strict=True)
    rows = [[name, *(f"{x:.4g}" for x in row)] for name, row, is_it in named if is_it]
    heading = ["coefficient", "estimate", "se", "2.5%", "97.5%"]
    print(f"{analysis.family} regression of {analysis.label}, with {count} sets of each party\n")
    print_table(heading, rows)
    print(f"\n{CAVEAT}")
    if output and not config.dry_run:
        if output.resolve() == expanded(options["path"]).resolve():
            raise UsageError(f"task.output={output} would replace your table. Name another file.")
        _save(output, [*heading, "note"], [[*row, CAVEAT] for row in rows], "task.output")


def _agreeing(folders: Sequence[Path]) -> list[Schema]:
    if lacking := [x for x in folders if not (x / FILE).is_file()]:
        raise UsageError(f"{lacking[0]} has no {FILE}. Name a folder that task=synthesize wrote.")
    schemas = [*map(Schema.load, folders)]
    tables: list[Any] = [getattr(x.encoder, "columns", {}) for x in schemas]
    for folder, table in zip(folders, tables, strict=True):
        differing = [x for x in table | tables[0] if table.get(x) != tables[0].get(x)]
        if differing or not table:
            raise UsageError(
                f"{folder} and {folders[0]} have different roles for {listing(differing)}. The "
                "parties must synthesize with one file of roles, as dataset.roles=FILE."
            )
    return schemas


def _as_written(schema: Schema) -> Source:
    return Writer(Columns({}), schema.source).reading


@tasks.register("twins")
def compare_twins(
    config: Config,
    *,
    sets: Annotated[int, option("that each site publishes", ge=2)] = 20,
    family: Kind = None,
) -> None:
    """Simulate twins across the sites of one table, and score local, twin and pooled fits."""
    if config.release or config.model.name != "mixture" or config.dry_run:
        raise UsageError(
            "task=twins reads the data without noise, and simulates mixtures. Set release=false, "
            "leave model and dry_run out, and guard its output as you guard the data."
        )
    data = (inputs := read(config).require_roles("task=twins")).data
    if not (config.has_sites and data.test):
        raise UsageError("task=twins needs dataset.site or sites.count, and dataset.test_share")
    analysis = _Analysis.of(Schema.of(data), None, family)
    parties = sorted(map(data.train.rows, rows_of_sites(config, data.train)), key=len, reverse=True)
    alone = config.model_copy(
        update={
            "sites": config.sites.model_copy(update={"count": None}),
            "dataset": config.dataset.model_copy(update={"site": None}),
        }
    )

    def published(number: int, rows: Split) -> list[Rows]:
        seed = Streams.create(config.seed).seed("party", number) % 2**40  # no two share noise
        own = replace(inputs, data=replace(data, train=rows))
        assembly = assemble(alone.model_copy(update={"seed": seed}), own, CPU)
        assembly.release.fit(data.fetcher(rows, CPU))
        print(f"site {number + 1} of {len(parties)} has published", flush=True)
        made: Any = assembly.model
        return [
            analysis.read(synthetic_set(made, None, n), _as_written(analysis.schema))
            for n in range(sets)
        ]

    twins = [published(*party) for party in enumerate(parties)]
    *real, test = (analysis.rows(torch.as_tensor(x.inputs)) for x in (*parties, data.test))
    family, plain = analysis.family, torch.eye(test.x.shape[1]).double()
    pooled, scores = fit(family, *real)[0], []
    for n, own in enumerate(real):
        shared = combine(family, own, twins[:n] + twins[n + 1 :], plain).estimate
        fits = fit(family, own)[0], shared, pooled
        scores.append([float(log_likelihood(family, x, test).mean()) for x in fits])
    cells = [[str(n), str(len(rows))] for n, rows in enumerate(parties, 1)] + [["mean", ""]]
    means = [statistics.fmean(column) for column in zip(*scores, strict=True)]
    for row, numbers in zip(cells, [*scores, means], strict=True):
        row.extend(f"{x:.4f}" for x in numbers)
    print("\ntest log-likelihood of a row; not private\n")
    print_table(heading := ["site", "rows", "local", "twins", "pooled"], cells)
    path = config.sweep_folder / "nonprivate" / f"twins-{digest_of(config, sets, family)}.csv"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    _save(path, heading, cells, "output_root")
    print(f"saved to {path}")


def _save(path: Path, heading: list[str], rows: list[list[str]], key: str) -> None:
    columns = [*zip(*([spreadsheet(name), *rest] for name, *rest in rows), strict=True)]
    with private_files():
        write_text(path, as_csv(dict(zip(heading, map(list, columns), strict=True)), ","), key)
