"""audit=clipbkd: can a poisoned example be detected? (Jagielski et al., arXiv 2006.07709)."""

from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from dpkfc.audit.canaries import auditor
from dpkfc.audit.findings import Finding
from dpkfc.audit.guessing import thresholded
from dpkfc.audit.target import Target, claim_of, confidences
from dpkfc.data import Data, Split
from dpkfc.data.edits import Edit
from dpkfc.engine.batches import take
from dpkfc.registry import audits, option

_ROWS = 2048  # from which the direction of least variance is found


@audits.register("clipbkd")
def clipbkd(
    target: Target,
    *,
    models: Annotated[int, option("with the poison, and as many without", ge=5)] = 50,
    copies: Annotated[int, option("of the poisoned example", gt=0, le=1024)] = 2,
) -> Finding:
    """Train models with and without a poisoned example, and try to tell them apart."""
    data = target.data
    probe = _poison(target, data)
    rows, repeated = torch.arange(len(data.train)), torch.zeros(copies, dtype=torch.int64)
    units = copies if data.train.users is None else 1  # one user holds all the copies
    edits = {
        True: Edit(rows, added=Split(take(probe.inputs, repeated), probe.targets[repeated])),
        False: Edit(rows, blanks=units),
    }
    sides = {
        poisoned: [target.model(f"clipbkd/{poisoned}/{n}", edit) for n in range(models)]
        for poisoned, edit in edits.items()
    }
    target.train(everyone := [*sides[True], *sides[False]])
    scores = {
        poisoned: torch.stack([_score(confidences(target.losses(model, probe))) for model in side])
        for poisoned, side in sides.items()
    }
    apart = models // 5  # these choose the threshold, and do not count
    threshold = _threshold(scores[True][:apart], scores[False][:apart])
    counted = {poisoned: values[apart:].tolist() for poisoned, values in scores.items()}
    return thresholded("clipbkd", counted, threshold, claim_of(everyone), target.delta, units)


def _score(scores: Tensor) -> Tensor:
    """Take the confidence at the poison, less that at a zero input if there is one."""
    return scores[0] - scores[1:].sum()


def _poison(target: Target, data: Data) -> Split:
    """The poisoned example, and then a zero input with the same target.

    Encoded rows, such as texts, cannot hold an arbitrary vector. A test row serves there, alone.
    """
    inputs, label = take(data.test.inputs, slice(1)), data.test.targets[:1]
    if (
        isinstance(inputs, Tensor)
        and not data.decode
        and (data.pixels or inputs.is_floating_point())
    ):
        inputs = _unusual_and_zero(data, auditor(target.seed, "clipbkd"))
    if data.objective == "multilabel":
        label = 1 - label
    elif data.objective == "regression":
        label = -torch.ones_like(label).copysign(label)
    elif data.objective == "classification":  # the class that a clean model finds least likely
        target.train([clean := target.model("clipbkd/clean", None)])
        classes = torch.arange(data.classes)
        losses = target.losses(clean, Split(take(inputs, 0 * classes), classes))
        label = confidences(losses).argmin()[None]
    count = len(inputs) if isinstance(inputs, Tensor) else 1
    return Split(inputs, torch.cat([label] * count))


def _unusual_and_zero(data: Data, generator: torch.Generator) -> Tensor:
    """The direction in which the inputs vary least, at their usual norm, in stored units."""
    pixels = replace(data.pixels, rgb=False) if data.pixels else None
    stored = take(data.train.inputs, torch.randperm(len(data.train), generator=generator)[:_ROWS])
    assert isinstance(stored, Tensor)
    rows = (pixels(stored) if pixels else stored).flatten(1).double()
    _, values, directions = torch.linalg.svd(rows, full_matrices=False)
    # Inverse iteration from a seeded start, which is well defined where several directions tie.
    floor = 1e-9 * values[0] ** 2
    least = values[-1] ** 2 if len(rows) >= rows.shape[1] else 0
    kept = ((least + floor) / (values**2 + floor)) ** 16
    start = torch.randn(rows.shape[1], generator=generator, dtype=torch.float64)
    unusual = start - directions.T @ ((1 - kept) * (directions @ start))
    unusual *= rows.norm(dim=1).median() / unusual.norm()
    both = torch.stack([unusual, 0 * unusual]).view(2, *stored.shape[1:])
    if pixels:
        both = (both * pixels.deviation + pixels.mean) * pixels.top
    # Coarse, so that another machine gets the same file, and finds the same runs.
    step = 2.0 ** (both.abs().max().log2().floor() - 10)
    return ((both / step).round() * step + 0.0).float()


def _threshold(poisoned: Tensor, clean: Tensor) -> float:
    """The midpoint between two scores that makes the fewest errors."""
    ordered = torch.cat([poisoned, clean]).sort().values
    cuts = (ordered[1:] + ordered[:-1]) / 2
    errors = (poisoned[:, None] <= cuts).sum(0) + (clean[:, None] > cuts).sum(0)
    return float(cuts[errors == errors.min()].median())
