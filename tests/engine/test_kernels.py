"""The loops in C, against plain float64 code, at each width of vector, and without a compiler."""

import functools
import math
import os

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import dpkfc
from dpkfc.engine.examples import CHECK_EXAMPLES
from dpkfc.kernels import compiler, loops
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.streams import Streams
from tests.engine.test_convolutions import convolutions
from tests.layers import random_targets
from tests.oracle import PRECONDITIONERS, assert_matches_with, squared_error

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and compiler.compiled("add_rounded") is None,
    reason="the kernels need gcc, on Linux and x86-64",
)
WIDTHS = {"widest": (), "256 bits": ("-mno-avx512f",), "128 bits": ("-mno-avx",)}


def use_compiler(patch, command):
    """Give the kernels another compiler, and return the names of those that are then asked for."""
    asked, compile_once = [], functools.cache(compiler.compiled.__wrapped__)
    patch.setattr(compiler, "_COMMAND", command)
    patch.setattr(loops, "compiled", lambda name: asked.append(name) or compile_once(name))
    return asked


@pytest.fixture(scope="module")
def command():
    return compiler._COMMAND


@pytest.fixture(scope="class", params=WIDTHS)
def asked(request, command):
    """Every job goes to the kernels, however small, on several threads."""
    with pytest.MonkeyPatch.context() as patch:
        for least in ("_LEAST_GRAM_PRODUCTS", "_LEAST_PATCH_PRODUCTS", "_LEAST_DRAWS"):
            patch.setattr(loops, least, 0)
        patch.setattr(torch, "get_num_threads", lambda: 2)
        yield use_compiler(patch, (*command, "-Wall", "-Werror", *WIDTHS[request.param]))


@pytest.mark.xdist_group("kernels")
@pytest.mark.usefixtures("asked")
class TestAtEachWidth:
    @given(
        leading=st.tuples(st.integers(1, 5), st.integers(1, 2), st.integers(1, 19)),
        widths=st.tuples(*[st.integers(1, 40) | st.sampled_from([255, 256, 257, 530])] * 2),
        scale=st.sampled_from([1e-30, 1.0, 1e30]),
        is_transposed=st.booleans(),
    )
    def test_gram_sums_are_exact_in_float64(self, leading, widths, scale, is_transposed):
        d, a = (scale * torch.randn(*leading, width) for width in widths)
        squares, lengths = loops.gram_sums(d.mT.contiguous().mT if is_transposed else d, a)
        d, a = d.double(), a.double()
        expected = (d.norm(dim=3) * a.norm(dim=3)).sum(2)
        torch.testing.assert_close(lengths, expected, rtol=1e-13, atol=0)
        error = (squares - (d.mT @ a).square().sum((1, 2, 3))).abs()
        assert (error <= 1e-14 * expected.square().sum(1)).all()

    @pytest.mark.parametrize("fault", [math.nan, math.inf])
    @pytest.mark.parametrize("width", [5, 261])
    def test_a_value_that_is_not_finite_spoils_its_own_example_alone(self, fault, width):
        d, a = torch.randn(6, 1, 5, 300), torch.randn(6, 1, 5, width)
        clean, _ = loops.gram_sums(d, a)
        d[1, 0, 4, 299] = a[3, 0, 0, 0] = fault
        squares, _ = loops.gram_sums(d, a)
        assert squares.isfinite().tolist() == [True, False, True, False, True, True]
        assert squares[[0, 2, 4, 5]].equal(clean[[0, 2, 4, 5]])

    @pytest.mark.filterwarnings("ignore:Using padding='same'")
    @given(data=st.data(), kind=st.sampled_from(list(PRECONDITIONERS)))
    def test_convolutions_of_every_geometry(self, asked, data, kind):
        channels = data.draw(st.sampled_from([1, 3, 9])), data.draw(st.sampled_from([16, 48]))
        layer, images = data.draw(convolutions(False, channels, extra=(5, 9)))
        layer, images = layer.float(), images.float()
        asked.clear()
        assert_matches_with(kind, layer, squared_error, images, random_targets(layer, images))
        assume("patch_products" in asked)

    def test_a_convolution_over_several_frames_of_each_example(self, asked, kind):
        frames = nn.Flatten(0, 1), nn.Conv2d(8, 16, 3, padding=1), nn.Unflatten(0, (-1, 3))
        model, clips = nn.Sequential(*frames), torch.randn(4, 3, 8, 6, 5)
        asked.clear()
        assert_matches_with(kind, model, squared_error, clips, random_targets(model, clips))
        assert "patch_products" in asked

    @pytest.mark.parametrize(
        ("integer", "real", "reach"),
        [(torch.int32, torch.float32, 6.66), (torch.int64, torch.float64, 9.42)],
    )
    def test_normal_values_are_box_and_mullers_even_from_extreme_bits(self, integer, real, reach):
        bits, limits = (
            torch.randint(-(2**63), 2**63 - 1, (2, 1001)).to(integer),
            torch.iinfo(integer),
        )
        bits[:, :3] = torch.tensor([[0, limits.min, limits.max], [0, limits.max, limits.min]])
        lengths, turns = bits.to(real).double() / -limits.min
        points = torch.polar((-2 * lengths.abs().log()).sqrt(), torch.pi * turns)
        found = loops.box_muller(bits.flatten(), real).view(2, -1)
        assert found[:, :3].flatten().tolist() == pytest.approx([reach, 0, 0, 0, 0, 0], abs=0.01)
        gaps = (found - torch.view_as_real(points).T)[:, 3:].abs()
        assert gaps.max() < 64 * torch.finfo(real).eps

    def test_noise_is_added_in_float64_and_only_where_it_belongs(self):
        sums, noise = torch.randn(1003), torch.randn(1001, dtype=torch.float64)
        expected = sums.clone()
        expected[1:-1] = sums[1:-1].double() + 0.3 * noise
        loops.add_noise(sums[1:-1], noise, 0.3)
        assert sums.equal(expected)


