"""Scores on held-out rows that may be shared. All follow from one noisy histogram of the rows."""

import math
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpkfc.data.storage import Array
from dpkfc.engine.batches import IGNORED
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.training.objectives import Multilabel, Objective, Segmentation

SCORED = ("classification", "multilabel", "regression", "segmentation")
_LOGITS = np.linspace(-8, 8, 65)  # the edges of the bins, whose ends take all that lies beyond
_ERRORS = np.geomspace(2**-9, 4, 45)  # in halves of the label's range
_DRAWS = 400
_WIDEST = 0.4  # interval of a score in [0, 1] that still says something
_NAMES = {
    "auc": "AUC",
    "accuracy": "accuracy",
    "brier": "Brier score",
    "rmse": "RMSE",
    "mae": "MAE",
}
_NAMES |= {"expected_rate": "predicted event rate", "observed_rate": "observed event rate"}
_NAMES |= {"confidence": "mean confidence", "dice": "Dice"}


class Estimate(NamedTuple):
    """A score, and a 95% interval that allows for the noise and for the choice of rows."""

    value: float
    low: float
    high: float


def noisy_scores(
    objective: Objective,
    outputs: Tensor,
    targets: Tensor,
    noisy: NoisySum,
    expected: float,
    weights: Array | float = 1.0,
) -> dict[str, Estimate]:
    """Release the scores of rows whose `weights` add up to at most 1 for each unit.

    `expected` is a public guess at the sum of all weights.
    """
    counts = histogram(objective, outputs, targets, weights)  # [tasks, 2, bins]
    sensitivity = math.sqrt(len(counts))
    # Each bin brings its own noise, so few rows get wider ones.
    signal = expected / (noisy.noise.deviation * sensitivity)
    joined = 1 if signal > 1500 else 2 if signal > 400 else 4
    counts = counts.reshape(len(counts), 2, -1, min(joined, counts.shape[-1])).sum(-1)
    noisy.add_noise([scaled := torch.from_numpy(counts / sensitivity)], 0)
    return estimates(objective, scaled.numpy() * sensitivity, noisy.noise.deviation * sensitivity)


