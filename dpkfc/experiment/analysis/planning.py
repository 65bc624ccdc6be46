"""What public rows say of a private run before it is made (Bu et al., arXiv 2402.18752)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import Batch, LossFn
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.independence import evaluating
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.experiment.analysis.hessian import Hessian
from dpkfc.privacy.plan import PrivacyPlan


@dataclass(frozen=True)
class Landscape:
    """Measures the loss on some public rows, at the model's present weights."""

    model: nn.Module
    loss: LossFn
    batches: Sequence[tuple[Batch, Batch]]

    def curvature(self, plan: PrivacyPlan, probes: int, seed: int) -> dict[str, float]:
        """Estimate the Hessian's trace, how much noise slows training, and the best batch size.

        With clipped gradients scaled to norm 1, c their mean factor, and sigma their noise:

            decelerator = sigma^2 tr(H) / (B c^2),
            the best batch size B = sqrt(sigma^2 tr(H) / (c^2 G'HG)).
        """
        hessian = Hessian(self.model, self.loss, self.batches)
        generator = torch.Generator().manual_seed(seed)
        signs = (hessian.random_signs(generator) for _ in range(probes))
        traces = torch.stack([vector @ hessian.times(vector) for vector in signs])
        gradient = hessian.gradient()
        trace, along = float(traces.mean()), float(gradient @ hessian.times(gradient))
        factor = float(plan.clipping.weights(self._clipped(plan.clipping)[1]).mean())
        drag = plan.noise_variance * trace / factor**2  # the clip norm cancels
        return {
            "trace": trace,
            "trace_error": float(traces.std()) / math.sqrt(probes),
            "curvature_along_gradient": along,
            "clipping_factor": factor / plan.clipping.norm,
            "decelerator": drag / plan.schedule.batch_size,
            "best_batch_size": math.sqrt(drag / along) if min(drag, along) > 0 else math.nan,
        }

    def variances(
        self, plan: PrivacyPlan, plan_for: Callable[[int], PrivacyPlan]
    ) -> Iterator[dict[str, Any]]:
        """Yield the mean clipped gradient's variance from sampling and from noise, by batch size.

        Each variance is summed over the gradient's coordinates.
        """
        total, norms = self._clipped(plan.clipping)
        square = float((plan.clipping.weights(norms) * norms).nan_to_num(0).square().mean())
        if plan.mechanism.zero_out:  # a batch of a fixed size does not vary along the mean
            square -= float((total / len(norms)).square().sum())
        rows = plan.schedule.dataset_size
        for size in sorted({min(rows, 4**n) for n in range(2, 20)} | {plan.schedule.batch_size}):
            other = plan_for(size)
            yield {
                "batch_size": size,
                "noise_multiplier": other.noise_multiplier,
                "sampling": (1 - size / rows) * square / size,
                "noise": len(total) * other.noise_variance / size**2,
            }

    def _clipped(self, clipping: Clipping) -> tuple[Tensor, Tensor]:
        with evaluating(self.model):
            found = OnePassEngine(self.model, self.loss).clipped_sum(self.batches, clipping)
        return torch.cat([part.flatten() for part in found.gradients.values()]), found.norms
