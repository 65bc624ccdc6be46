"""task=generate."""

import json
from pathlib import Path
from typing import Annotated, Any

from dpkfc.data.source import Source
from dpkfc.data.storage import locate
from dpkfc.data.tables.rows import TableFile
from dpkfc.data.texts.chats import KEYS, RowError, Template
from dpkfc.data.texts.records import records
from dpkfc.data.texts.text import keys_of
from dpkfc.errors import UsageError
from dpkfc.evaluation.generation import Decoding, continuations
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import require_writable
from dpkfc.files import private_files, write_text
from dpkfc.registry import option, tasks
from dpkfc.releases.synthesis.texts import template_of
from dpkfc.shipping.model import load
from dpkfc.tasks.predict import Encoding, Folder, Quotes, Sheet


@tasks.register("generate")
def generate(
    config: Config,
    *,
    model: Folder,
    input: Annotated[Path, option("a file of prompts, chats or the starts of texts")],
    output: Annotated[Path, option("the JSON Lines file to write")],
    tokens: Annotated[int, option("the most in an answer", gt=0)] = 256,
    temperature: Annotated[float, option("0 takes the likeliest tokens", ge=0)] = 0.0,
    encoding: Encoding = "utf-8",
    quotes: Quotes = None,
    sheet: Sheet = None,
) -> None:
    """Answer each row of a file, and write the rows with their answers, in order."""
    if output.exists():
        raise UsageError(f"task.output={output} is in use. Name a new file, or delete that one.")
    if output.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        raise UsageError(f"task.output={output} would hold JSON Lines. End its name in .jsonl.")
    require_writable(output.absolute().parent)
    trained = load(model)
    source, template = trained.schema.source, template_of(trained.schema)
    if source.is_whole:
        raise UsageError("this model writes whole rows, and answers none. Use task=sample.")
    path = locate(str(input), folder=None)
    file = TableFile(
        path, Source(form="text"), (), encoding, quotes, sheet=sheet, usual=KEYS, records={}
    )
    rows, prompts = _read(file, source, template)
    key = "answer"
    while any(key in row for row in rows):  # such as the true one, to compare with
        key = f"model_{key}"
    if config.dry_run:
        print(f"would write {len(rows):,} answers to {output}")
        return
    module = trained.module.to(choose_device(config))
    decoding = Decoding(
        tokens, config.text.beams, temperature, config.seed, config.physical_batch_size
    )
    answers = continuations(module, template.tokenizer, prompts, decoding, template.length)
    lines = (
        json.dumps(row | {key: x}, ensure_ascii=False) for row, x in zip(rows, answers, strict=True)
    )
    with private_files():
        write_text(output, "".join(f"{line}\n" for line in lines), "task.output")
    print(f"wrote {len(rows):,} answers to {output}, under the key {key}")


def _read(
    file: TableFile, source: Source, template: Template
) -> tuple[list[dict[str, Any]], list[list[int]]]:
    """Read each row whole, and its prompt as tokens. Columns are named as in TRL or in training."""
    rows, prompts = [], []
    for chunk in file.chunks():
        trained = zip(keys_of(source.form), source.texts, strict=True) if source.form else ()
        own = {key: x for key, x in trained if chunk.name_of(x) in chunk.columns}
        whole = records(chunk, {file.headings[name]: name for name in chunk.columns})
        asked = records(chunk, {key: key for key in KEYS} | own)
        for (number, row), (_, cells) in zip(asked, whole, strict=True):
            if source.form in ("messages", "replies") and not isinstance(row["prompt"], list):
                question = [
                    {"role": "user", "content": x} for x in [row["prompt"] or row["text"]] if x
                ]
                row = {"messages": row["messages"] or question}
            try:
                # A benchmark's facts end with the end token, and their run has no form.
                prompts.append(template.prompt(row) + [template.end] * (source.form is None))
                if len(prompts[-1]) >= template.length:
                    raise RowError(
                        f"it leaves no room for an answer in {template.length} tokens. Shorten it"
                    )
            except RowError as error:
                file.problems.add(number, str(error))
            rows.append(file.records[number] if file.records else cells)
    return rows, prompts