def in_words(scores: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
    """Write each of a result's noisy scores with its interval, under its name."""
    words = {}
    for name, score in scores.items():
        places = 2 - Decimal(score["value"]).adjusted()  # for three digits of the value
        numbers = (f"{round(x, places):.{max(places, 0)}f}" for x in score.values())
        words[_NAMES[name]] = "{} ({} to {})".format(*numbers)
    if rate := scores.get("observed_rate"):  # or a high accuracy would flatter
        share = rate["value"]
        for name, constant in (("accuracy", max(share, 1 - share)), ("brier", share * (1 - share))):
            if name in scores:
                words[_NAMES[name]] += f"; a constant has about {constant:.3f}"
    return words


def histogram(
    objective: Objective, outputs: Tensor, targets: Tensor, weights: Array | float = 1.0
) -> Array:
    """Count the rows by what happened, and by the odds that the model gave it.

    Of many classes, what happens is that the likeliest is right. A regression counts its errors.
    A segmentation has one bin, in which each row is right by the share of its Dice score.
    """
    if isinstance(objective, Segmentation):
        right = outputs[:, 0].double().nan_to_num(0).clamp(0, 1).numpy()
        return (np.stack([1 - right, right]) * weights).sum(1).reshape(1, 2, 1)
    outputs, edges = outputs.double().nan_to_num(0, 1e9, -1e9), _LOGITS
    if objective.target_range:
        values, edges, happened = (outputs - targets).abs(), _ERRORS, targets != IGNORED
    elif isinstance(objective, Multilabel):
        values, happened = outputs, targets > 0.5
    elif objective.classes == 2:
        values, happened = outputs[:, 1:] - outputs[:, :1], targets[:, None] == 1
    else:
        chance, likeliest = outputs.softmax(1).max(1, keepdim=True)
        values, happened = chance.logit(1e-9), likeliest == targets[:, None]
    bins = (edges.searchsorted(values.numpy()) - 1).clip(0, len(edges) - 2)
    counts = np.zeros((values.shape[1], 2, len(edges) - 1))
    np.add.at(
        counts,
        (np.arange(len(counts)), happened.long().numpy(), bins),
        np.reshape(weights, (-1, 1)),
    )
    return counts


def estimates(objective: Objective, counts: Array, deviation: float) -> dict[str, Estimate]:
    """Read the scores off a noisy histogram, with intervals from a parametric bootstrap."""
    trimmed = partial(_trimmed, least=3.5 * deviation, beyond=0)
    if objective.target_range:  # a few large errors make much of a mean square, and so can noise
        trimmed = partial(
            _trimmed,
            least=4.5 * deviation,
            beyond=max(1, 4 * counts.shape[-1] // (len(_ERRORS) - 1)),
        )
    generator, counts = np.random.default_rng(0), trimmed(counts)
    if counts.sum() < 50 * deviation * len(counts):  # too few rows to say anything
        return {}
    draws = max(40, _DRAWS // len(counts))
    again = generator.poisson(counts.clip(0), (draws, *counts.shape))
    again = trimmed(again + generator.normal(0, deviation, again.shape))
    with np.errstate(all="ignore"):
        found, spread = _scores(objective, counts), _scores(objective, again)
    most = math.inf if objective.target_range else 1
    widths = {name: np.ptp(np.nanquantile(x, [0.025, 0.975])) for name, x in spread.items()}
    intervals = {
        k: (x + widths[k] * np.array([0, -0.5, 0.5])).clip(0, most) for k, x in found.items()
    }
    widest = {name: x if objective.target_range else _WIDEST for name, x in found.items()}
    return {k: Estimate(*x.tolist()) for k, x in intervals.items() if widths[k] < widest[k]}


def _trimmed(counts: Array, least: float, beyond: int) -> Array:
    """Empty the tails that do not stand out of the noise, but for `beyond` bins of the upper."""
    padded = np.pad(counts, [(0, 0)] * (counts.ndim - 1) + [(1, 1)])
    is_clear = padded[..., :-2] + counts + padded[..., 2:] > least * math.sqrt(3)
    is_clear = is_clear.any(-2, keepdims=True)  # alike for both outcomes, or errors would vanish
    bins, first = np.arange(counts.shape[-1]), is_clear.argmax(-1, keepdims=True)
    last = bins[-1] - is_clear[..., ::-1].argmax(-1, keepdims=True)
    return counts * (is_clear.any(-1, keepdims=True) & (first <= bins) & (bins <= last + beyond))


def _scores(objective: Objective, counts: Array) -> dict[str, Array]:
    """`counts` is [..., tasks, 2, bins], and each score the mean over the tasks."""
    no, yes = counts[..., 0, :], counts[..., 1, :]

    def mean(of_no: Array | float, of_yes: Array | float) -> Array:
        return ((no * of_no + yes * of_yes).sum(-1) / (no + yes).sum(-1)).mean(-1)

    if isinstance(objective, Segmentation):
        return {"dice": mean(0, 1)}
    if ends := objective.target_range:
        errors, no = np.exp(_middles(np.log(_ERRORS), yes)) * (ends[1] - ends[0]) / 2, 0 * no
        return {"rmse": np.sqrt(mean(0, errors**2).clip(0)), "mae": mean(0, errors)}
    logits = _middles(_LOGITS, yes)
    chances = 1 / (1 + np.exp(-logits))
    if objective.classes > 2 and not isinstance(objective, Multilabel):
        return {"accuracy": mean(0, 1), "confidence": mean(chances, chances)}
    is_rarer = isinstance(objective, Multilabel) or yes.sum() < no.sum()
    auc = (yes * (no.cumsum(-1) - no / 2)).sum(-1) / (yes.sum(-1) * no.sum(-1))
    return {
        "auc": np.where(np.isfinite(auc), auc, 0).sum(-1) / np.isfinite(auc).sum(-1),
        "accuracy": mean(logits < 0, logits > 0),
        "brier": mean(chances**2, (1 - chances) ** 2),
        "expected_rate": mean(chances, chances) if is_rarer else 1 - mean(chances, chances),
        "observed_rate": mean(0, 1) if is_rarer else mean(1, 0),
    }


def _middles(edges: Array, counts: Array) -> Array:
    """The middle of each bin of `counts`, which may span several of the edges."""
    edges = edges[:: (len(edges) - 1) // counts.shape[-1]]
    return (edges[:-1] + edges[1:]) / 2
