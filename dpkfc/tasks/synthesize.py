"""task=synthesize and task=sample."""

from pathlib import Path
from typing import Annotated

import torch

from dpkfc.data.spelling import listing
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.discovery import as_trained
from dpkfc.experiment.assembly.finding import Run, find
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import require_writable
from dpkfc.files import private_files, write_text, writing
from dpkfc.privacy.streams import Streams
from dpkfc.registry import option, tasks
from dpkfc.releases.synthesis.cells import in_file
from dpkfc.releases.synthesis.generator import as_csv, synthetic_set
from dpkfc.shipping.folder import STATEMENT
from dpkfc.shipping.model import Model, load, parts_of
from dpkfc.tasks.train import trained
from dpkfc.terminal import warn

Sets = Annotated[int, option("the number of files", gt=0, le=10_000)]
Rows = Annotated[
    int | None, option("of each; null is the noisy count of those trained on", gt=0, le=50_000_000)
]
_KEY, _MOST_COMPARED = "task.output", 50_000


@tasks.register("synthesize")
def synthesize(
    config: Config,
    *,
    sets: Sets = 1,
    rows: Rows = None,
    output: Annotated[Path | None, option("the folder to share; null is in the run's")] = None,
) -> None:
    """Fit a generator to a table, write synthetic sets, and compare them with the real rows."""
    if output:  # now, and not when the budget is spent
        _require_free(output, None if config.rerun else find(config).folder.path)
    folder = (run := trained(config, "mixture", "aim")).folder.path
    _write_sets(folder, output or folder / "sets", sets, rows, config.seed)
    with private_files():
        _compare(config, run, load(folder))


@tasks.register("sample")
def sample(
    config: Config,
    *,
    model: Annotated[Path, option("an exported generator, or its run's folder")],
    output: Annotated[Path, option("the folder to write")],
    sets: Sets = 1,
    rows: Rows = None,
) -> None:
    """Write further sets from a fitted generator. Each `seed` gives others."""
    _require_free(output, model)
    if config.dry_run:
        print(f"would write {sets} sets to {output}")
    else:
        # Its own stream, or it would repeat the sets that task=synthesize wrote.
        _write_sets(model, output, sets, rows, Streams.create(config.seed).seed("further sets"))


def _require_free(output: Path, model: Path | None) -> None:
    """A folder may be written again only with sets of the same generator."""
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        statements = [x / STATEMENT for x in (output, model) if x and (x / STATEMENT).is_file()]
        if len({x.read_bytes() for x in statements}) != 1 or not statements[1:]:
            raise UsageError(f"{_KEY}={output} is in use. Name a new folder, or delete that one.")
    require_writable(output.absolute())


def _write_sets(source: Path, output: Path, sets: int, rows: int | None, seed: int) -> None:
    model, manifest = load(source), parts_of(source).manifest
    generator, schema = model.generator, model.schema
    with writing(output, _KEY):
        output.mkdir(parents=True, exist_ok=True)
    write_text(output / STATEMENT, model.statement, _KEY)
    schema.save(output, _KEY)
    for number in range(1, sets + 1):
        made = synthetic_set(generator, rows, Streams.create(seed).seed("set", number))
        cells = {in_file(heading): [*map(in_file, texts)] for heading, texts in made.items()}
        write_text(output / f"set{number}.csv", as_csv(cells, schema.source.separator), _KEY)
    print(f"\nwrote {sets} synthetic set{'s' * (sets > 1)} and their statement to {output}")
    print(f"their headings count as public: {listing([x.heading for x in schema.source.written])}")
    kept = generator.coding.table.columns
    if empty := [x.heading for x in schema.source.written if not (x.name in kept or x.is_id)]:
        warn(
            "these columns were ignored or have no common values, and are empty: "
            f"{listing(empty, 20)}"
        )
    if manifest.epsilon is None or not manifest.secure_noise:
        warn("these sets have no guarantee, or noise from a seed. Do not share them.")


def _compare(config: Config, run: Run, model: Model) -> None:
    from dpkfc.experiment.report.synthetic import comparison_page

    data, generator = as_trained(run), model.generator
    coins, coding = torch.Generator().manual_seed(config.seed), generator.coding
    some = torch.randperm(len(data.train), generator=coins)[:_MOST_COMPARED]
    inputs, _ = data.fetcher(data.train, torch.device("cpu"))(some)
    real = coding.codes(torch.as_tensor(inputs))
    if coding.table.columns and len(real) >= 10:
        made = generator.sample(len(real), coins, coins)
        write_text(run.folder.path / "comparison.html", comparison_page(coding, real, made))
        print(f"compared with the real rows, NOT PRIVATE: {run.folder.path / 'comparison.html'}")
