"""Write a text for each prompt, and score them against all references."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from more_itertools import map_reduce

from dpkfc.engine import numerics
from dpkfc.engine.batches import device_of, even_slices
from dpkfc.engine.independence import evaluating
from dpkfc.engine.ranks import Ranks
from dpkfc.extras import require
from dpkfc.waiting import progress

_CPU_ROWS, _GPU_ROWS = 64, 256  # that are written at once, with their beams
_CACHED_TOKENS = 512  # of each, before fewer are taken


@dataclass(frozen=True)
class Decoding:
    """How a model writes: at most `tokens`, by sampling or, at temperature 0, by beam search."""

    tokens: int
    beams: int = 1
    temperature: float = 0.0
    seed: int = 0
    rows: int = _GPU_ROWS  # the most at once


@torch.no_grad()
def continued_ids(
    model: Any, prompts: Sequence[list[int]], decoding: Decoding, end: int, length: int
) -> list[list[int]]:
    """Continue each prompt until the token `end`, or until both together have this `length`.

    Prompts are batched with those of their own length, so that no padding can change a text.
    """
    device, written = device_of(model), dict[int, list[int]]()
    options = {"temperature": decoding.temperature, "top_k": 50, "top_p": 0.95}
    settings = require("transformers", "nlp").GenerationConfig(
        num_beams=decoding.beams,
        do_sample=bool(decoding.temperature),
        use_cache=True,
        eos_token_id=end,
        pad_token_id=end,
        **options if decoding.temperature else {},
    )
    with (
        evaluating(model),
        numerics.seeded(decoding.seed, device),
        progress("writing", len(prompts)) as reached,
    ):
        for given, alike in map_reduce(range(len(prompts)), lambda n: len(prompts[n])).items():
            settings.max_new_tokens = min(decoding.tokens, length - given)
            most = (_CPU_ROWS if device.type == "cpu" else _GPU_ROWS) // decoding.beams
            most = most * _CACHED_TOKENS // max(_CACHED_TOKENS, given + settings.max_new_tokens)
            for part in even_slices(len(alike), max(1, min(most, decoding.rows))):
                ids = torch.tensor([prompts[n] for n in alike[part]], device=device)
                whole = model.generate(ids, settings, attention_mask=torch.ones_like(ids))
                written |= dict(zip(alike[part], whole[:, given:].tolist(), strict=True))
                reached(len(written))
    return [written[n] for n in range(len(prompts))]


def continuations(
    model: Any, tokenizer: Any, prompts: Sequence[list[int]], decoding: Decoding, length: int
) -> list[str]:
    """Write the text that follows each prompt."""
    written = continued_ids(model, prompts, decoding, tokenizer.eos_token_id, length)
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in written]


def write_texts(model: Any, prompts: Any, beams: int, autocast: torch.dtype | None) -> list[str]:
    """Continue each of a data set's `Prompts`. The ranks share them."""
    own = (ranks := Ranks.current()).shard(torch.arange(len(prompts.ids))).tolist()
    ids, decoding = [prompts.ids[n] for n in own], Decoding(prompts.length, beams)
    with numerics.autocast(device_of(model), autocast):
        texts = continuations(model, prompts.tokenizer, ids, decoding, prompts.length)
    found = ranks.gather(dict(zip(own, texts, strict=True)))
    return [text for _, text in sorted(pair for part in found for pair in part.items())]


def overlap_scores(texts: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Compute corpus BLEU and the mean ROUGE-L F-score against the closest reference, of 100."""
    streams = [list(stream) for stream in zip_longest(*references)]
    bleu = require("sacrebleu", "nlp").BLEU().corpus_score(list(texts), streams)
    scorer = require("rouge_score.rouge_scorer", "nlp").RougeScorer(["rougeL"])
    rouge = (scorer.score_multi(own, x)["rougeL"] for x, own in zip(texts, references, strict=True))
    return {"bleu": bleu.score, "rouge_l": 100 * statistics.fmean(x.fmeasure for x in rouge)}
