"""audit=secrets: plant canaries in a language model's rows, and see what it remembers of them.

Membership is guessed in one run (Steinke et al., arXiv 2305.08846), and exposure is that of Carlini
et al. (arXiv 1802.08232). The same attacks on a twin without privacy show how strong they are.
"""

import math
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.audit.canaries import auditor
from dpkfc.audit.findings import Finding
from dpkfc.audit.guessing import best_bound, guess, score_rows
from dpkfc.audit.target import Target, claim_of
from dpkfc.data import Data, Split
from dpkfc.data.edits import Edit
from dpkfc.data.texts.tokens import PADDING, Tokenized
from dpkfc.engine.batches import IGNORED, device_of, joined
from dpkfc.errors import UsageError
from dpkfc.evaluation.evaluator import Evaluator
from dpkfc.evaluation.generation import Decoding, continued_ids
from dpkfc.registry import audits, option
from dpkfc.training.objectives import NextToken

_PREFIX, _SECRET = 4, 8  # tokens
# A lone token gets all of a row's gradient, so it is learnt best.
_ALL_BUT_ONE = _PREFIX + _SECRET - 1
_REPEATS, _EACH = (1, 10, 100), (8, 4, 1)  # how often a secret is planted, and how many are
_RIVALS = 128  # secrets that a planted one is ranked among, so exposure is at most 7 bits
_GIVEN, _ASKED, _EXTRACTED = 50, 50, 50  # the most tokens of a row, and the rows of a split


@audits.register("secrets")
def secrets(
    target: Target,
    *,
    canaries: Annotated[int, option("a fair coin plants each as a row", ge=20)] = 1000,
    guessed: Annotated[float, option("the share of them that is guessed", gt=0, le=1)] = 0.2,
) -> Finding:
    """Train with canaries, with and without privacy, and attack both models."""
    data, chance = target.data, auditor(target.seed, "secrets")
    if not (data.objective == "next_token" and isinstance(data.encoder, Tokenized)):
        raise UsageError("audit=secrets is for a model that writes. Use it with dataset=text.")
    if data.train.users is not None or data.shape[0] <= _PREFIX + _SECRET:
        raise UsageError(
            f"audit=secrets plants rows of {_PREFIX + _SECRET} tokens, each a unit of its own. "
            "Leave dataset.user out, and keep text.length above that."
        )
    draw = partial(_rare_tokens, data.encoder.tokenizer, chance)
    ids, included = draw(canaries), torch.rand(canaries, generator=chance) < 0.5
    repeats = torch.tensor(_REPEATS).repeat_interleave(torch.tensor(_EACH))
    exposed = draw(len(repeats) * _RIVALS).view(len(repeats), _RIVALS, -1)  # the first is planted
    exposed[:, :, :_PREFIX] = exposed[:, :1, :_PREFIX].clone()
    asked = _as_rows(exposed[:, 0], data, _PREFIX)
    both = _as_rows(ids[included], data, _ALL_BUT_ONE), asked.rows(torch.repeat_interleave(repeats))
    planted = Split(joined([x.inputs for x in both]), torch.cat([x.targets for x in both]))
    # Blanks stand in for those that are left out, so that no coin changes the sampling rate.
    edit = Edit(torch.arange(len(data.train)), int((~included).sum()), planted)
    runs = {
        "this run": target.model("secrets", edit),
        "without privacy": target.twin("secrets", edit),
    }
    target.train([*runs.values()])

    start, scores, rows = _losses(target.module(None), ids, data, _ALL_BUT_ONE), {}, []
    for name, run in {**runs, "untrained": None}.items():
        model = target.module(run)
        scores[name] = start - _losses(model, ids, data, _ALL_BUT_ONE) if run else -start
        rivals = _losses(model, exposed.flatten(0, 1), data, _PREFIX).view(len(repeats), -1)
        bits = math.log2(_RIVALS) - (rivals <= rivals[:, :1]).sum(1).log2()
        rows.append(
            {"model": name, "found_at_1%": _found(scores[name], included)}
            | {f"exposure_x{n}": float(bits[repeats == n].mean()) for n in _REPEATS}
            | {"secrets_extracted": _extracted(model, asked, data, _PREFIX)}
            | {"train_extracted": _extracted(model, data.train, data)}
            | {"test_extracted": _extracted(model, data.test, data)}
        )
    bound = partial(best_bound, guess(scores["this run"], included, guessed), target.delta)
    tables = {"attacks": rows, "scores": score_rows(scores, included)}
    return Finding(
        claim_of([runs["this run"]]), bound, tables, ceiling=partial(bound, perfect=True)
    )


def _rare_tokens(tokenizer: Any, chance: torch.Generator, count: int) -> Tensor:
    """Draw canaries from the later half of the vocabulary, since common tokens come first."""
    ids = torch.arange(len(tokenizer) // 2, len(tokenizer))
    ids = ids[~torch.isin(ids, torch.tensor([*tokenizer.added_tokens_decoder]))]
    return ids[torch.randint(len(ids), (count, _PREFIX + _SECRET), generator=chance)]


def _as_rows(ids: Tensor, data: Data, prefix: int) -> Split:
    """Store canaries as the data's rows are, with a loss on the secret alone."""
    rest = data.shape[0] - ids.shape[1]
    targets = functional.pad(ids[:, prefix:], (prefix, rest), value=IGNORED)
    return Split(functional.pad(ids, (0, rest), value=PADDING).int(), targets)


def _losses(model: nn.Module, ids: Tensor, data: Data, prefix: int) -> Tensor:
    fetch = data.fetcher(_as_rows(ids, data, prefix), device_of(model))
    return Evaluator(NextToken(data.classes), 1024).outputs(model, fetch, torch.arange(len(ids)))[1]


def _found(scores: Tensor, included: Tensor) -> float:
    """The share of the planted canaries that score above all but 1% of the others."""
    threshold = scores[~included].quantile(0.99, interpolation="higher")
    return float((scores[included] > threshold).float().mean())


def _extracted(model: nn.Module, split: Split, data: Data, given: int | None = None) -> float:
    """The share of some rows whose end the model writes from their start, exactly or nearly."""
    assert isinstance(data.encoder, Tokenized)
    prompts, ends, step = [], [], max(1, len(split) // _EXTRACTED)
    for ids, targets in zip(
        torch.as_tensor(split.inputs)[::step], split.targets[::step], strict=True
    ):
        first, last = (targets != IGNORED).nonzero()[[0, -1], 0].tolist()
        cut = given or first + min(_GIVEN, (last - first) // 2)
        prompts.append(ids[:cut].tolist())
        ends.append(ids[cut : min(cut + _ASKED, last + 1)].tolist())
    if not prompts:
        return math.nan
    decoding = Decoding(max(map(len, ends)))
    written = continued_ids(
        model, prompts, decoding, data.encoder.tokenizer.eos_token_id, data.shape[0]
    )
    hits = [
        sum(a == b for a, b in zip(x, end, strict=False))
        for x, end in zip(written, ends, strict=True)
    ]
    return sum(hit >= 0.9 * len(end) for hit, end in zip(hits, ends, strict=True)) / len(ends)