def test_patches_outside_their_image_are_never_read():
    d, images = torch.randn(2, 1000, 16), torch.randn(2, 1008)
    assert loops.patch_products(d, images, ((1000, 1),), ((9, 1),)).shape == (2, 16, 9)
    with pytest.raises(IndexError, match="inside their images"):
        loops.patch_products(d, images, ((1000, 1),), ((10, 1),))


@pytest.mark.filterwarnings("ignore::dpkfc.errors.NoGradientWarning")
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(128, 128), (16, 128)), (nn.Conv2d(16, 16, 3), (16, 12, 12))]
)
def test_a_zero_gradient_that_owns_no_memory_is_not_read(layer, shape):
    x = torch.randn(4, *shape)
    found = dpkfc.clipped_sum(layer, lambda y, _: y.sgn().flatten(1).sum(1), x, x, clip=1)
    assert found.norms.tolist() == pytest.approx([0] * 4, abs=1e-12)


def test_the_self_check_meets_the_gram_kernel_on_a_large_machine(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    rows = torch.randn(CHECK_EXAMPLES, 1, 16, 64)
    assert loops.gram_sums(rows, rows) is not None


def noise_of(secure):
    GaussianNoise(1.0, Streams(bytes(32), secure)).add_to([noise := torch.zeros(200_002)], 0)
    return noise


@pytest.mark.parametrize("secure", [False, True])
def test_the_noise_is_the_same_on_any_number_of_threads(monkeypatch, secure):
    alone = noise_of(secure)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert noise_of(secure).equal(alone)


@pytest.mark.parametrize(
    ("other", "cause"), [(("absent-gcc",), "absent-gcc"), (("gcc", "--no-such"), "no-such")]
)
def test_without_a_compiler_it_warns_and_computes_the_same(monkeypatch, other, cause):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(2), nn.Linear(100, 64))
    images = torch.randn(4, 8, 12, 12)
    targets = random_targets(model, images)

    def results():
        found = dpkfc.clipped_sum(model, squared_error, images, targets, clip=1)
        return found.norms, found.gradients, noise_of(True), noise_of(False)

    expected = results()
    asked = use_compiler(monkeypatch, other)
    with pytest.warns(UserWarning, match=f"cannot compile.*{cause}.*install gcc"):
        torch.testing.assert_close(results(), expected)
    assert set(asked) == {"gram_sums", "patch_products", "box_muller", "add_rounded"}
