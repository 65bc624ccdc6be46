import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.layers import random_targets
from tests.oracle import PRECONDITIONERS, assert_matches_with, squared_error

FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


@st.composite
def convolutions(draw, transposed, channels=None, extra=(3, 5)):
    dims, groups = draw(st.integers(1, 3)), 1 if channels else draw(st.sampled_from([1, 1, 2, 3]))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dims))

    kernel, stride, dilation = each(1, 4 if dims < 3 else 2), each(1, 3), each(1, 2)
    options = {"padding": each(0, 2), "groups": groups, "bias": draw(st.booleans())}
    if transposed:
        limits = [max(pair) - 1 for pair in zip(stride, dilation, strict=True)]
        options["output_padding"] = tuple(draw(st.integers(0, limit)) for limit in limits)
    else:
        options["padding_mode"] = draw(
            st.sampled_from(["zeros", "reflect", "replicate", "circular"])
        )
        options["padding"] = draw(st.sampled_from([options["padding"], "same", "valid"]))
        stride = 1 if options["padding"] == "same" else stride
    # Many channels on a small image take the Gram path; few on a large one are stored.
    inputs, outputs = channels or (groups * draw(st.sampled_from([1, 2, 5, 12])) for _ in range(2))
    layer_type = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    layer = layer_type(inputs, outputs, kernel, stride, dilation=dilation, **options).double()
    sizes = [
        gap * (size - 1) + more
        for size, gap, more in zip(kernel, dilation, each(*extra), strict=True)
    ]
    images = torch.randn(4, inputs, *sizes, dtype=torch.float64)
    if transposed:
        spans = zip(sizes, stride, options["padding"], strict=True)
        assume(all((size - 1) * step >= 2 * pad for size, step, pad in spans))
    if dims > 1 and draw(st.booleans()):
        layer, images = (
            layer.to(memory_format=FORMATS[dims]),
            images.to(memory_format=FORMATS[dims]),
        )
    return layer, images


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=200)
@given(data=st.data(), preconditioner=st.sampled_from(list(PRECONDITIONERS)))
def test_every_geometry(transposed, data, preconditioner):
    layer, images = data.draw(convolutions(transposed))
    dtype = data.draw(st.sampled_from([torch.float64, torch.float32]))  # they take different paths
    layer, images = layer.to(dtype), images.to(dtype)
    assert_matches_with(preconditioner, layer, squared_error, images, random_targets(layer, images))


@pytest.mark.parametrize(("channels", "size"), [(8, 40), (128, 7)])
def test_patches_formed_in_several_chunks(channels, size, kind):
    layer, images = (
        nn.Conv2d(channels, channels, 3, padding=1),
        torch.randn(24, channels, size, size),
    )
    if size == 7:  # Gram matrices, whose margin in float32 is past the oracle's tolerance
        layer, images = layer.double(), images.double()
    assert_matches_with(kind, layer, squared_error, images, random_targets(layer, images))
