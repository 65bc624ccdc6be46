"""task=synthesize and task=sample."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from dpkfc.data.spelling import listing
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.assembly.finding import Run, find
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.findings import Findings
from dpkfc.experiment.runs.folder import require_writable
from dpkfc.files import private_files, write_text, writing
from dpkfc.privacy.streams import Streams
from dpkfc.registry import option, tasks
from dpkfc.releases.synthesis.generator import as_csv, synthetic_set
from dpkfc.releases.synthesis.texts import synthetic_texts
from dpkfc.releases.synthesis.writing import in_file
from dpkfc.shipping.folder import STATEMENT, Manifest
from dpkfc.shipping.model import Model, load, parts_of
from dpkfc.tasks.train import trained
from dpkfc.terminal import warn

Sets = Annotated[int, option("the number of files", gt=0, le=10_000)]
Rows = Annotated[
    int | None, option("of each; null is the noisy count of those trained on", gt=0, le=50_000_000)
]
_KEY = "task.output"


@tasks.register("synthesize")
def synthesize(
    config: Config,
    *,
    sets: Sets = 1,
    rows: Rows = None,
    output: Annotated[Path | None, option("the folder to share; null is in the run's")] = None,
) -> None:
    """Fit a generator to a table or to texts, write sets, and compare them with the real rows."""
    from dpkfc.tasks import comparing, comparing_texts

    if output:  # now, and not when the budget is spent
        _require_free(output, None if config.rerun else find(config).folder.path)
    writes = config.dataset.name == "text"
    run = trained(config, *(config.model.name,) if writes else ("marginals", "mixture", "aim"))
    model, output = load(run.folder.path), output or run.folder.path / "sets"
    if writes:
        texts = _write_texts(
            config,
            model,
            output,
            sets,
            rows or _units(run),
            config.seed,
            parts_of(run.folder.path).manifest,
        )
        with private_files():
            comparing_texts.compare(run, model, texts)
    else:
        first = _write_sets(run.folder.path, output, sets, rows, config.seed)
        with private_files():
            comparing.compare(run, model, first)


@tasks.register("sample")
def sample(
    config: Config,
    *,
    model: Annotated[Path, option("an exported generator, or its run's folder")],
    output: Annotated[Path, option("the folder to write")],
    sets: Sets = 1,
    rows: Rows = None,
    rules: Annotated[list[str], option("that the rows obey, beside the generator's own")] = [],  # noqa: B006
) -> None:
    """Write further sets from a fitted generator. Each `seed` gives others."""
    _require_free(output, model)
    if config.dry_run:
        print(f"would write {sets} sets to {output}")
    else:
        # Its own stream, or it would repeat the sets that task=synthesize wrote.
        seed = Streams.create(config.seed).seed("further sets")
        if not parts_of(model).schema.source.is_whole:
            _write_sets(model, output, sets, rows, seed, rules)
        elif rules or not rows:
            raise UsageError("for texts, give task.rows, and leave task.rules out")
        else:
            _write_texts(config, load(model), output, sets, rows, seed, parts_of(model).manifest)


def _require_free(output: Path, model: Path | None) -> None:
    """A folder may be written again only with sets of the same generator."""
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        statements = [x / STATEMENT for x in (output, model) if x and (x / STATEMENT).is_file()]
        if len({x.read_bytes() for x in statements}) != 1 or not statements[1:]:
            raise UsageError(f"{_KEY}={output} is in use. Name a new folder, or delete that one.")
    require_writable(output.absolute())


def _units(run: Run) -> int:
    """The noisy count of the units. Without one, a run takes their number as public."""
    return sum(Findings.load(run.folder).counts or [run.inputs.data.train.units])


def _write_texts(
    config: Config, model: Model, output: Path, sets: int, rows: int, seed: int, manifest: Manifest
) -> list[dict[str, Any]]:
    """Write the files, and return the rows of the first."""
    with writing(output, _KEY):
        output.mkdir(parents=True, exist_ok=True)
    write_text(output / STATEMENT, model.statement, _KEY)
    module = model.module.to(choose_device(config))
    for number in range(sets, 0, -1):
        made = synthetic_texts(module, model.schema, rows, Streams.create(seed).seed("set", number))
        lines = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in made)
        write_text(output / f"set{number}.jsonl", lines, _KEY)
        if len(made) < rows:
            warn(f"set {number} lacks {rows - len(made):,} rows, which kept coming out wrongly")
    _announce(output, sets, manifest)
    return made


def _announce(output: Path, sets: int, manifest: Manifest) -> None:
    print(f"\nwrote {sets} synthetic set{'s' * (sets > 1)} and their statement to {output}")
    if manifest.epsilon is None or not manifest.secure_noise:
        warn("these sets have no guarantee, or noise from a seed. Do not share them.")


def _write_sets(
    source: Path, output: Path, sets: int, rows: int | None, seed: int, rules: Sequence[str] = ()
) -> dict[str, list[str]]:
    """Write the files, and return the cells of the first."""
    model, manifest = load(source), parts_of(source).manifest
    generator, schema = model.generator, model.schema
    with writing(output, _KEY):
        output.mkdir(parents=True, exist_ok=True)
    write_text(output / STATEMENT, model.statement, _KEY)
    schema.save(output, _KEY)
    for number in range(sets, 0, -1):
        made = synthetic_set(generator, rows, Streams.create(seed).seed("set", number), rules=rules)
        cells = {in_file(heading): [*map(in_file, texts)] for heading, texts in made.items()}
        write_text(output / f"set{number}.csv", as_csv(cells, schema.source.separator), _KEY)
    _announce(output, sets, manifest)
    print(f"their headings count as public: {listing([x.heading for x in schema.source.written])}")
    kept = generator.writer.table.columns
    if empty := [x.heading for x in schema.source.written if not (x.name in kept or x.is_id)]:
        warn(
            "these columns were ignored or have no common values, and are empty: "
            f"{listing(empty, 20)}"
        )
    return made
