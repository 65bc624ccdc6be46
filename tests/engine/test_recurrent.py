"""Recurrent layers, against the loop over examples."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import dpkfc
from tests.layers import Custom
from tests.oracle import cross_entropy, loop


def assert_as_the_loop(model, inputs):
    targets = torch.arange(5) % 3
    sums, _, clip = loop(model, cross_entropy, inputs, targets)
    found = dpkfc.clipped_sum(model, cross_entropy, inputs, targets, clip=clip).gradients
    torch.testing.assert_close(found, {k: x.float() for k, x in sums.items()}, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
@pytest.mark.parametrize(
    "options",
    [{"batch_first": True}, {"num_layers": 2, "bidirectional": True}, {"bias": False}],
    ids=str,
)
def test_they_take_the_fast_path(kind, options):
    def forward(model, x):
        states, last = model.layer(x if model.layer.batch_first else x.transpose(0, 1))
        last = last[1] if isinstance(last, tuple) else last
        return model.head(states.mean(int(model.layer.batch_first))[:, -4:] + last[0])

    model = Custom(forward, layer=kind(3, 4, **options), head=nn.Linear(4, 3))
    with warnings.catch_warnings(action="error", category=dpkfc.errors.SlowPathWarning):
        assert_as_the_loop(model, torch.randn(5, 6, 3))


@pytest.mark.filterwarnings("ignore::dpkfc.errors.SlowPathWarning")
@pytest.mark.parametrize("is_sorted", [True, False])
def test_packed_sequences(is_sorted):
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.layer, self.head = nn.Embedding(9, 3), nn.LSTM(3, 4), nn.Linear(4, 3)

        def forward(self, ids, lengths):
            packed = rnn.pack_padded_sequence(self.words(ids), lengths, True, is_sorted)
            return self.head(self.layer(packed)[1][0][-1])

    model = Packing()
    lengths = torch.tensor([6, 4, 4, 2, 1] if is_sorted else [2, 6, 1, 4, 4])
    assert_as_the_loop(model, (torch.randint(9, (5, 6)), lengths))
