import itertools
import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dpkfc.engine.fusion import fused
from dpkfc.privacy.keystream import Keystream, chacha20
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.normal import kernel_for, plus_normal, standard_normal
from dpkfc.privacy.sampling import PoissonSampler
from dpkfc.privacy.streams import Streams

CPU = torch.device("cpu")
# The secure path with a fixed key, so that its statistics are reproducible.
STREAMS = {"seeded": Streams.create(0), "secure": Streams(bytes(range(32)), secure=True)}


def test_the_keystream_is_chacha20():
    first = Keystream(bytes(32)).integers(2, torch.int32, CPU).numpy().tobytes()
    assert first.hex() == "76b8e0ada0f13d90"  # RFC 8439, A.1


@given(
    key=st.binary(min_size=32, max_size=32),
    skipped=st.integers(0, 9000),
    count=st.integers(1, 9000),
)
def test_the_device_keystream_equals_openssls(key, skipped, count):
    host, device = Keystream(key), Keystream(key)
    for stream in (host, device):
        stream.integers(16 * skipped, torch.int32, CPU)
    words = torch.stack(chacha20(*device.next_blocks(count, CPU)), 1).flatten()
    assert torch.equal(host.integers(16 * count, torch.int32, CPU), words)


def noised_both_ways(kernel, key, blocks, skipped):
    host, device = Keystream(key), Keystream(key)
    host._block = device._block = skipped
    values = torch.randn(blocks, 8)
    found = kernel(values, torch.tensor(0.3, dtype=torch.float64), *device.next_blocks(blocks, CPU))
    noise = standard_normal(host, torch.float64, 8 * blocks).view(-1, 8)
    return found, (values.double() + 0.3 * noise).float()


@given(key=st.binary(min_size=32, max_size=32), skipped=st.sampled_from([0, 77, 2**31 - 5, 2**40]))
def test_the_devices_noise_is_the_cpus_and_is_rounded_once(key, skipped):
    assert torch.equal(*noised_both_ways(plus_normal, key, 50, skipped))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:torch.compile does not work")
def test_the_secret_noise_compiles_to_one_kernel_for_every_length_and_key():
    from torch._inductor import config, metrics

    if not (shutil.which("g++") or os.environ.get("CI")):
        pytest.skip("it needs g++")
    metrics.reset()
    with config.patch(fx_graph_cache=False):
        kernel = kernel_for(CPU, torch.float32)
    assert metrics.generated_kernel_count == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        for blocks, skipped in ((2, 0), (8, 9), (16, 2**31 - 5), (70_001, 2**40)):
            found, expected = noised_both_ways(kernel, bytes([blocks % 256] * 32), blocks, skipped)
            torch.testing.assert_close(found, expected, rtol=2e-7, atol=1e-14)


@pytest.mark.slow
def test_code_that_is_compiled_wrongly_is_not_used():
    def double(x):
        return x * (1 if torch.compiler.is_compiling() else 2)

    with pytest.warns(UserWarning, match="torch.compile does not work on cpu"):
        assert fused(double, [torch.ones(4)], CPU) is double


@given(sizes=st.lists(st.sampled_from([0, 1, 7, 50_000, 2**17, 300_001]), min_size=1, max_size=7))
def test_every_value_gets_noise_of_its_own_once(sizes):
    sums = [torch.full((size,), 100.0, dtype=torch.float64) for size in sizes]
    GaussianNoise(1.0, STREAMS["secure"]).add_to(sums, 0)
    noise = torch.cat(sums) - 100
    stream = STREAMS["secure"].keystream("noise", 0)
    expected = standard_normal(stream, torch.float64, len(noise)) if len(noise) else noise
    torch.testing.assert_close(noise, expected, rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "rate"), [(1000, 0.6), (200, 0.05), (20, 0.01)])
