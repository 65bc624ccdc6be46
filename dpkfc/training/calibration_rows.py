"""The side of a calibration that holds the private rows."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dpkfc.engine.batches import IGNORED, Fetch, device_of, fetched, forward, logits_of
from dpkfc.engine.independence import evaluating
from dpkfc.engine.numerics import autocast
from dpkfc.training.private import PrivateGradient
from dpkfc.training.recalibration import Question


@dataclass(frozen=True)
class CalibrationRows:
    """Answers questions on the training rows, at the weights that the model has at the first."""

    gradient: PrivateGradient
    fetch: Fetch
    batch_limit: int

    def answer(self, question: Question) -> tuple[Tensor, float]:
        """Release the noisy sum that is asked for. The caller must ask for each number once."""
        plan, gradient = self.gradient.plan, self.gradient
        assert plan.calibration
        streams = gradient.streams.branch("calibration")
        noisy = plan.whole.noisy_sum(plan.calibration, plan.exact_units, streams)
        terms = question.terms(*self._outputs)
        if (owners := gradient.roster.owners) is not None:  # a user weighs as in training
            terms /= owners.bincount().clamp(min=plan.clipping.weighed_rows)[owners, None, None]
        noisy.add_noise([total := terms.sum(0)], question.number)
        return total, noisy.noise.deviation

    @cached_property
    @torch.no_grad()
    def _outputs(self) -> tuple[Tensor, Tensor]:
        """Each row's logits and labels, in order, by task. The ranks share the work."""
        model, gradient = self.gradient.model, self.gradient
        ranks, owners = gradient.ranks, gradient.roster.owners
        own = ranks.shard(
            torch.arange(gradient.plan.exact_units if owners is None else len(owners))
        )
        with evaluating(model), autocast(device_of(model), gradient.engine.autocast):
            found = [
                (logits_of(forward(model, x)).float().cpu(), torch.as_tensor(y).cpu())
                for x, y in fetched(self.fetch, own, self.batch_limit)
            ]
        order = torch.cat(ranks.gather(own)).argsort()
        pairs = (pair for part in ranks.gather(found) for pair in part)
        logits, targets = (torch.cat(x)[order] for x in zip(*pairs, strict=True))
        if targets.ndim == 1 and logits.shape[1] > 1:
            return logits[:, None], targets[:, None]
        # Each of several labels is a task with two classes.
        labels = (targets > 0.5).long().where(targets != IGNORED, IGNORED).view(logits.shape)
        return torch.stack([torch.zeros_like(logits), logits], 2), labels
