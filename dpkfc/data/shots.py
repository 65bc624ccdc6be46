"""A few examples of each class. Choosing them reads the labels, and is outside the guarantee."""

from dataclasses import replace

import torch

from dpkfc.data.types import Data, Split
from dpkfc.engine.batches import take
from dpkfc.errors import UsageError
from dpkfc.privacy.streams import Streams


def few_shot(data: Data, shots: int, seed: int) -> Data:
    """Keep `shots` random training examples of each class.

    With one seed, the examples of a smaller `shots` are among those of a larger one.
    """
    labels = data.train.targets
    if data.objective != "classification":
        raise UsageError("shots needs one class for each example. Set shots=null for this data.")
    if (counts := labels.bincount(minlength=data.classes)).min() < shots:
        name = (data.class_names or range(data.classes))[int(counts.argmin())]
        raise UsageError(
            f"shots={shots} is more than the {int(counts.min())} training examples of class "
            f"{name!r}. Lower it."
        )
    generator = torch.Generator().manual_seed(Streams.create(seed).seed("shots"))
    order = torch.randperm(len(labels), generator=generator)
    by_class = order[labels[order].argsort(stable=True)].split(counts.tolist())
    rows = torch.cat([own[:shots] for own in by_class]).sort().values
    # Without an origin, so that a frozen backbone computes features for these rows alone.
    return replace(data, train=Split(take(data.train.inputs, rows), labels[rows]))
