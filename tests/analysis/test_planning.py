import pytest
import torch
from torch import nn
from torch.nn import functional

from dpkfc.engine.clipping import Clipping
from dpkfc.experiment.analysis.planning import Landscape
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.schedule import Schedule

ROWS, CLIP, NOISE, BATCH = 64, 0.5, 2.0, 16


def plan_for(size):
    schedule = Schedule(ROWS, size, 1)
    return PrivacyPlan.create(
        schedule, Clipping(CLIP), epsilon=None, noise_multiplier=NOISE, delta=1e-5
    )


@pytest.fixture
def case():
    model = nn.Linear(3, 2, bias=False).double()
    x, y = torch.randn(ROWS, 3).double() + 1, torch.randint(2, (ROWS,))

    def losses(weights):
        return functional.cross_entropy(x @ weights.view(2, 3).T, y, reduction="none")

    weights = model.weight.detach().flatten()
    each = torch.func.jacrev(losses)(weights)
    hessian = torch.func.hessian(lambda w: losses(w).mean())(weights)
    return (
        Landscape(
            model, nn.CrossEntropyLoss(reduction="none"), [(x[:40], y[:40]), (x[40:], y[40:])]
        ),
        each,
        hessian,
    )


def test_the_decelerator_and_the_best_batch_follow_from_the_exact_hessian(case):
    landscape, each, hessian = case
    found = landscape.curvature(plan_for(BATCH), probes=400, seed=0)
    assert found["trace"] == pytest.approx(float(hessian.trace()), abs=4 * found["trace_error"])
    factor = float((1 / each.norm(dim=1).clamp(min=CLIP)).mean())
    along, drag = (
        float(each.mean(0) @ hessian @ each.mean(0)),
        NOISE**2 * found["trace"] / factor**2,
    )
    assert found["decelerator"] == pytest.approx(drag / BATCH)
    assert found["best_batch_size"] == pytest.approx((drag / along) ** 0.5)


def test_the_sampling_variance_is_that_of_poisson_batches(case):
    landscape, each, _ = case
    clipped = each * CLIP / each.norm(dim=1, keepdim=True).clamp(min=CLIP)
    means = (torch.rand(20_000, ROWS) < BATCH / ROWS).double() @ clipped / BATCH
    found = next(landscape.variances(plan_for(BATCH), plan_for))
    assert found["sampling"] == pytest.approx(float(means.var(0).sum()), rel=0.05)
