"""Answer questions, and score the answers as DocVQA does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpkfc.engine import numerics
from dpkfc.engine.batches import Fetch, device_of, fetched
from dpkfc.engine.independence import evaluating
from dpkfc.evaluation.evaluator import Evaluator
from dpkfc.extras import require


@torch.no_grad()
def answers_of(model: Any, fetch: Fetch, rows: Tensor, tokenizer: Any, how: Evaluator) -> list[str]:
    """Write a model's greedy answer to each of these rows."""
    given = []
    with evaluating(model), numerics.autocast(device_of(model), how.autocast):
        for inputs, _ in fetched(fetch, rows, how.batch_limit):
            given += tokenizer.batch_decode(model.answer(**inputs), skip_special_tokens=True)  # type: ignore[arg-type]
    return given


def answer_scores(given: Sequence[str], right: Sequence[Sequence[str]]) -> dict[str, Tensor]:
    """Compute each answer's exact match and its ANLS, without case and outer spaces.

    ANLS is 1 - edit distance / the longer length, at the closest right answer, and 0 below a half.
    """
    similarity = require("rapidfuzz.distance.Levenshtein", "nlp").normalized_similarity
    closest = [
        0.0 if text in ("", "none") else max(similarity(text, x.strip().lower()) for x in own)
        for text, own in zip((x.strip().lower() for x in given), right, strict=True)
    ]
    scores = torch.tensor(closest, dtype=torch.float64)
    return {"exact_match": (scores == 1).double(), "anls": scores.where(scores >= 0.5, 0)}
