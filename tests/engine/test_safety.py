"""Models that the engine must refuse or route round, and numbers that must not break the bound."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import dpkfc
from dpkfc.engine import layout
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.rules.table import LAYER_RULES
from dpkfc.errors import SlowPathWarning
from tests.layers import Custom, parameter, random_targets, small_cnn, small_images
from tests.oracle import (
    PRECONDITIONERS,
    assert_matches_loop,
    assert_matches_with,
    cross_entropy,
    squared_error,
)


def total_norm(result):
    return float(torch.cat([g.double().flatten() for g in result.gradients.values()]).norm())


def between_linears(layer):
    return nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 3))


def time_major(m, x):
    rows = m.fc(x.transpose(0, 1).flatten(0, 1))
    return rows.view(x.shape[1], len(x), -1).mean(0)


def overwritten_input(m, x):
    x = m.first(x)
    x += m.second(x)
    return x


def remembers(m, x):
    m.seen = x.detach().mean(0)
    return x


def averages(m, x):
    m.mean.data.lerp_(x.detach().mean((0, 1)), 0.1)
    return x


def with_buffer(layer):
    layer.register_buffer("seen", torch.zeros(2, 4))
    return layer


REFUSED = {
    "batch_norm": (lambda: between_linears(nn.BatchNorm1d(2)), r"'1' \(BatchNorm1d\).*GroupNorm"),
    "frozen_batch_norm": (lambda: between_linears(nn.BatchNorm1d(2).requires_grad_(False)), "'1'"),
    "batch_norm_without_statistics": (
        lambda: between_linears(nn.BatchNorm1d(2, track_running_stats=False).eval()),
        "'1'",
    ),
    "functional_batch_norm": (
        lambda: between_linears(
            Custom(lambda m, x: functional.batch_norm(x, None, None, training=True))
        ),
        "'1'.*mixes",
    ),
    "centring": (lambda: between_linears(Custom(lambda m, x: x - x.mean(0))), "'1'.*mixes"),
    "scaled_by_the_largest": (
        lambda: nn.Sequential(Custom(lambda m, x: x / x.max()), nn.Linear(4, 3)),
        "'0'.*mixes",
    ),
    "parameter_as_statistic": (
        lambda: between_linears(Custom(averages, mean=parameter(4).requires_grad_(False))),
        "'1'.*'mean'",
    ),
    "complex": (
        lambda: between_linears(
            Custom(lambda m, x: (x * m.w).abs(), w=nn.Parameter(torch.ones(4) + 1j))
        ),
        "'1.w' is complex",
    ),
    "running_sum": (lambda: between_linears(Custom(lambda m, x: x.cumsum(0))), "'1'.*mixes"),
    "attention_over_the_batch": (
        lambda: between_linears(nn.TransformerEncoderLayer(4, 1, 8)),
        "'1.self_attn'.*mixes",
    ),
    "divides_by_batch_size": (
        lambda: between_linears(Custom(lambda m, x: x / len(x))),
        "size of its batch",
    ),
    "running_statistics": (
        lambda: between_linears(nn.InstanceNorm1d(2, track_running_stats=True)),
        "'1'.*running_mean",
    ),
    "own_buffer": (lambda: between_linears(with_buffer(Custom(remembers))), "'1'.*'seen'"),
    "overwritten_input": (
        lambda: Custom(overwritten_input, first=nn.Linear(4, 4), second=nn.Linear(4, 4)),
        "'second.weight'.*in place",
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("case", REFUSED)
def test_refused_by_name(case):
    build, message = REFUSED[case]
    model = build()
    before = {name: p.clone() for name, p in model.named_parameters() if p.requires_grad}
    with pytest.raises(dpkfc.UnsupportedModelError, match=message):
        dpkfc.clipped_sum(
            model,
            lambda y, _: y.square().flatten(1).sum(1),
            torch.randn(5, 2, 4),
            torch.zeros(5),
            clip=1,
        )
    assert all(torch.equal(p, model.get_parameter(name)) for name, p in before.items())


def test_a_loss_that_mixes_examples_is_refused():
    def contrastive(outputs, targets):
        return (outputs @ outputs.T).logsumexp(1)

    with pytest.raises(dpkfc.UnsupportedModelError, match="loss_fn mixes"):
        dpkfc.clipped_sum(nn.Linear(4, 4), contrastive, torch.randn(5, 4), torch.zeros(5), clip=1)


def test_a_reduced_loss_is_refused():
    with pytest.raises(dpkfc.UsageError, match="reduction='none'"):
        dpkfc.clipped_sum(small_cnn(), functional.cross_entropy, *small_images(4), clip=1)


def test_a_renormalising_embedding_is_refused():
    with pytest.raises(dpkfc.UnsupportedModelError, match="max_norm"):
        OnePassEngine(nn.Sequential(nn.Embedding(5, 2, max_norm=1.0)), squared_error)


def test_batch_norm_is_refused_once_train_is_called_and_its_buffers_never_move():
    model = between_linears(nn.BatchNorm1d(4)).eval()
    batch = torch.randn(5, 4), torch.randint(3, (5,))
    engine = OnePassEngine(model, cross_entropy)
    engine.clipped_sum([batch], Clipping(1))
    model.train()
    dpkfc.Kfac(dpkfc.WhiteNoise((4,))).estimate(model, cross_entropy, 0, 64)
    with pytest.raises(dpkfc.UnsupportedModelError, match="BatchNorm1d"):
        engine.clipped_sum([batch], Clipping(1))
    assert not model[1].running_mean.any()
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda: between_linears(Custom(lambda m, x: x + (x.mean(0) - x.mean(0).detach()))),
        lambda: Custom(time_major, fc=nn.Linear(4, 3)),
    ],
    ids=["mixing_in_backward_only", "time_major_rows"],
)
def test_where_one_pass_is_wrong_each_example_goes_alone(build):
    model, inputs = build(), torch.randn(5, 2, 4)
    with pytest.warns(SlowPathWarning, match="differs from autograd"):
        assert_matches_loop(model, squared_error, inputs, random_targets(model, inputs))


def test_a_fault_behind_a_zero_initialised_layer_is_found():
    model = nn.Sequential(Custom(time_major, fc=nn.Linear(4, 3)), nn.Linear(3, 3))
    nn.init.zeros_(model[1].weight)
    with pytest.warns(SlowPathWarning, match=r"0\.fc"):
        dpkfc.clipped_sum(model, cross_entropy, torch.randn(5, 2, 4), torch.zeros(5).long(), clip=1)
    assert not model[1].weight.any()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w * w

    @staticmethod
    def backward(ctx, d):
        x, w = ctx.saved_tensors
        return d * w * w, (2 * d * x * w).sum((0, 1))


SLOW = {
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "original0"),
    "bilinear": (lambda: Custom(lambda m, x: m.f(x, x), f=nn.Bilinear(4, 4, 4)), "1.f.weight"),
    "projected_lstm": (
        lambda: Custom(lambda m, x: m.f(x)[0], f=nn.LSTM(4, 5, batch_first=True, proj_size=4)),
        "weight_hh_l0",
    ),
    "own_function": (lambda: Custom(lambda m, x: Square.apply(x, m.w), w=parameter(4)), "1.w"),
    "also_read_directly": (
        lambda: Custom(
            lambda m, x: m.f(x) * torch.einsum("bti,oi->bto", x, m.f.weight), f=nn.Linear(4, 4)
        ),
        "1.f.weight",
    ),
    "layer_on_shared_input": (
        lambda: Custom(lambda m, x: x + m.f(torch.eye(2, 4)), f=nn.Linear(4, 4)),
        "1.f.weight",
    ),
    "attention_with_bias_kv": (
        lambda: Custom(
            lambda m, x: m.f(x, x, x)[0],
            f=nn.MultiheadAttention(4, 1, add_bias_kv=True, batch_first=True),
        ),
        "bias_k",
    ),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("case", SLOW)
def test_other_parameters_take_the_slow_path(case, kind):
    build, name = SLOW[case]
    model, inputs = between_linears(build()).double(), torch.randn(5, 2, 4).double()
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.warns(SlowPathWarning, match=name) as notices:
            assert_matches_with(
                kind,
                model,
                squared_error,
                inputs,
                random_targets(model, inputs),
                physical_batch_size=2,
            )
    finally:
        torch.set_default_dtype(torch.float32)
    (notice,) = [str(n.message) for n in notices if n.category is SlowPathWarning]
    assert "for 0.weight" not in notice
    assert "2.weight" not in notice


def test_embedding_bag_takes_the_slow_path():
    model, ids = nn.Sequential(nn.EmbeddingBag(6, 4), nn.Linear(4, 3)), torch.randint(6, (5, 3))
    with pytest.warns(SlowPathWarning, match="0.weight"):
        assert_matches_loop(model, cross_entropy, ids, torch.randint(3, (5,)))


def test_a_branch_that_only_real_data_takes(kind):
    def route(m, x):
        y, large = m.usual(x), x[:, 0] > 10  # no synthetic example is
        return y.index_put((large,), m.rare(x[large])) if large.any() else y

    model = Custom(route, usual=nn.Linear(4, 3), rare=nn.Linear(4, 3))
    inputs = torch.randn(6, 4).index_fill(0, torch.tensor([0, 3]), 11)
    with pytest.warns(SlowPathWarning, match="rare.weight"):
        assert_matches_with(kind, model, cross_entropy, inputs, torch.randint(3, (6,)))


def test_rows_selected_by_a_mask_are_not_taken_for_whole_examples():
    class Selecting(nn.Linear):
        def forward(self, x, mask):
            return torch.zeros_like(x).index_put((mask,), super().forward(x[mask]))

    mask = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0], [1, 0, 0, 0]]).bool()  # 6 rows for 3 examples
    inputs = {"x": torch.randn(3, 4, 5), "mask": mask}
    with pytest.warns(SlowPathWarning):
        assert_matches_loop(Selecting(5, 5), squared_error, inputs, torch.randn(3, 4, 5))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_gain = parameter(4)

    def forward(self, x):
        return x * self.log_gain.exp()


def test_a_registered_rule_is_used_and_checked(monkeypatch, kind):
    monkeypatch.setitem(LAYER_RULES, Gain, None)
    model, batch = between_linears(Gain()), (torch.randn(5, 4), torch.randint(3, (5,)))
    dpkfc.register_rule(Gain)(lambda layer, d, x: {"log_gain": d * x * layer.log_gain.exp()})
    assert_matches_with(kind, model, cross_entropy, *batch)  # a slow-path notice would fail this
    assert "forward" not in vars(model[1])
    dpkfc.register_rule(Gain)(lambda layer, d, x: {"log_gain": d * x})
    with pytest.raises(dpkfc.UnsupportedModelError, match=r"'1' \(Gain\)"):
        dpkfc.clipped_sum(model, cross_entropy, *batch, clip=1)


@pytest.mark.parametrize("engine", ["one_pass", "opacus"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_an_example_that_is_not_finite_contributes_zero(value, engine, kind):
    model, (inputs, targets) = small_cnn(), small_images(6)
    model[4] = nn.Identity()

    def loss(outputs, targets):
        return outputs.square().sum(1)

    source = dpkfc.PublicData(inputs.clone(), targets)
    options = {"clip": 0.5, "preconditioner": PRECONDITIONERS[kind](source), "engine": engine}
    inputs[0] = value
    with_it = dpkfc.clipped_sum(model, loss, inputs, targets, **options)
    without = dpkfc.clipped_sum(model, loss, inputs[1:], targets[1:], **options)
    assert not with_it.norms[0].isfinite()
    torch.testing.assert_close(with_it.gradients, without.gradients)


@given(
    input_scale=st.integers(-25, 18),
    loss_scale=st.integers(-25, 18),
    positions=st.sampled_from([1, 2, 40]),
    autocast=st.sampled_from([None, torch.bfloat16]),
    clipping=st.sampled_from(["flat", "automatic"]),
    clip=st.sampled_from([1e-6, 1.0]),
)
def test_one_example_of_any_size_stays_within_the_clip_norm(
    input_scale, loss_scale, positions, autocast, clipping, clip
):
    model = nn.Linear(16, 16)
    inputs = torch.randn(1, positions, 16) * 10.0**input_scale
    targets = torch.randn(1, positions, 16) * 10.0**loss_scale
    result = dpkfc.clipped_sum(
        model,
        lambda y, t: (y * t).sum((1, 2)),
        inputs,
        targets,
        clip=clip,
        autocast=autocast,
        clipping=clipping,
    )
    assert total_norm(result) <= clip
    assert result.norms.dtype == result.gradients["weight"].dtype == torch.float32


@given(gap=st.sampled_from([1e-2, 1e-3, 1e-4, 1e-5, 1e-6]), seed=st.integers(0, 1000))
def test_cancelling_positions_do_not_understate_the_norm(gap, seed):
    torch.manual_seed(seed)
    a, d = 1e4 * torch.randn(64), torch.randn(64)
    inputs, targets = (
        torch.stack([a, a * (1 + gap * torch.randn(64))])[None],
        torch.stack([d, -d])[None],
    )
    result = dpkfc.clipped_sum(
        nn.Linear(64, 64), lambda y, t: (y * t).sum((1, 2)), inputs, targets, clip=1
    )
    assert result.norms[0] >= (targets[0].double().T @ inputs[0].double()).norm()
    assert total_norm(result) <= 1


def test_bfloat16_is_close_to_float32():
    model, batch = small_cnn(), small_images(16)
    exact = dpkfc.clipped_sum(model, cross_entropy, *batch, clip=1)
    rough = dpkfc.clipped_sum(model, cross_entropy, *batch, clip=1, autocast=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        wrapped = dpkfc.clipped_sum(model, cross_entropy, *batch, clip=1)
    assert not torch.equal(rough.norms, exact.norms)
    torch.testing.assert_close(rough.norms, exact.norms, rtol=0.05, atol=0)
    torch.testing.assert_close(wrapped.gradients, rough.gradients, rtol=0, atol=0)


def test_reduced_matmul_precision_is_suspended_and_restored():
    model, batch = nn.Linear(256, 256), (torch.randn(64, 256), torch.randn(64, 256))

    def run():
        return dpkfc.clipped_sum(model, lambda y, t: (y * t).sum(1), *batch, clip=1).gradients

    exact = run()
    torch.set_float32_matmul_precision("medium")
    try:
        torch.testing.assert_close(run(), exact, rtol=0, atol=0)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_model_is_left_as_it_was():
    model = small_cnn()
    batch = torch.ones(4, 1, 8, 8), torch.zeros(4).long()
    state = torch.get_rng_state()
    dpkfc.clipped_sum(
        model,
        cross_entropy,
        *batch,
        clip=1,
        preconditioner=dpkfc.Kfac(dpkfc.PinkNoise((1, 8, 8)), side="both"),
    )
    assert all(p.grad is None for p in model.parameters())
    assert all(layer.training and not layer._forward_hooks for layer in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_the_self_check_never_sees_private_values():
    passes = []  # compared afterwards, or the hook itself would be a branch on a value
    model = between_linears(nn.Identity())
    model.register_forward_pre_hook(lambda _, args: passes.append(args[0].clone()))
    dpkfc.clipped_sum(model, cross_entropy, torch.full((5, 4), 42.0), torch.zeros(5).long(), clip=1)
    seen = [bool((inputs == 42).any()) for inputs in passes]
    assert len(seen) > 1
    assert seen == [False] * (len(seen) - 1) + [True]


def test_both_engines_agree(kind):
    assert_matches_with(kind, small_cnn(), cross_entropy, *small_images(6), engine="opacus")


def test_opacus_is_refused_where_it_is_wrong():
    model = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")
    batch = torch.randn(4, 2, 5, 5), torch.randn(4, 2, 5, 5)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(dpkfc.UnsupportedModelError, match="engine=one_pass"),
    ):
        dpkfc.clipped_sum(model, squared_error, *batch, clip=1, engine="opacus")


@pytest.mark.parametrize("width", [16, 768, 50_257])
@pytest.mark.parametrize("gap", [1e-2, 3e-3, 1e-3, 1e-7])
def test_wide_constant_rows_that_cancel_stay_within_the_clip_norm(monkeypatch, width, gap):
    """Equal addends make a float32 dot product's errors all point the same way."""
    monkeypatch.setattr(layout, "NARROW", 0)
    for value in torch.linspace(100, 200, 12):
        a = torch.full((width,), float(value))
        inputs, signs = torch.stack([a, a * (1 + gap)])[None], torch.tensor([[1.0, -1.0]])
        result = dpkfc.clipped_sum(
            nn.Linear(width, 8, bias=False),
            lambda y, t: (y.sum(2) * t).sum(1),
            inputs,
            signs,
            clip=0.01,
        )
        assert result.norms[0] >= 8**0.5 * (inputs[0, 0].double() - inputs[0, 1]).norm()
        assert total_norm(result) <= 0.01


