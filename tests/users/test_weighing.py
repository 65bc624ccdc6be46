"""Users weigh by their rows, so that predictions are calibrated for rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import dpkfc
from dpkfc.data.types import Split, Weighing
from dpkfc.data.weighing import _EDGES, _best
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.privacy.histograms import NoisyCounts
from tests.commands import result_of, train

RUN = "dataset=csv dataset.label=y dataset.user=who privacy.accountant=rdp release=false steps=80"


@pytest.mark.parametrize("parts", [[13], [4, 6, 3]])
def test_the_clipped_sum_is_that_of_a_loop_over_users(parts):
    torch.manual_seed(0)
    model, sizes = nn.Linear(3, 1), torch.tensor([1, 1, 2, 3, 6])
    inputs, targets = torch.randn(13, 3), torch.randn(13)

    def loss(outputs, wanted):
        return (outputs[:, 0] - wanted).square()

    expected, norms = 0, []
    for rows in torch.arange(13).split(sizes.tolist()):
        total = loss(model(inputs[rows]), targets[rows]).sum() / max(len(rows), 3)
        own = torch.cat([x.flatten() for x in torch.autograd.grad(total, [*model.parameters()])])
        norms.append(float(own.norm()))
        expected = expected + own * min(1, 1.5 / own.norm())
    assert min(norms) < 1.5 < max(norms)
    batches = zip(inputs.split(parts), targets.split(parts), strict=True)
    found = OnePassEngine(model, loss).clipped_sum(batches, Clipping(1.5, "flat", 3), sizes=sizes)
    flat = torch.cat([found.gradients[name].flatten() for name in ("weight", "bias")])
    torch.testing.assert_close(flat, expected, rtol=1e-4, atol=1e-4)


def test_no_users_shares_add_up_to_more_than_one():
    users = np.array([5, 7, 7, 9, 9, 9, 9], np.uint64)
    split = Split(torch.zeros(7, 1), torch.zeros(7), users=users)
    assert split.shares(3) == pytest.approx([1 / 3] * 3 + [1 / 4] * 4)


@pytest.mark.parametrize(
    ("by_size", "deviation", "rows"),
    [
        ({1: 9000}, 5, 1),
        ({1: 9000, 3: 2000}, 5, 3),
        ({1: 9000, 3: 2000}, 600, 1),
        ({}, 5, 1),
        ({1: 7778, 4: 1951, 96: 88}, 28, 4),  # the last is noise
        ({1: 2000, 2: 2000, 8: 360, 12: 360}, 20, 12),
    ],
)
def test_users_weigh_by_their_rows_as_far_as_the_noise_allows(by_size, deviation, rows):
    counts = np.array([by_size.get(size, 0.0) for size in _EDGES[:-1]])
    assert Weighing(*_best(NoisyCounts(counts, deviation, 0.0))).rows == rows


@pytest.mark.filterwarnings("ignore:release=false")
def test_frequent_patients_count_as_often_as_they_come(tmp_path):
    draw = np.random.default_rng(0)
    who = np.arange(12_000).repeat(sizes := draw.choice([1, 4], 12_000, p=[0.8, 0.2]))
    is_ill = draw.random(len(who)) < np.where(sizes[who] > 1, 0.4, 0.1)
    frame = pd.DataFrame({"who": who, "age": draw.integers(20, 90, len(who)), "y": is_ill * 1})
    frame.to_csv(tmp_path / "t.csv", index=False)
    for weigh, rate in (("rows", 0.25), ("users", 0.16)):
        table = [f"dataset.path={tmp_path / 't.csv'}", f"dataset.weigh={weigh}"]
        folder = train(tmp_path / weigh, RUN, table)
        assert result_of(folder)["epsilon"] <= 3
        chances = dpkfc.load(folder).predict_proba(frame)[:, 1]
        assert chances.mean() == pytest.approx(rate, abs=0.015)
