"""Pay for the labels that a user has not stated. One that few rows hold would give them away."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dpkfc.data.examples import in_order, report
from dpkfc.data.source import OTHER
from dpkfc.data.storage import Array
from dpkfc.data.types import Data, Discovery, Split
from dpkfc.engine.batches import IGNORED
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.histograms import noisy_counts
from dpkfc.privacy.plan import Demand

_MOST_LOST = 0.1  # of the rows


@dataclass(frozen=True, eq=False)
class LabelDiscovery(Discovery):
    """Keeps those of a data set's classes whose noisy counts stand out."""

    data: Data
    columns = ("label",)
    demand = Demand(1, (1.0,))

    def run(
        self, rows: Split, units: int, stages: Sequence[NoisySum], failure: float
    ) -> dict[str, Any]:
        places, counts = np.unique(rows.targets.numpy(), return_counts=True)
        (noisy,) = noisy_counts([counts.astype(float)], [1.0], stages[0], failure)
        names = np.array(self.data.class_names, object)[places[noisy.counts > noisy.threshold]]
        return {"classes": in_order(names)} if len(names) else {}

    def shortfall(self, found: dict[str, Any], rows: Split | None = None) -> str | None:
        counts = None if rows is None else rows.targets.bincount().numpy()
        return too_few_labels(found.get("classes") or [], counts)

    def resolve(self, found: dict[str, Any]) -> Data:
        data, classes = self.data, found["classes"]
        has_other = len(classes) == 1  # it, against the rest
        known = {name: place for place, name in enumerate(classes)}
        rest = 1 if has_other else IGNORED
        places = torch.tensor([known.get(name, rest) for name in data.class_names or ()])
        splits = {name: replace(x, targets=places[x.targets]) for name, x in data.splits.items()}
        warn_of_blanks(splits["train"].targets, len(classes))
        names = class_names(classes, has_other)
        return replace(
            data,
            **splits,  # type: ignore[arg-type]
            classes=len(names),
            class_names=names,
            labels_unprotected=False,
            source=replace(data.source, other_class=has_other),
        )


def class_names(classes: Sequence[str], has_other: bool) -> tuple[str, ...]:
    """Name the classes, and the one for all other labels if there is one."""
    other = OTHER if OTHER not in classes else f"not {classes[0]}"
    return (*classes, other) if has_other else (*classes,)


def too_few_labels(classes: Sequence[Any], counts: Array | None) -> str | None:
    """Object if no label is found, or too few for the exact `counts` of all labels, if given."""
    remedy = (
        "State them, as in 'dataset.classes=[no,yes]'. For a quantity, set "
        "dataset.objective=regression"
    )
    if not classes:
        return f"no label has enough rows to be found at this epsilon. {remedy}"
    if counts is None:
        return None
    kept = np.sort(counts)[-max(2, len(classes)) :].sum()  # a lone class leaves room for one more
    if (lost := 1 - kept / counts.sum()) > _MOST_LOST:
        return f"{lost:.0%} of the rows have labels too rare to be found at this epsilon. {remedy}"
    return None


def warn_of_blanks(targets: torch.Tensor, classes: int) -> None:
    """Say how many rows are left without a label, if any are."""
    if blanks := int((targets == IGNORED).sum()):
        hint = ". If it is a quantity, set dataset.objective=regression" if classes > 4 else ""
        report(f"rows whose label is missing or too rare to find teach nothing: {blanks:,}{hint}")
