"""Rounding never lets a clipped gradient past the clip, and padding never changes a margin."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dpkfc
from dpkfc.engine import layout
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.errors import NoGradientWarning, SlowPathWarning
from tests.engine.test_layers import CASES
from tests.engine.test_safety import total_norm
from tests.layers import Custom, random_targets
from tests.oracle import PRECONDITIONERS, assert_matches_with, double, squared_error

PRECISIONS = st.sampled_from([None, torch.bfloat16])


def paired(outputs, targets):
    """A loss whose gradient in the outputs is the targets."""
    return (outputs * targets).flatten(1).sum(1)


def cancelling(positions, inputs, outputs, gap, is_constant):
    """Inputs that differ by `gap`, and output gradients that sum to zero."""
    shared = torch.full((inputs,), 1.37) if is_constant else torch.randn(inputs)
    a = 1e3 * shared * (1 + gap * torch.randn(1, positions, inputs))
    d = torch.randn(1, positions, outputs).bfloat16().float()
    d[:, 1::2] = -d[:, : positions - 1 : 2]
    return a, d


@settings(max_examples=150)
@given(
    positions=st.sampled_from([1, 2, 6, 24, 25, 60]),
    widths=st.sampled_from([(64, 64), (8, 300), (2500, 40), (40, 4100)]),
    gap=st.sampled_from([0, 1e-7, 1e-5, 1e-3, 1e-2, 1]),
    is_constant=st.booleans(),
    autocast=PRECISIONS,
    kind=st.sampled_from(list(PRECONDITIONERS)),
    seed=st.integers(0, 10**6),
)
def test_cancelling_positions_stay_within_the_clip(
    positions, widths, gap, is_constant, autocast, kind, seed
):
    torch.manual_seed(seed)
    a, d = cancelling(positions, *widths, gap, is_constant)
    probes = dpkfc.PublicData(*(torch.randn(4, *x.shape[1:]) for x in (a, d)))
    preconditioner = PRECONDITIONERS[kind](probes)
    preconditioner = preconditioner and replace(preconditioner, probes=4)
    options = {"autocast": autocast, "preconditioner": preconditioner}
    assert (
        total_norm(dpkfc.clipped_sum(nn.Linear(*widths), paired, a, d, clip=1e-4, **options))
        <= 1e-4
    )


@given(
    rows=st.sampled_from([2, 4, 30]),
    limit=st.sampled_from([1, 3, 64]),
    gap=st.sampled_from([0, 1e-7, 1e-4, 1e-2]),
    autocast=PRECISIONS,
)
def test_a_users_cancelling_rows_stay_within_the_clip(rows, limit, gap, autocast):
    a, d = (x[0] for x in cancelling(rows, 64, 64, gap, False))
    options = {"users": torch.zeros(rows).long(), "physical_batch_size": limit}
    found = dpkfc.clipped_sum(
        nn.Linear(64, 64), paired, a, d, clip=1e-4, autocast=autocast, **options
    )
    assert total_norm(found) <= 1e-4


@given(gap=st.sampled_from([0, 1e-7, 1e-5, 1e-2]), is_tied=st.booleans(), autocast=PRECISIONS)
def test_cancelling_lookups_stay_within_the_clip(gap, is_tied, autocast):
    def forward(m, ids):
        rows = m.table(ids)
        return rows + 1e3 * nn.functional.linear(rows.detach(), m.table.weight) if is_tied else rows

    model, d = Custom(forward, table=nn.Embedding(32, 32)), 1e3 * torch.randn(1, 3, 32)
    d[0, 2] = -(d[0, 0] + d[0, 1]) * (1 + gap)
    found = dpkfc.clipped_sum(
        model, paired, torch.ones(1, 3).long(), d, clip=1e-6, autocast=autocast
    )
    assert total_norm(found) <= 1e-6


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("kind", ["none", "kfac", "kfac_both_low_rank"])
@pytest.mark.parametrize("length", [1, 6])
@pytest.mark.parametrize("is_signal", [False, True])
def test_padding_that_switches_the_formula_leaves_the_sum(is_signal, length, kind, autocast):
    """A margin that only one of the formulas had would move this sum by a large part of it."""
    torch.manual_seed(0)
    signal = Custom(lambda m, x: m.layer(x.mT).mT, layer=nn.Conv1d(160, 160, 1))
    model = signal if is_signal else nn.Linear(160, 160)
    a, d = map(
        torch.cat, zip(*(cancelling(length, 160, 160, 0.03, False) for _ in range(8)), strict=True)
    )
    probes = dpkfc.PublicData(torch.randn(8, 30, 160), torch.randn(8, 30, 160))
    options = {"autocast": autocast, "preconditioner": PRECONDITIONERS[kind](probes)}

    def found(padded):
        x = torch.cat([a, torch.randn(8, padded - length, 160)], 1)
        y = nn.functional.pad(d, (0, 0, 0, padded - length))
        return dpkfc.clipped_sum(model, paired, x, y, clip=1, **options)

    most = layout.MatrixForm((160, 160), (0,), (1,)).gram_positions
    first, *others = map(found, (length, most, most + 1, 200))
    for other in others:
        torch.testing.assert_close(
            other.norms, first.norms, rtol=2e-3 if autocast else 2e-4, atol=0
        )


def test_one_example_on_a_rare_branch_leaves_the_others_margins():
    def forward(m, x):
        y, large = m.usual(x), x[:, 0, 0] > 1e5  # no synthetic example is
        return y.index_put((large,), m.rare(x[large])) if large.any() else y

    model = Custom(forward, usual=nn.Linear(64, 64), rare=nn.Linear(64, 64))
    a, d = map(torch.cat, zip(*(cancelling(6, 64, 64, 1e-3, False) for _ in range(4)), strict=True))
    with pytest.warns(NoGradientWarning):
        usual = dpkfc.clipped_sum(model, paired, a, d, clip=1).norms
    a[0] = 1e6
    with pytest.warns(NoGradientWarning), pytest.warns(SlowPathWarning):
        rare = dpkfc.clipped_sum(model, paired, a, d, clip=1).norms
    torch.testing.assert_close(rare[1:], usual[1:], rtol=1e-2, atol=0)


@pytest.mark.filterwarnings("ignore::dpkfc.errors.NoGradientWarning")
@pytest.mark.parametrize("case", CASES)
def test_gram_matrices_match_the_loop_on_every_kind_of_layer(monkeypatch, case, kind):
    monkeypatch.setattr(layout, "NARROW", 0)
    monkeypatch.setattr(layout, "NARROW_SIGNALS", 0)
    model, inputs = CASES[case]()
    model, inputs = model.double(), double(inputs)
    assert_matches_with(kind, model, squared_error, inputs, random_targets(model, inputs))


def test_a_large_convolution_on_few_positions_matches_the_loop(kind):
    """Its products are large enough to be taken as convolutions."""
    layer, images = nn.Conv2d(96, 128, 3), torch.randn(64, 96, 4, 4)
    assert_matches_with(kind, layer, squared_error, images, random_targets(layer, images))


def test_a_convolution_over_several_frames_of_each_example(kind):
    frames = nn.Flatten(0, 1), nn.Conv2d(8, 16, 3, padding=1), nn.Unflatten(0, (-1, 3))
    model, clips = nn.Sequential(*frames), torch.randn(4, 3, 8, 6, 5)
    assert_matches_with(kind, model, squared_error, clips, random_targets(model, clips))


@pytest.mark.filterwarnings("ignore::dpkfc.errors.NoGradientWarning")
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(128, 128), (16, 128)), (nn.Conv2d(16, 16, 3), (16, 12, 12))]
)
def test_a_zero_gradient_that_owns_no_memory_has_no_norm(layer, shape):
    x = torch.randn(4, *shape)
    found = dpkfc.clipped_sum(layer, lambda y, _: y.sgn().flatten(1).sum(1), x, x, clip=1)
    assert found.norms.tolist() == pytest.approx([0] * 4, abs=1e-12)


class Types(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen |= {x.dtype for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result


def test_a_clipped_sum_has_no_float64():
    def forward(m, ids):
        return nn.functional.linear(m.mix(m.table(ids)), m.table.weight)

    model, ids = (
        Custom(forward, table=nn.Embedding(90, 64), mix=nn.Linear(64, 64)),
        torch.randint(90, (4, 20)),
    )
    engine, batch = OnePassEngine(model, paired), (ids, torch.randn(4, 20, 90))
    engine.clipped_sum([batch], Clipping(1))
    with Types() as types:
        engine.clipped_sum([batch], Clipping(1))
    assert torch.float32 in types.seen
    assert torch.float64 not in types.seen


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("widths", [(64, 64), (48, 96)])
def test_one_long_example_moves_a_sum_of_many_like_ones_by_the_clip(autocast, widths):
    model, pad = nn.Linear(*widths, bias=False), partial(nn.functional.pad, pad=(0, 0, 0, 56))
    short, long = ([torch.randn(1, n, width) for width in widths] for n in (8, 64))
    alike = [x.repeat(2048, 1, 1) for x in short]
    more = [torch.cat([pad(x), one]) for x, one in zip(alike, long, strict=True)]
    sums = [dpkfc.clipped_sum(model, paired, *x, clip=1, autocast=autocast) for x in (alike, more)]
    assert (sums[0].gradients["weight"] - sums[1].gradients["weight"]).norm() <= 1.005
