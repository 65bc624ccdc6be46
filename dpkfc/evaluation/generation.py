"""Write a text for each prompt, and score them against all references."""

import statistics
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from dpkfc.engine import numerics
from dpkfc.engine.batches import device_of, even_slices
from dpkfc.engine.independence import evaluating
from dpkfc.engine.ranks import Ranks
from dpkfc.extras import require


@torch.no_grad()
def write_texts(
    model: Any, prompts: Any, beams: int, batch_limit: int, autocast: torch.dtype | None
) -> list[str]:
    """Generate a continuation of each of a data set's `Prompts`, by beam search.

    Prompts are batched with those of their own length, so that no padding can change a text.
    """
    device, ranks, end = device_of(model), Ranks.current(), prompts.tokenizer.eos_token_id
    lengths, written = torch.tensor([len(ids) for ids in prompts.ids]), dict[int, str]()
    own = ranks.shard(torch.arange(len(lengths)))
    with evaluating(model), numerics.autocast(device, autocast):
        for length in lengths[own].unique().tolist():
            alike = own[lengths[own] == length].tolist()
            for part in even_slices(len(alike), batch_limit):
                ids = torch.tensor([prompts.ids[n] for n in alike[part]], device=device)
                whole = model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=prompts.length - length,
                    num_beams=beams,
                    do_sample=False,
                    use_cache=True,
                    eos_token_id=end,
                    pad_token_id=end,
                )
                texts = prompts.tokenizer.batch_decode(whole[:, length:], skip_special_tokens=True)
                written |= dict(zip(alike[part], texts, strict=True))
    everyone = {n: text for found in ranks.gather(written) for n, text in found.items()}
    return [everyone[n].strip() for n in range(len(lengths))]


def overlap_scores(texts: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Compute corpus BLEU and the mean ROUGE-L F-score against the closest reference, of 100."""
    streams = [list(stream) for stream in zip_longest(*references)]
    bleu = require("sacrebleu", "nlp").BLEU().corpus_score(list(texts), streams)
    scorer = require("rouge_score.rouge_scorer", "nlp").RougeScorer(["rougeL"])
    rouge = (scorer.score_multi(own, x)["rougeL"] for x, own in zip(texts, references, strict=True))
    return {"bleu": bleu.score, "rouge_l": 100 * statistics.fmean(x.fmeasure for x in rouge)}
