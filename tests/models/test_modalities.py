"""Networks, probes, losses and scores for signals, volumes and masks."""

import itertools
from statistics import fmean

import pytest
import torch

from dpkfc.data import Data, Split
from dpkfc.engine.batches import IGNORED
from dpkfc.evaluation.noisy import histogram
from dpkfc.experiment.assembly.methods import build_source
from dpkfc.models.small import cnn
from dpkfc.models.unet import unet
from dpkfc.training.metrics import constant_dice, dice
from dpkfc.training.objectives import Segmentation
from tests.commands import config_of
from tests.oracle import assert_matches_with, cross_entropy
from tests.privacy.test_risk import scored


def data_of(shape, has_masks=False):
    masks = torch.randint(3, (4, *shape[1:]), dtype=torch.int8)
    rows = Split(torch.randn(4, *shape), masks if has_masks else torch.arange(4) % 3)
    return Data(rows, rows, 3, objective="segmentation" * has_masks)


def test_the_cnn_of_images_keeps_its_weights():
    shapes = {name: [*x.shape] for name, x in cnn(data_of((1, 28, 28))).named_parameters()}
    weights = {0: [16, 1, 3, 3], 3: [32, 16, 3, 3], 7: [128, 1568], 9: [3, 128]}
    assert shapes == {f"{n}.weight": x for n, x in weights.items()} | {
        f"{n}.bias": x[:1] for n, x in weights.items()
    }


@pytest.mark.parametrize("shape", [(2, 4), (1, 16_000), (1, 4, 4, 4), (1, 9, 64, 33)])
def test_the_cnn_stays_small_at_any_size(shape):
    model = cnn(data_of(shape))
    assert model(torch.zeros(2, *shape)).shape == (2, 3)
    assert sum(x.numel() for x in model.parameters()) < 100_000


@pytest.mark.parametrize("kind", ["none", "kfac_both_low_rank"])
@pytest.mark.parametrize(
    ("shape", "has_masks"),
    [((2, 141), False), ((1, 5, 6, 7), False), ((2, 7, 10), True), ((1, 5, 4, 6), True)],
)
def test_the_fast_path_agrees_with_a_loop(kind, shape, has_masks):
    data = data_of(shape, has_masks)
    model = unet(data, width=4) if has_masks else cnn(data)
    loss = Segmentation(3).loss if has_masks else cross_entropy
    assert_matches_with(kind, model.double(), loss, data.train.inputs.double(), data.train.targets)


@pytest.mark.parametrize("shape", [(1, 256), (1, 32, 32), (1, 32, 32, 32)])
def test_each_octave_of_the_probes_has_the_same_power(shape):
    source = build_source(config_of("model=cnn"), "pink", data_of(shape))
    probes, _ = next(source.draw(16 if len(shape) == 4 else 128, torch.manual_seed(0)))
    power = torch.fft.fftn(probes[:, 0], dim=[*range(1, len(shape))]).abs().square().mean(0)
    axes = [torch.fft.fftfreq(size) for size in shape[1:]]
    frequency = torch.stack(torch.meshgrid(axes, indexing="ij")).norm(dim=0)
    low, high = (power[(x < frequency) & (frequency <= 2 * x)].sum() for x in (0.11, 0.22))
    assert float(low / high) == pytest.approx(1, rel=0.15)


def test_probes_bring_smooth_masks_of_every_class():
    source = build_source(config_of("model=unet"), "pink", data_of((1, 16, 16), True))
    _, masks = next(source.draw(8, torch.manual_seed(0)))
    assert (masks.shape, masks.unique().tolist()) == ((8, 16, 16), [0, 1, 2])
    assert (masks[:, 1:] == masks[:, :-1]).float().mean() > 0.7


def plain_dice(predicted, mask):
    pairs = [
        [{n for n, x in enumerate(own.flatten().tolist()) if x == c} for own in (predicted, mask)]
        for c in (1, 2)
    ]
    return fmean([2 * len(a & b) / (len(a) + len(b)) for a, b in pairs if a or b] or [1])


def test_dice_agrees_with_sets():
    every = torch.tensor([*itertools.product(range(3), repeat=6)]).view(-1, 2, 1, 3)
    expected = [plain_dice(*pair) for pair in every]
    assert dice(every[:, 0], every[:, 1], 3).tolist() == pytest.approx(expected)


def test_the_constant_is_the_best_fixed_mask():
    masks = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 2], [1, 1, 0, 2], [1, 1, 0, 2], [1, 1, 1, 2]])
    constants = torch.tensor([*itertools.product(range(3), repeat=4)])
    for rows in (masks, torch.cat([masks[:1], 0 * masks])):
        best = max(fmean(plain_dice(x, mask) for mask in rows) for x in constants)
        assert constant_dice(rows, 3) == pytest.approx(best)


def test_the_loss_is_each_examples_own_and_a_blank_has_none():
    logits, masks = torch.randn(3, 3, 4, 5), torch.randint(3, (3, 4, 5), dtype=torch.int8)
    masks[2] = IGNORED
    expected = []
    for own, mask in zip(logits[:2], masks, strict=False):
        pairs = [(own.softmax(0)[c], mask == c) for c in (1, 2)]
        soft = fmean((2 * p[t].sum() + 1) / ((p * p).sum() + t.sum() + 1) for p, t in pairs)
        expected.append(1 - soft + float(cross_entropy(own[None], mask[None].long()).mean()))
    assert Segmentation(3).loss(logits, masks).tolist() == pytest.approx([*expected, 0])


def test_the_noisy_dice_is_near_the_exact_one_and_a_row_moves_it_by_at_most_one():
    kept, objective = torch.rand(2000, 2).sqrt(), Segmentation(2)
    found = scored(objective, kept, None, 5.0)["dice"]
    assert found.low < kept[:, 0].mean() < found.high < found.low + 0.06
    assert scored(objective, kept[:20], None, 5.0) == {}
    for score in (0, 0.3, 1, 7, -7, torch.nan):
        assert abs(histogram(objective, torch.tensor([[score, 0.0]]), None)).sum() == pytest.approx(
            1
        )