@given(width=st.sampled_from([700, 2048, 4608, 8191, 10**6]), value=st.floats(1, 2))
def test_a_long_constant_gradient_stays_within_the_clip_norm(width, value):
    inputs = torch.full((1, width), value)
    result = dpkfc.clipped_sum(
        nn.Linear(width, 1), lambda y, _: y[:, 0], inputs, torch.zeros(1), clip=1
    )
    assert 0.9999 < total_norm(result) <= 1


def test_scaling_by_the_batchs_maximum_is_refused_on_large_images():
    model = nn.Sequential(Custom(lambda m, x: x / x.max()), nn.Flatten(), nn.Linear(3 * 96**2, 2))
    with pytest.raises(dpkfc.UnsupportedModelError, match="mixes"):
        dpkfc.clipped_sum(
            model, cross_entropy, torch.rand(4, 3, 96, 96), torch.zeros(4).long(), clip=1
        )


def test_a_loss_over_the_longest_text_is_refused():
    def loss(logits, targets):
        losses = functional.cross_entropy(logits.mT, targets, reduction="none")
        return losses.sum(1) / (targets != -100).sum(1).max()

    ids = torch.randint(5, (4, 6))
    with pytest.raises(dpkfc.UnsupportedModelError, match="loss_fn mixes"):
        dpkfc.clipped_sum(nn.Embedding(5, 5), loss, ids, ids, clip=1)


