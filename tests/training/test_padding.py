"""Batches that are padded to their longest example."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import dpkfc
from dpkfc.integrations.opacus import PrivacyEngine

REFUSED = "padded to their longest example"


class Reader(nn.Module):
    def __init__(self, pooling, filler=0):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 16), nn.Linear(16, 2)
        self.lstm = nn.LSTM(16, 16, batch_first=True) if pooling == "last state" else None
        self.pooling, self.filler = pooling, filler

    def forward(self, ids, mask):
        states, mask = self.words(ids), mask[..., None]
        pooled = {
            "last state": lambda: self.lstm(states)[0][:, -1],
            "mean": lambda: states.mean(1),
            "maximum": lambda: states.amax(1),
            "masked mean": lambda: (states * mask).sum(1) / mask.sum(1).clamp(min=1),
            "none": lambda: states,
        }
        return self.head(pooled[self.pooling]())


def texts():
    return [torch.randint(1, 29, (int(n),)) for n in torch.randperm(48) + 2]


def padded(rows, filler=0, is_left=False):
    ids = pad_sequence([x.flip(0) if is_left else x for x in rows], True, filler)
    ids = ids.flip(1) if is_left else ids
    return ids, ids != filler


def loop(model, collate, loss):
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(texts(), 12, collate_fn=collate),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    for ids, mask in loader:
        loss(model(ids, mask=mask), mask).backward()
        optimizer.step()


def expecting(is_refused):
    return (
        pytest.raises(dpkfc.UsageError, match=REFUSED) if is_refused else contextlib.nullcontext()
    )


def of_texts(logits, mask):
    return functional.cross_entropy(logits, torch.zeros(len(logits)).long())


@pytest.mark.filterwarnings("ignore::dpkfc.errors.SlowPathWarning")
@pytest.mark.parametrize("pooling", ["last state", "mean", "maximum", "masked mean"])
@pytest.mark.parametrize(("filler", "is_left"), [(0, False), (29, True)])
def test_a_model_that_reads_its_padding_is_refused_whatever_its_arguments_are_called(
    pooling, filler, is_left
):
    with expecting(pooling != "masked mean"):
        loop(Reader(pooling), lambda rows: padded(rows, filler, is_left), of_texts)


@pytest.mark.parametrize("pooling", ["mean", "masked mean"])
def test_a_mask_may_mark_the_padding_itself(pooling):
    class Inverse(Reader):
        def forward(self, ids, mask):
            return super().forward(ids, ~mask)

    with expecting(pooling == "mean"):
        loop(Inverse(pooling), lambda rows: (ids := padded(rows)[0], ids == 0), of_texts)


def test_real_zeros_before_the_padding_are_told_from_it_by_the_lengths():
    class ByLength(Reader):
        def forward(self, ids, mask):
            return super().forward(ids, torch.arange(ids.shape[1]) < mask[:, None])

    def collate(rows):
        rows = [functional.pad(x, (0, len(x) % 4)) for x in rows]
        return padded(rows)[0], torch.tensor([*map(len, rows)])

    loop(model := ByLength("masked mean"), collate, of_texts)
    assert model.head.weight.grad.any()


def test_padding_to_one_length_is_public():
    def collate(rows):
        ids = functional.pad(padded(rows)[0], (0, 50))[:, :50]
        return ids, ids > 0

    loop(model := Reader("mean"), collate, of_texts)
    assert model.head.weight.grad.any()


def of_words(ignored, reduction):
    def loss(logits, mask):
        targets = torch.where(mask, 1, ignored).flatten()
        return functional.cross_entropy(logits.flatten(0, 1), targets, reduction=reduction).mean()

    return loss


@pytest.mark.parametrize(
    ("ignored", "reduction", "is_refused"),
    [(-100, "mean", False), (0, "mean", True), (-100, "none", True)],
)
def test_a_loss_that_depends_on_the_padding_is_refused(ignored, reduction, is_refused):
    with expecting(is_refused):
        loop(Reader("none"), padded, of_words(ignored, reduction))


@pytest.mark.parametrize("pooling", ["mean", "masked mean"])
def test_make_private_tests_the_padding_too(pooling):
    model, rows = Reader(pooling), texts()
    private = dpkfc.make_private(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        nn.CrossEntropyLoss(reduction="none"),
        dataset_size=48,
        batch_size=12,
        epochs=1,
        clip=1.0,
        noise_multiplier=1.0,
    )
    with expecting(pooling == "mean"):
        for batch in private.batches():
            private.step(padded([rows[n] for n in batch]), batch % 2)
