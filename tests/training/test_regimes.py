"""The individual filter, public data, and runs that continue others, in the Python API."""

import pytest
import torch
from torch import nn

import dpkfc
from dpkfc.privacy.accounting import epsilon_bound
from dpkfc.releases.sgd.continual import Patience, mix_in, reset_moments
from dpkfc.training import loop


def linear(rows, **options):
    """An example's gradient is its input."""
    model = nn.Linear(rows, 1, bias=False).double()
    arguments = {"batch_size": rows, "epochs": 10, "clip": 1, "noise_multiplier": 0, "seed": 0}
    optimizer = torch.optim.SGD(model.parameters(), 1)
    loss = lambda outputs, _: outputs[:, 0]  # noqa: E731
    return dpkfc.make_private(model, optimizer, loss, dataset_size=rows, **arguments | options)


def gradients(private, x, steps=None):
    """[step, coordinate], as sums."""
    found = []
    for _, batch in zip(range(steps or private.steps), private.batches(), strict=False):
        private.step(x[batch], torch.zeros(len(batch)))
        found.append(private.model.weight.grad[0] * private.schedule.batch_size)
    return torch.stack(found)


def test_the_filter_stops_each_row_at_its_own_budget():
    sizes = [5.0, 1.0, 0.8, 0.1, 0.0]
    private = linear(5, mechanism=dpkfc.Individual(0.4), physical_batch_size=2)
    found = gradients(private, torch.tensor(sizes).double().diag())
    for size, column in zip(sizes, found.T, strict=True):
        left, expected = 4.0, []
        for _ in range(10):
            expected.append(min(size, 1, max(left, 0) ** 0.5))
            left -= expected[-1] ** 2
        assert column.tolist() == pytest.approx(expected, abs=1e-5)
    assert found.square().sum(0).max() <= 4
    assert private.gradient.filter.spent.tolist() == pytest.approx([4, 4, 4, 0.1, 0])


def test_the_filter_is_charged_its_budget_and_gives_no_credit_for_sampling():
    private = linear(5, mechanism=dpkfc.Individual(0.4), noise_multiplier=2)
    assert private.plan.spent(1).epsilon == pytest.approx(1.9931, abs=1e-3)
    assert private.plan.spent(10).epsilon == pytest.approx(4.3772, abs=1e-3)
    with pytest.raises(dpkfc.UsageError, match="needs full batches"):
        linear(5, mechanism=dpkfc.Individual(), batch_size=4)


def test_a_release_stores_no_spending_and_resumes_as_if_all_had_spent_the_most():
    x = torch.tensor([5.0, 0.9]).double().diag()
    first, second = (linear(2, mechanism=dpkfc.Individual(0.4), seed=None) for _ in range(2))
    gradients(first, x, steps=3)
    assert "unprotected_spending" not in first.state_dict()
    second.load_state_dict(first.state_dict())
    assert gradients(second, x).square().sum(0).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("seeds", "resumes_at"), [((0, 0), 2), ((0, 1), 4), ((None, 0), 4), ((0, None), 4)]
)
def test_another_key_forfeits_the_rest_of_a_shuffled_epoch(seeds, resumes_at):
    first, second = (linear(8, batch_size=2, mechanism=dpkfc.Shuffle(), seed=x) for x in seeds)
    gradients(first, torch.eye(8).double(), steps=2)
    second.load_state_dict(first.state_dict())
    assert second.steps_taken == resumes_at


def test_a_release_ends_if_it_resumes_with_no_budget_left():
    first, second = (linear(2, mechanism=dpkfc.Individual(0.4), seed=None) for _ in range(2))
    gradients(first, torch.eye(2).double(), steps=4)
    second.load_state_dict(first.state_dict())
    assert second.steps_taken == second.steps


def test_budgets_compose_and_noise_is_not_replayed():
    x = torch.zeros(4, 4).double()
    first = linear(4, noise_multiplier=5)
    noise = gradients(first, x)
    second = linear(4, noise_multiplier=5, after=first.history())
    assert second.epsilon() == first.epsilon() == pytest.approx(2.5944, abs=1e-3)
    assert not torch.isin(gradients(second, x), noise).any()
    assert second.epsilon() == pytest.approx(epsilon_bound(5, 1, 20, 1e-5).epsilon, abs=1e-3)
    rest = linear(4, noise_multiplier=None, epsilon=second.epsilon(), after=first.history())
    assert rest.noise_multiplier == pytest.approx(5, rel=1e-3)
    with pytest.raises(dpkfc.UsageError, match=r"those cost 2\.59"):
        linear(4, noise_multiplier=None, epsilon=2, after=first.history())
    with pytest.raises(dpkfc.UsageError, match="no guarantee"):
        linear(4).history()


def test_plrv_in_a_history_rules_out_the_gaussian_accountants():
    first = linear(4, noise_multiplier=5, mechanism=dpkfc.Plrv())
    gradients(first, torch.zeros(4, 4).double())
    second = linear(4, noise_multiplier=5, after=first.history())
    assert second.plan.spent(10).accountant == "integer_rdp"


def test_a_mixed_gradient_is_the_weighted_mean():
    private, public = linear(2), torch.tensor([[0.0, 3.0], [0.0, 0.5]]).double()
    mix_in(private, lambda rows: (public[rows], torch.zeros(len(rows))), 2, 0.25)
    found = gradients(private, torch.tensor([[0.2, 0.0], [0.2, 0.0]]).double(), steps=1)
    assert found[0].tolist() == pytest.approx([0.75 * 0.4, 0.25 * 1.5])


def test_patience_counts_epochs_without_a_new_best():
    private, losses = linear(2, epochs=20), iter([5, 4, 4.5, 3, 3, 3.5, 1])
    fetch = lambda rows: (torch.ones(len(rows), 2).double(), torch.zeros(len(rows)))  # noqa: E731
    loop.train(
        private, fetch, [0.1], lambda done: 1, after_step=Patience(private, losses.__next__, 2)
    )
    assert private.steps_taken == 6


@pytest.mark.parametrize("which", ["first", "both", "none"])
def test_the_reset_keeps_the_second_moment_and_the_count(which):
    weight = nn.Parameter(torch.ones(1))
    weight.grad, optimizer = torch.ones(1), torch.optim.AdamW([weight])
    optimizer.step()
    reset_moments(optimizer, which)
    state = {name: float(value) for name, value in optimizer.state[weight].items()}
    kept = {"step": 1, "exp_avg": 0.1 * (which == "none"), "exp_avg_sq": 0.001}
    assert state == pytest.approx({} if which == "both" else kept)


@pytest.mark.parametrize(
    "build",
    [
        lambda weights: torch.optim.SGD(weights, 1, momentum=0.9),
        dpkfc.AdamBC,
        lambda weights: dpkfc.DiSK(torch.optim.Adam(weights)),
    ],
)
def test_after_a_reset_no_optimizer_coasts(build):
    weight = nn.Parameter(torch.ones(1))
    weight.grad, optimizer = torch.ones(1), build([weight])
    optimizer.step()
    reset_moments(optimizer, "first")
    weight.grad, before = torch.zeros(1), weight.item()
    optimizer.step()
    assert weight.item() == before