def test_sorting_by_length_takes_the_slow_path():
    class Sorting(nn.Linear):
        def forward(self, x, mask):
            order = mask.sum(1).argsort(descending=True, stable=True)
            return super().forward(x[order])[order.argsort()]

    mask = torch.arange(6) < torch.tensor([[2], [6], [1], [4]])
    inputs = {"x": torch.randn(4, 6, 3), "mask": mask.float()}
    with pytest.warns(SlowPathWarning, match="weight, bias: the model selects rows.*sort"):
        assert_matches_loop(Sorting(3, 3), squared_error, inputs, torch.randn(4, 6, 3))


def test_models_that_take_only_some_values_still_pass():
    class Attending(nn.MultiheadAttention):
        def forward(self, x, key_padding_mask):
            return super().forward(x.log(), x, x, key_padding_mask)[0]

    inputs = {"x": torch.rand(4, 5, 6) + 0.1, "key_padding_mask": torch.arange(5).expand(4, 5) > 2}
    assert_matches_loop(
        Attending(6, 2, batch_first=True), squared_error, inputs, torch.randn(4, 5, 6)
    )


@pytest.mark.parametrize("holds_the_tensor", [False, True])
def test_a_parameter_that_the_loss_reads(holds_the_tensor):
    model = Custom(lambda m, x: m.fc(x), fc=nn.Linear(4, 3), log_temperature=parameter())
    held, (x, y) = model.log_temperature, (torch.randn(5, 4), torch.randint(3, (5,)))

    def loss(outputs, targets):
        temperature = held if holds_the_tensor else model.log_temperature
        return cross_entropy(outputs / temperature.exp(), targets)

    with pytest.warns(
        SlowPathWarning, match="one example at a time" if holds_the_tensor else "torch.func"
    ):
        result = dpkfc.clipped_sum(model, loss, x, y, clip=1e9)
    loss(model(x), y).sum().backward()
    torch.testing.assert_close(result.gradients, {n: p.grad for n, p in model.named_parameters()})


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_contexts_without_gradients_and_compiled_models_change_nothing(context):
    model, (x, y) = small_cnn(), small_images(6)
    options = {
        "clip": 1,
        "preconditioner": dpkfc.Kfac(dpkfc.PinkNoise((1, 8, 8)), side="both", probes=16),
    }
    expected = list(dpkfc.clipped_sum(model, cross_entropy, x, y, **options).gradients.values())
    with context():
        cached = x.clone()
        inside = dpkfc.clipped_sum(model, cross_entropy, cached, y, **options)
    compiled = dpkfc.clipped_sum(
        torch.compile(model, backend="aot_eager"), cross_entropy, cached, y, **options
    )
    for result in (inside, compiled):
        torch.testing.assert_close(list(result.gradients.values()), expected)


