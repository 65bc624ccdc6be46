"""The model card of an exported model. Its scores on held-out rows are noisy ones."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dpkfc.data.schema import Schema
from dpkfc.data.spelling import listing
from dpkfc.data.tables.columns import Categories, Range
from dpkfc.data.tables.encoding import table_of
from dpkfc.data.texts.codes import code_line
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.escape import markdown
from dpkfc.evaluation.noisy import in_words
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.privacy.statement import attack_section
from dpkfc.shipping.sketches import effects_section
from dpkfc.shipping.usage import usage_sections

_BY_USER = (
    " They average over users, as the training does, so a user with many rows counts for less than "
    "those rows do. If such users differ from the others, the scores and the model's probabilities "
    "are off for a random row."
)
_WHOLE = """from transformers import pipeline

writer = pipeline("text-generation", "THIS_FOLDER")"""
# Unlike transformers, peft loads the base at the revision that the adapter names.
_WITH_PEFT = """from peft import AutoPeftModelForCausalLM
from transformers import pipeline

model = AutoPeftModelForCausalLM.from_pretrained("THIS_FOLDER", dtype="float32")
writer = pipeline("text-generation", model, tokenizer="THIS_FOLDER")"""


def model_card(schema: Schema, weights: Path, about: Mapping[str, Any]) -> str:
    """Write `README.md`: what the model predicts, what it reads, and how to use it."""
    output = f"one of {listing(schema.class_names or range(schema.classes), 50)}"
    if schema.objective == "classification" and schema.source.labels:
        output = f"{schema.source.labels[0]}, as {output}"
    elif schema.objective == "multilabel":
        output = output.replace("one of", "any of", 1)
    elif schema.objective == "segmentation":
        output = f"a mask, with {output} at each position"
    elif schema.target_range:
        ends = "from {:g} to {:g}".format(*schema.target_range)
        output = f"the number {listing(schema.source.labels)}, which it has learnt {ends}"
    elif schema.objective == "next_token":
        output = "the next token of a text"
    risks, promise = (
        "",
        "**It has no privacy guarantee, so it must not be shared if its data is sensitive.**",
    )
    if about["epsilon"] is not None and about["secure_noise"]:
        unit = "user, with all of their rows" if about.get("unit") == "user" else "training row"
        promise = (
            f"It is differentially private for each {unit}, with epsilon "
            f"{format_epsilon(about['epsilon'])} at delta {about['delta']:g}. That leaves out "
            "other runs on the data."
        )
        risks = _risks(about)
    if schema.objective == "density":
        return f"""# A generator of {markdown(about["data"])}

This is dpkfc's {markdown(about["model"]["name"])} model, which writes synthetic rows.
{promise} [The privacy statement](privacy.md) says what that covers. Any number of sets is free:

```
dpkfc task=sample task.model=THIS_FOLDER task.sets=4 task.output=sets
```

In Python, `dpkfc.load("THIS_FOLDER").sample()` gives a data frame. Synthetic rows keep only the
patterns that the model has learnt, so do not take a test's p-value on them at face value.
{risks}"""
    if schema.objective == "next_token" and isinstance(schema.encoder, Tokenized):
        return _language_card(schema, about, promise, risks)
    inputs = "\n".join(f"- {markdown(line)}" for line in _inputs(schema))
    effects = effects_section(schema, weights) if about["model"]["name"] == "additive" else ""
    return f"""# A model of {markdown(about["data"])}

This is dpkfc's {markdown(about["model"]["name"])} model, which predicts {markdown(output)}.
It was trained with dpkfc. {promise} [The privacy statement](privacy.md) says what that covers.

## What it reads

{inputs}

## How well it predicts

{_scores(about)}
{effects}{risks}
{usage_sections(schema, about)}
## Limits

Evaluate the model on your own labelled data before you rely on it. The noise that protects the
training data hides small groups most, so check the groups that matter to you.
"""


def _language_card(schema: Schema, about: Mapping[str, Any], promise: str, risks: str) -> str:
    source, is_adapter = schema.source, about["weights"] != "model.safetensors"
    kind = f"an adapter for {markdown(about['model'].get('source', about['model']['name']))}"
    command = (
        "task=generate task.model=THIS_FOLDER task.input=prompts.jsonl task.output=answers.jsonl"
    )
    asked = (
        '[{"role": "user", "content": "Hello"}]'
        if source.form in ("messages", "replies")
        else '"The"'
    )
    if source.is_whole:
        command = "task=sample task.model=THIS_FOLDER task.rows=100 task.output=sets"
        first = source.code_counts[0][0] if source.code_counts else ()
        asked = json.dumps(code_line(source.codes, first)).replace("`", r"\x60")
    return f"""# A language model of {markdown(about["data"])}

