"""Every layer against the float64 loop, with each preconditioner and with none."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.layers import Custom, parameter, random_targets
from tests.oracle import assert_matches_loop, assert_matches_with, double, squared_error

B = 5


def ids(*shape):
    return torch.randint(6, (B, *shape))


def floats(*shape):
    return torch.randn(B, *shape)


def frozen(model, *names):
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def after_linear(layer, width=6):
    for p in layer.parameters():
        nn.init.normal_(p)
    return nn.Sequential(nn.Linear(width, width), layer)


def frozen_batch_norm():
    layer = nn.BatchNorm2d(4).eval()
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return after_linear(layer)


def tied_head(width, size, bias):
    table, head = nn.Embedding(size, width, padding_idx=1), nn.Linear(width, size, bias=bias)
    head.weight = table.weight
    return nn.Sequential(table, nn.Linear(width, width), nn.Tanh(), head)


def shared_weight():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 2))
    model[2].weight = model[0].weight
    return model


def in_place_residual(m, x):
    y = m.first(x).relu_()
    z = m.second(y)
    z += y
    return z.relu_()


def added_in_place(m, x):
    y = m.fc(x)
    y.add_(m.table)
    return y


def class_token(m, x):
    tokens = torch.cat([m.token.expand(len(x), -1, -1), m.fc(x)], dim=1)
    return (tokens + m.table[:, : tokens.shape[1]]).tanh().mean(1)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * functional.linear(x.tanh(), bias=self.bias, weight=self.weight)


def fc(inputs=6, outputs=6):
    return nn.Linear(inputs, outputs)


CASES = {
    "linear": lambda: (nn.Sequential(fc(6, 9), nn.ReLU(), fc(9, 3)), floats(6)),
    "linear_no_bias": lambda: (nn.Linear(6, 7, bias=False), floats(6)),
    "linear_one_output": lambda: (fc(6, 1), floats(6)),
    "linear_few_positions": lambda: (fc(20, 24), floats(3, 20)),
    "linear_many_positions": lambda: (fc(4, 3), floats(7, 2, 4)),
    "linear_positions_equal_batch": lambda: (fc(20, 24), floats(B, 20)),
    "time_first": lambda: (
        Custom(lambda m, x: m.fc(x.transpose(0, 1)).mean(0), fc=fc(20, 24)),
        floats(B, 20),
    ),
    "flattened_positions": lambda: (
        Custom(lambda m, x: m.fc(x.flatten(0, 1)).view(len(x), -1), fc=fc()),
        floats(2, 6),
    ),
    "keyword_call": lambda: (Custom(lambda m, x: m.fc(input=x), fc=fc()), floats(6)),
    "subclass": lambda: (Doubled(6, 4), floats(6)),
    "matmul": lambda: (Custom(lambda m, x: x @ m.w, w=parameter(6, 9)), floats(2, 6)),
    "weight_read_outside": lambda: (
        Custom(lambda m, x: m.out(functional.linear(m.fc(x), m.fc.weight)), fc=fc(), out=fc()),
        floats(6),
    ),
    "called_twice": lambda: (Custom(lambda m, x: m.fc(m.fc(x).tanh()), fc=fc(20, 20)), floats(20)),
    "shared_weight_own_biases": lambda: (shared_weight(), floats(6)),
    "weight_and_its_transpose": lambda: (
        Custom(lambda m, x: m.fc(m.a(x)) @ m.a.weight, a=fc(), fc=fc()),
        floats(6),
    ),
    "unused_head": lambda: (Custom(lambda m, x: m.fc(x), fc=fc(), unused=fc()), floats(6)),
    "discarded_call": lambda: (Custom(lambda m, x: (m.fc(x * 2), m.fc(x))[1], fc=fc()), floats(6)),
    "used_without_gradient": lambda: (
        Custom(lambda m, x: m.fc(torch.no_grad()(m.fc)(x)), fc=fc()),
        floats(6),
    ),
    "frozen_weight": lambda: (frozen(nn.Sequential(fc(), fc()), "0.weight"), floats(2, 6)),
    "frozen_bias": lambda: (frozen(nn.Sequential(fc(), fc()), "1.bias"), floats(6)),
    "frozen_middle": lambda: (
        frozen(nn.Sequential(fc(), fc(), fc()), "1.weight", "1.bias"),
        floats(6),
    ),
    "in_place_relu": lambda: (nn.Sequential(fc(), nn.ReLU(inplace=True), fc()), floats(3, 6)),
    "in_place_residual": lambda: (
        Custom(in_place_residual, first=nn.Conv2d(2, 3, 1), second=nn.Conv2d(3, 3, 3, padding=1)),
        floats(2, 4, 4),
    ),
    "frames_through_conv": lambda: (
        Custom(lambda m, x: m.conv(x.flatten(0, 1)).reshape(len(x), -1), conv=nn.Conv2d(2, 3, 2)),
        floats(3, 2, 4, 4),
    ),
    "embedding": lambda: (nn.Sequential(nn.Embedding(6, 4, padding_idx=2), fc(4)), ids(9)),
    "embedding_one_id": lambda: (nn.Sequential(nn.Embedding(6, 4, padding_idx=-1), fc(4)), ids()),
    "embedding_sparse": lambda: (nn.Sequential(nn.Embedding(6, 4, sparse=True), fc(4)), ids(2, 3)),
    "embedding_twice": lambda: (
        Custom(lambda m, x: m.fc(m.e(x) * m.e(5 - x)), e=nn.Embedding(6, 6), fc=fc()),
        ids(4),
    ),
    "shared_positions": lambda: (
        Custom(lambda m, x: m.fc(x + m.e(torch.arange(B))), e=nn.Embedding(9, 6), fc=fc()),
        floats(B, 6),
    ),
    "shared_positions_2d": lambda: (
        Custom(lambda m, x: m.fc(x + m.e(torch.arange(3)[None])), e=nn.Embedding(9, 6), fc=fc()),
        floats(3, 6),
    ),
    "tied_head_few_positions": lambda: (tied_head(12, 30, bias=False), ids(4)),
    "tied_head_many_positions": lambda: (tied_head(3, 6, bias=True), ids(9)),
    "layer_norm": lambda: (after_linear(nn.LayerNorm(6)), floats(3, 6)),
    "layer_norm_2d": lambda: (after_linear(nn.LayerNorm((3, 6), bias=False)), floats(3, 6)),
    "rms_norm": lambda: (after_linear(nn.RMSNorm(6, eps=1e-6)), floats(3, 6)),
    "group_norm": lambda: (after_linear(nn.GroupNorm(2, 4)), floats(4, 3, 6)),
    "instance_norm": lambda: (after_linear(nn.InstanceNorm1d(4, affine=True)), floats(4, 6)),
    "frozen_batch_norm": lambda: (frozen_batch_norm(), floats(4, 3, 6)),
    "class_token": lambda: (
        Custom(class_token, token=parameter(1, 1, 6), table=parameter(1, 9, 6), fc=fc()),
        floats(B - 1, 6),
    ),
    "repeated_token": lambda: (
        Custom(lambda m, x: m.fc(x * m.token.repeat(len(x), 1, 1)), token=parameter(2, 6), fc=fc()),
        floats(2, 6),
    ),
    "added_in_place": lambda: (
        Custom(added_in_place, table=parameter(B, 6), fc=fc()),
        floats(B, 6),
    ),
    "gains": lambda: (
        Custom(
            lambda m, x: m.all * m.fc(x).mul(m.each.view(1, -1, 1)),
            all=parameter(),
            each=parameter(3),
            fc=fc(),
        ),
        floats(3, 6),
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_matches_the_loop(case, kind, dtype):
    model, inputs = CASES[case]()
    model, inputs = model.to(dtype), double(inputs) if dtype == torch.float64 else inputs
    assert_matches_with(kind, model, squared_error, inputs, random_targets(model, inputs))


@pytest.mark.parametrize("case", CASES)
def test_physical_batches_of_one_and_two(case):
    model, inputs = CASES[case]()
    targets = random_targets(model, inputs)
    assert_matches_loop(model, squared_error, inputs, targets, physical_batch_size=2)


@pytest.mark.parametrize("clip", [0.1, 7])
@pytest.mark.parametrize("clipping", ["flat", "automatic"])
def test_clip_norm_and_style(clip, clipping, kind):
    model, inputs = CASES["linear_few_positions"]()
    targets = random_targets(model, inputs)
    assert_matches_with(kind, model, squared_error, inputs, targets, clip=clip, clipping=clipping)


def attend(batch_first, need_weights, cross, masked):
    def run(m, x):
        queries = x if batch_first else x.transpose(0, 1)
        memory = m.memory(queries) if cross else queries
        masks = {}
        if masked:
            positions = x.shape[1]
            padding = (x[:, :, 0] > 0.6) & (torch.arange(positions) > 0)
            causal = torch.ones(positions, positions, dtype=torch.bool).triu(1)
            masks = {"key_padding_mask": padding, "attn_mask": causal}
        y, weights = m.attention(queries, memory, memory, need_weights=need_weights, **masks)
        y = y if batch_first else y.transpose(0, 1)
        return y + weights.square().sum(-1, keepdim=True) if need_weights else y

    return run


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("positions", [B, 3])
@pytest.mark.parametrize(
    ("need_weights", "memory_width", "masked"),
    [
        (True, None, True),
        (False, None, True),
        (False, None, False),
        (False, 16, True),
        (True, 6, False),
    ],
)
def test_multihead_attention(batch_first, positions, need_weights, memory_width, masked, kind):
    attention = nn.MultiheadAttention(
        16, 2, batch_first=batch_first, kdim=memory_width, vdim=memory_width
    )
    nn.init.normal_(attention.in_proj_bias)
    run = attend(batch_first, need_weights, memory_width is not None, masked)
    model = Custom(run, attention=attention, memory=fc(16, memory_width or 1)).double()
    inputs = floats(positions, 16).double()
    assert_matches_with(kind, model, squared_error, inputs, random_targets(model, inputs))