@given(
    shape=st.sampled_from([(17, 64, 256), (32, 300, 70), (64, 256, 256)]),
    likeness=st.sampled_from([0.0, 1.0, 30.0, 1e3, 1e6]),
    is_constant=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_gram_matrices_neither_understate_a_norm_nor_add_much(shape, likeness, is_constant, seed):
    """The inputs share a part, and the output gradients sum to zero, so that much cancels."""
    torch.manual_seed(seed)
    positions, inputs, outputs = shape
    shared = torch.full((inputs,), 1.37) if is_constant else torch.randn(inputs)
    a, d = torch.randn(1, positions, inputs) + likeness * shared, torch.randn(1, positions, outputs)
    d -= d.mean(1, keepdim=True)
    layer = nn.Linear(inputs, outputs, bias=False)
    result = dpkfc.clipped_sum(layer, lambda y, t: (y * t).sum((1, 2)), a, d, clip=1)
    exact = (d[0].double().T @ a[0].double()).norm()
    assert exact <= result.norms[0]
    assert total_norm(result) <= 1
    lengths = (d[0].double().norm(dim=1) * a[0].double().norm(dim=1)).sum()
    margin = (inputs + outputs + 4 * positions + 8) * 2**-24 * lengths**2
    assert result.norms[0] ** 2 <= exact**2 + 2 * margin
    if likeness <= 1:
        assert result.norms[0] <= 1.005 * exact


@pytest.mark.parametrize(("rows", "positions"), [(48, 1), (16, 3)])
@pytest.mark.parametrize("widths", [(300, 700), (700, 300)])
def test_wide_layers_on_few_positions_match_the_loop(widths, rows, positions, kind):
    head = nn.Linear(positions * widths[1], 3)
    model = nn.Sequential(nn.Linear(*widths), nn.Tanh(), nn.Flatten(), head)
    x, y = torch.randn(rows, positions, widths[0]), torch.randint(3, (rows,))
    assert_matches_with(kind, model, cross_entropy, x, y)