This is {kind if is_adapter else "a whole causal language model"}, trained with dpkfc.
{promise} [The privacy statement](privacy.md) says what that covers. The base model's own training
data is not covered, and a fact that many rows repeat can be learnt.
{risks}
## How to use it

With transformers{" and peft" * is_adapter} alone:

```python
{_WITH_PEFT if is_adapter else _WHOLE}
print(writer({asked}, max_new_tokens=40))
```

With dpkfc:

```
dpkfc {command}
```

It was trained on at most {schema.stored_shape[0]} tokens of a row.
Like any such model, it makes things up.
"""


def _scores(about: Mapping[str, Any]) -> str:
    if (scores := about.get("noisy_scores")) is None:
        return "This run has released no scores, and its exact ones are not private."
    if not scores:
        return "This run held out too few rows for scores that stand out of the noise."
    rows = "".join(f"\n| {name} | {x} |" for name, x in in_words(scores).items())
    return (
        f"These scores are from held-out rows, with noise, and may be published with the model. "
        "Each 95% interval allows for that noise and for the choice of rows."
        f"{_BY_USER * (about.get('unit') == 'user')}"
        f"\n\n| | |\n|---|---|{rows}"
    )


def _risks(about: Mapping[str, Any]) -> str:
    if not (curve := about.get("attack_curve")):
        return ""
    unit = "user" if about["unit"] == "user" else "row"
    return (
        f"\n## What an attacker can do\n\n{attack_section(curve, unit)}\n\nFor changing one "
        f"{unit}, which is what hides an attribute of someone who is known to be in the data, "
        f"epsilon is {format_epsilon(about['epsilon_of_change'])}.\n"
    )


def _inputs(schema: Schema) -> Iterator[str]:
    table = table_of(schema.encoder)
    for name, column in table.columns.items() if table else ():
        if isinstance(column, Range):
            low, high = column.ends
            yield f"The column {name}, from {low} to {high}. A value beyond counts as that end."
            if column.blanks:
                yield f"In {name}, {listing([f'{x:g}' for x in column.blanks])} counts as missing."
        elif isinstance(column, Categories):
            rest = "counts as one further category" if column.other else "is passed over"
            listed = listing(column.listed, 50)
            yield f"The column {name}, with the categories {listed}. Any other value {rest}."
        else:
            yield f"The column {name}, with any values, which are hashed."
    if table:
        yield "A heading may differ from these names in case, accents and punctuation."
    if mark := schema.source.decimal:
        yield f"Numbers have a decimal {mark}, unless you set task.decimal."
    if (day_first := schema.source.day_first) is not None:
        first = "day" if day_first else "month"
        yield f"In 01/02/2020 the {first} is first, unless you set task.day_first."
    if schema.encoder and schema.encoder is not table:
        yield from (f"The column {name}, with a text." for name in schema.source.texts)
    elif schema.source.format == "sound":
        channels, length = schema.stored_shape
        yield (
            f"Recordings, which are cut or padded to {length} samples at {schema.source.rate} a "
            f"second, with {_channels(channels)}."
        )
    elif schema.pixels:
        channels, *space = schema.stored_shape
        kind = {"dicom": "DICOM scans", "nifti": "NIfTI volumes"}.get(schema.source.format)
        size = f"{' x '.join(map(str, space))} {'pixels' if len(space) == 2 else 'voxels'}"
        if kind or len(space) == 2:
            yield f"{kind or 'Images'}, which are stretched to {size} with {_channels(channels)}."
            if not kind:
                yield "An array must have that size already, and the type uint8."
        else:
            yield f"Arrays of uint8 volumes, each of {size} with {_channels(channels)}."
    elif not schema.encoder:
        yield f"Arrays in which one example has the shape {schema.stored_shape}."


def _channels(count: int) -> str:
    return f"{count} channel{'s' * (count > 1)}"
