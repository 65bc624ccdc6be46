"""Write synthetic texts, prompts or chats from a language model, at no further cost in privacy."""

from typing import Any

import numpy as np

from dpkfc.data.schema import Schema
from dpkfc.data.texts.chats import Template
from dpkfc.data.texts.codes import code_line, row_of
from dpkfc.data.texts.text import keys_of
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.errors import UsageError
from dpkfc.evaluation.generation import Decoding, continuations


def template_of(schema: Schema) -> Template:
    """Make the template that a language model was trained with."""
    if not (schema.objective == "next_token" and isinstance(schema.encoder, Tokenized)):
        raise UsageError("this model writes no texts. Use task=predict, or one of dataset=text.")
    return Template(schema.encoder.tokenizer, schema.encoder.length)


def synthetic_texts(
    model: Any, schema: Schema, count: int, seed: int, longest: int | None = None, rounds: int = 5
) -> list[dict[str, Any]]:
    """Draw codes by their noisy counts, and a row for each. A text that is no row is drawn again.

    Nothing here reads a real row, not even to remove a copy of it, which would cost privacy.
    """
    source, template, chance = schema.source, template_of(schema), np.random.default_rng(seed)
    assert source.form
    kinds, counts = zip(*source.code_counts or [((), 1)], strict=True)
    codes = [kinds[n] for n in chance.choice(len(kinds), count, p=np.divide(counts, sum(counts)))]
    headings, rows = dict(zip(keys_of(source.form), source.texts, strict=True)), {}
    for _ in range(rounds):
        due = [place for place in range(count) if place not in rows]
        prompts = [template.start(code_line(source.codes, codes[place])) for place in due]
        decoding = Decoding(
            longest or template.length, temperature=1.0, seed=int(chance.integers(2**62))
        )
        texts = continuations(model, template.tokenizer, prompts, decoding, template.length)
        for place, text in zip(due, texts, strict=True):
            if row := row_of(text, source.form):
                named = {headings[key]: value for key, value in row.items()}
                rows[place] = dict(zip(source.codes, codes[place], strict=True)) | named
    return [rows[place] for place in sorted(rows)]
