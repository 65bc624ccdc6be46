"""What each example has spent under the individual filter. It describes a run, and is no bound."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpkfc.training.steps import PrivateTraining


def individual_epsilons(training: PrivateTraining, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Compute each example's own Gaussian-DP mu and epsilon from the budget that it has used.

    Only the gradients count, and no private factor. `classes` has a name for each row.
    """
    plan, spent = training.plan, training.gradient.filter.spent
    assert spent is not None
    mu = spent.cpu().sqrt() / (plan.noise_multiplier * plan.clipping.norm)
    rows = zip(classes, mu.tolist(), gdp_epsilon(mu, plan.delta).tolist(), strict=True)
    return [dict(zip(("class", "mu", "epsilon"), row, strict=True)) for row in rows]


def gdp_epsilon(mu: Tensor, delta: float) -> Tensor:
    """Convert Gaussian-DP parameters mu to epsilons at this delta.

    It solves delta = Phi(-eps / mu + mu / 2) - e^eps Phi(-eps / mu - mu / 2) by bisection.
    """
    low, high, log_phi = torch.zeros_like(mu), mu * (mu / 2 + 40), torch.special.log_ndtr
    for _ in range(60):
        middle = (low + high) / 2
        found = (
            log_phi(mu / 2 - middle / mu).exp() - (middle + log_phi(-mu / 2 - middle / mu)).exp()
        )
        low, high = middle.where(found > delta, low), high.where(found > delta, middle)
    return high
