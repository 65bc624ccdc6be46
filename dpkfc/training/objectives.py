"""What a model is trained for: its loss, its metrics, and how outputs become predictions."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.engine.batches import IGNORED, Batch, forward, logits_of
from dpkfc.engine.lengths import by_length
from dpkfc.engine.numerics import precise_dtype
from dpkfc.errors import UsageError
from dpkfc.training import metrics as scores
from dpkfc.training.next_token import NextTokenLoss, mean_over_targets, shifted, token_scores


@dataclass(frozen=True)
class Objective(ABC):
    """One kind of prediction task, with `classes` outputs.

    Attributes:
        is_detailed: add the metrics of ranking and calibration, and those of a constant.
        target_range: what -1 and 1 stand for in the targets of a regression.
    """

    classes: int
    is_detailed: bool = False
    target_range: tuple[float, float] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The metrics that a search may be scored by."""
        return ("accuracy", "loss", *scores.OF_CLASSES * self.is_detailed)

    @property
    def residual(self) -> float:
        """The norm of the loss's gradient in the outputs that clipping should let through."""
        return math.sqrt(2)  # cross-entropy's is never longer

    @property
    def curvature(self) -> float:
        """The most that the loss curves in the outputs."""
        return 0.5

    @abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """Compute one loss for each example."""

    @abstractmethod
    def metrics(self, *kept: Tensor) -> dict[str, float]:
        """Score a whole split, from what `keep` has kept of each batch."""

    def kept(self, model: nn.Module, inputs: Batch, targets: Tensor) -> tuple[Tensor, ...]:
        """Run the model on a batch, and `keep` what `metrics` needs."""
        return self.keep(forward(model, inputs), targets)

    def keep(self, outputs: Any, targets: Tensor) -> tuple[Tensor, ...]:
        """Reduce a batch to what `metrics` needs, with a row for each example."""
        return logits_of(outputs).float(), targets

    def predictions(self, outputs: Tensor) -> Tensor:
        """Turn outputs into probabilities, or into a number in the label's own unit."""
        return outputs.double().softmax(-1)

    def reliability(self, *kept: Tensor) -> list[dict[str, float]]:
        """Set predicted chances beside what happened, where the outputs are chances."""
        return []

    def random_targets(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw targets for made-up inputs."""
        return torch.randint(self.classes, (count,), generator=generator)


class Classification(Objective):
    """One class for each example, under cross-entropy."""

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return functional.cross_entropy(logits_of(outputs), targets, reduction="none")

    def keep(self, outputs: Any, targets: Tensor) -> tuple[Tensor, ...]:
        is_labelled = targets != IGNORED
        return logits_of(outputs).float()[is_labelled], targets[is_labelled]

    def metrics(self, *kept: Tensor) -> dict[str, float]:
        logits, labels = kept
        found = _means(accuracy=logits.argmax(1) == labels, loss=self.loss(logits, labels))
        return found | (scores.of_classes(logits, labels) if self.is_detailed else {})

    def reliability(self, *kept: Tensor) -> list[dict[str, float]]:
        return scores.reliability(*scores.forecasts(self.predictions(kept[0]), kept[1]))


class Multilabel(Objective):
    """Several labels that can hold at once. Each is a task with two classes."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*super().names, *("macro_ap", "micro_ap") * self.is_detailed)

    @property
    def residual(self) -> float:
        return 1 / math.sqrt(self.classes)

    @property
    def curvature(self) -> float:
        return 0.25 / self.classes

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        logits = logits_of(outputs)
        each = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return each.where(targets != IGNORED, 0).mean(1)

    def metrics(self, *kept: Tensor) -> dict[str, float]:
        logits, labels = kept
        found = _means(accuracy=(logits > 0) == (labels > 0.5), loss=self.loss(logits, labels))
        if not self.is_detailed:
            return found
        pairs = torch.stack([torch.zeros_like(logits), logits], dim=2)
        tasks = [
            scores.of_classes(pairs[:, n], labels[:, n].long(), 1) for n in range(self.classes)
        ]
        names = [name for name in tasks[0] if not name.endswith("events")]
        means = {x: float(torch.tensor([t[x] for t in tasks]).nanmean()) for x in names}
        return found | means | scores.average_precisions(logits, labels)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.double().sigmoid()

    def reliability(self, *kept: Tensor) -> list[dict[str, float]]:
        return scores.reliability(self.predictions(kept[0]).flatten(), kept[1].flatten() > 0.5)

    def random_targets(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randint(2, (count, self.classes), generator=generator).float()


class Regression(Objective):
    """One number for each example, under the squared error, with its range scaled to [-1, 1]."""

    names = ("loss", "rmse", "mae", "r2")
    residual = 0.5  # a quarter of the range; larger errors count as they do under Huber's loss
    curvature = 1.0

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        errors = logits_of(outputs) - targets.clamp(-1, 1)
        return errors.where(targets != IGNORED, 0).square().sum(1) / 2

    def metrics(self, *kept: Tensor) -> dict[str, float]:
        outputs, targets = kept
        errors = scores.of_numbers(self.predictions(outputs), self._unscaled(targets))
        return _means(loss=self.loss(outputs, targets)) | errors

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._unscaled(outputs)

    def random_targets(self, count: int, generator: torch.Generator) -> Tensor:
        return 2 * torch.rand(count, 1, generator=generator) - 1

    def _unscaled(self, values: Tensor) -> Tensor:
        low, high = self.target_range or (-1, 1)
        return low + (values.double() + 1) * (high - low) / 2


class Segmentation(Objective):
    """A class for each position, of which 0 is the background. Outputs are [B, classes, *space].

    An example's loss is its soft Dice loss, plus its mean cross-entropy. The usual Dice loss sums
    over a batch, and so has no gradient for one example.
    """

    names = ("dice", "loss")

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if (logits := logits_of(outputs)).shape[1:] != (self.classes, *targets.shape[1:]):
            raise UsageError("it has no logit for each class and position, as model=unet has")
        logs = logits.flatten(2).to(precise_dtype(logits)).log_softmax(1)  # [B, classes, positions]
        truth = targets.flatten(1)[:, None] == torch.arange(self.classes).to(targets)[:, None]
        chances, found = logs[:, 1:].exp(), truth[:, 1:]
        # Squares keep a wide background's small chances from hiding a small object (arXiv
        # 1606.04797). The 1 makes an empty prediction of an absent class perfect.
        dice = (2 * (chances * found).sum(2) + 1) / (chances.square().sum(2) + found.sum(2) + 1)
        each = 1 - dice.mean(1) - (logs * truth).sum(1).mean(1)
        return each.where(targets.flatten(1)[:, 0] != IGNORED, 0)  # an audit's blanks

    def keep(self, outputs: Any, targets: Tensor) -> tuple[Tensor, ...]:
        """Keep each example's Dice score and loss, as [B, 2], and its mask."""
        dice = scores.dice(logits_of(outputs).argmax(1), targets, self.classes)
        return torch.stack([dice, self.loss(outputs, targets).float()], 1), targets

    def metrics(self, *kept: Tensor) -> dict[str, float]:
        own, masks = kept
        found = _means(dice=own[:, 0], loss=own[:, 1])
        return found | {"constant_dice": scores.constant_dice(masks, self.classes)}

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.float().softmax(1)

    def random_targets(self, count: int, generator: torch.Generator) -> Tensor:
        raise UsageError("a random mask needs a size. Use probes that bring their own masks.")


class NextToken(Objective):
    """A text's targets are its own ids. Its loss is a mean, so that padding changes nothing."""

    loss: Any = NextTokenLoss()

    def kept(self, model: nn.Module, inputs: Batch, targets: Tensor) -> tuple[Tensor, ...]:
        parts, order = [], list[int]()
        for rows, own, ids in by_length(model, self.loss, inputs, targets):
            labels = shifted(torch.as_tensor(ids))
            losses, hits = self.loss.scores(model, own, labels)
            parts.append(self._sums(losses, hits, labels))
            order += rows or range(len(targets))
        return tuple(
            torch.cat(x).cpu()[torch.tensor(order).argsort()] for x in zip(*parts, strict=True)
        )

    def metrics(self, *kept: Tensor) -> dict[str, float]:
        hits, losses, tokens = kept
        perplexity = float(((losses.double() * tokens).sum() / tokens.sum()).exp())
        return _means(accuracy=hits / tokens.clamp(min=1), loss=losses) | {"perplexity": perplexity}

    @staticmethod
    def _sums(losses: Tensor, hits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        return hits.sum(1), mean_over_targets(losses, labels), (labels != IGNORED).sum(1)


class Answer(NextToken):
    """A decoder's targets are an answer's ids. It is accurate if it gets all of them right."""

    names = ("accuracy", "loss", "anls", "exact_match")

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return mean_over_targets(token_scores(logits_of(outputs), targets)[0], targets)

    def kept(self, model: nn.Module, inputs: Batch, targets: Tensor) -> tuple[Tensor, ...]:
        return self._sums(*token_scores(logits_of(forward(model, inputs)), targets), targets)

    def metrics(self, *kept: Tensor) -> dict[str, float]:
        hits, losses, tokens = kept
        return _means(accuracy=hits == tokens, loss=losses)


class Density(Objective):
    """No target: the output is the log-likelihood of the row itself."""

    names = ("loss",)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return -logits_of(outputs)[:, 0] * (targets != IGNORED)

    def metrics(self, *kept: Tensor) -> dict[str, float]:
        return _means(loss=self.loss(*kept))


OBJECTIVES: dict[str, type[Objective]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "next_token": NextToken,
    "answer": Answer,
    "density": Density,
}


def _means(**values: Tensor) -> dict[str, float]:
    return {name: float(each.double().mean()) for name, each in values.items()}
