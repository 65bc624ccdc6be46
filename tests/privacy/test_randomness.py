import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dpkfc.privacy.keystream import Keystream, device_blocks
from dpkfc.privacy.noise import GaussianNoise, standard_normal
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
    stream = Keystream(key)
    stream.integers(16 * skipped, torch.int32, CPU)
    assert torch.equal(
        stream.integers(16 * count, torch.int32, CPU), device_blocks(key, skipped, count, CPU)
    )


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
                [0, torch.iinfo(integer).min, torch.iinfo(integer).max, 0, 0, 0], dtype=integer
            )

    assert standard_normal(Extreme(), dtype, CPU, 6).tolist() == pytest.approx(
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
    lengths, turns = (bits / -torch.iinfo(integer).min).chunk(2)
    points = torch.polar((-2 * lengths.abs().log()).sqrt(), torch.pi * turns)
    found = standard_normal(streams.keystream("noise"), dtype, CPU, count).double()
    gaps = (found - torch.cat([points.real, points.imag])).abs()
    assert gaps.max() < error
    assert gaps.mean() < 4 * torch.finfo(dtype).eps