def test_batches_are_poisson(size, rate):
    sampler, draws = PoissonSampler(size, rate, STREAMS["seeded"]), 3000
    included = torch.zeros(draws, size)
    for step in range(draws):
        batch = sampler.draw(step)
        assert (batch.diff() > 0).all()
        included[step, batch] = 1
    sizes, variance = included.sum(1), size * rate * (1 - rate)
    assert abs(sizes.mean() - size * rate) < 4 * (variance / draws) ** 0.5
    assert float(sizes.var()) == pytest.approx(variance, rel=0.15)
    scores = (included - rate) / (rate * (1 - rate)) ** 0.5
    assert scores.sum(0).abs().max() < 4.5 * draws**0.5  # no row is favoured, first or last
    for one, other in ((scores[1:], scores[:-1]), (scores[:, 1:], scores[:, :-1])):
        assert abs((one * other).sum()) < 4.5 * one.numel() ** 0.5


def test_extreme_rates():
    assert PoissonSampler(5, 1.0, STREAMS["seeded"]).draw(0).tolist() == [0, 1, 2, 3, 4]
    batch = PoissonSampler(10**12, 1e-9, STREAMS["seeded"]).draw(0)
    assert 880 < len(batch) < 1120
    assert stats.kstest(batch / 10**12, "uniform").pvalue > 0.001


@pytest.mark.parametrize("streams", STREAMS.values(), ids=STREAMS)
def test_noise_is_normal_and_independent(streams):
    noise, draws = GaussianNoise(3.0, streams), []
    for step in range(2):
        sums = [torch.zeros(2**18), torch.zeros(2**9, 2**9), torch.zeros(7)]
        noise.add_to(sums, step)
        assert sums[2].all()
        draws += [half for total in sums[:2] for half in (total.flatten() / 3).chunk(2)]
    everything = torch.cat(draws)
    assert stats.kstest(everything, "norm").pvalue > 0.001
    assert float(everything.std()) == pytest.approx(1, abs=0.003)
    assert float((everything.abs() > 3).float().mean()) == pytest.approx(0.0027, rel=0.08)
    for one, other in itertools.combinations(draws, 2):
        assert abs((one * other).mean()) < 0.012
        assert abs((one.square() * other.square()).mean() - 1) < 0.04


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 6.66), (torch.float64, 9.42)])
def test_extreme_bits_give_finite_noise_with_long_tails(dtype, reach):
    class Extreme:
        def integers(self, count, integer, device):
            return torch.tensor(
                [0, 0, torch.iinfo(integer).min, 0, torch.iinfo(integer).max, 0], dtype=integer
            )

    assert standard_normal(Extreme(), dtype, 6).tolist() == pytest.approx(
        [reach, 0, 0, 0, 0, 0], abs=0.01
    )


def test_streams_differ_by_purpose_step_and_seed_and_hide_their_key():
    seeds = {
        Streams.create(s).seed(p, t) for s in (0, 1) for p in ("noise", "probes") for t in (0, 1)
    }
    assert len(seeds) == 8
    assert Streams.create(None).key != Streams.create(None).key
    assert repr(Streams.create(None)) == "Streams(secure=True)"


@pytest.mark.parametrize("count", [10, 2**16])
@pytest.mark.parametrize(
    ("dtype", "integer", "error"),
    [(torch.float32, torch.int32, 1e-3), (torch.float64, torch.int64, 1e-12)],
)
def test_noise_is_box_and_mullers_in_short_and_long_blocks(count, dtype, integer, error):
    streams = Streams.create(0)
    bits = streams.keystream("noise").integers(count, integer, CPU).double()
    lengths, turns = (bits / -torch.iinfo(integer).min).view(-1, 2).T
    points = torch.polar((-2 * lengths.abs().log()).sqrt(), torch.pi * turns)
    found = standard_normal(streams.keystream("noise"), dtype, count).double()
    gaps = (found - torch.view_as_real(points).flatten()).abs()
    assert gaps.max() < error
    assert gaps.mean() < 4 * torch.finfo(dtype).eps
