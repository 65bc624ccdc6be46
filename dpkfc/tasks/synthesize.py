"""task=synthesize and task=sample."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from dpkfc.data.spelling import listing
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import require_writable
from dpkfc.files import private_files, write_text, writing
from dpkfc.privacy.streams import Streams
from dpkfc.registry import option, tasks
from dpkfc.releases.synthesis.generator import as_csv, synthetic_set
from dpkfc.releases.synthesis.writing import in_file
from dpkfc.shipping.folder import STATEMENT
from dpkfc.shipping.model import load, parts_of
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
    """Fit a generator to a table, write synthetic sets, and compare them with the real rows."""
    from dpkfc.tasks.comparing import compare

    if output:  # now, and not when the budget is spent
        _require_free(output, None if config.rerun else find(config).folder.path)
    folder = (run := trained(config, "marginals", "mixture", "aim")).folder.path
    first = _write_sets(folder, output or folder / "sets", sets, rows, config.seed)
    with private_files():
        compare(run, load(folder), first)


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
        _write_sets(model, output, sets, rows, seed, rules)


def _require_free(output: Path, model: Path | None) -> None:
    """A folder may be written again only with sets of the same generator."""
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        statements = [x / STATEMENT for x in (output, model) if x and (x / STATEMENT).is_file()]
        if len({x.read_bytes() for x in statements}) != 1 or not statements[1:]:
            raise UsageError(f"{_KEY}={output} is in use. Name a new folder, or delete that one.")
    require_writable(output.absolute())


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
    print(f"\nwrote {sets} synthetic set{'s' * (sets > 1)} and their statement to {output}")
    print(f"their headings count as public: {listing([x.heading for x in schema.source.written])}")
    kept = generator.writer.table.columns
    if empty := [x.heading for x in schema.source.written if not (x.name in kept or x.is_id)]:
        warn(
            "these columns were ignored or have no common values, and are empty: "
            f"{listing(empty, 20)}"
        )
    if manifest.epsilon is None or not manifest.secure_noise:
        warn("these sets have no guarantee, or noise from a seed. Do not share them.")
    return made
