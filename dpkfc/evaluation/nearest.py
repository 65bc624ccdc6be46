"""A membership attack on a synthetic set: a member is guessed to lie nearer to its rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Nearness(NamedTuple):
    """The attack's AUC, and half the width of the 95% band in which chance would leave it."""

    auc: float
    chance: float


def nearness(members: Tensor, others: Tensor, made: Tensor) -> Nearness:
    """Score the features of rows that were trained on and of held-out ones."""
    from sklearn.metrics import roc_auc_score

    rows, scale = torch.cat([members, others]), made.std(0).clamp(min=0.1)
    parts = (torch.cdist(x / scale, made / scale).amin(1) for x in rows.split(512))
    auc = roc_auc_score(
        torch.arange(len(rows)) >= len(members), torch.cat([*parts]).round(decimals=2)
    )
    variance = (len(rows) + 1) / (12 * len(members) * len(others))
    return Nearness(float(auc), 1.96 * math.sqrt(variance))
