import pytest
import torch

import dpkfc


def drawn(source, count):
    return list(source.draw(count, torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("alpha", [0.0, 1.0, 1.5])
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 24, 40), (64,), (2, 64)])
def test_pink_noise_has_its_spectrum(shape, alpha):
    probes = torch.cat([x for x, _ in drawn(dpkfc.PinkNoise(shape, alpha), 600)])
    assert probes.shape == (600, *shape)
    torch.testing.assert_close(probes.flatten(1).mean(1), torch.zeros(600))
    torch.testing.assert_close(probes.flatten(1).std(1, correction=0), torch.full((600,), 0.5))
    line = probes.mean(2) if len(shape) == 3 else probes  # frequencies along the last axis alone
    amplitude = torch.fft.rfft(line).abs().flatten(0, -2).mean(0)
    assert float(amplitude[3] / amplitude[9]) == pytest.approx(3**alpha, rel=0.12)


def test_random_tokens_look_like_a_tokenizers_output():
    ((inputs, targets),) = drawn(
        dpkfc.RandomTokens(50, 9, first=101, last=102, padding=7, next_token=True), 100
    )
    ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
    lengths = mask.sum(1)
    assert set(lengths.tolist()) == set(range(3, 10))
    assert (ids[:, 0] == 101).all()
    assert (ids[range(100), lengths - 1] == 102).all()
    assert (ids[~mask] == 7).all()
    assert torch.equal(targets, ids.masked_fill(~mask, -100))


def test_public_rows_are_drawn_without_replacement_and_keep_their_labels():
    batches = drawn(dpkfc.PublicData(torch.arange(300.0), torch.arange(300)), 1024)
    inputs, targets = (torch.cat(parts) for parts in zip(*batches, strict=True))
    assert sorted(targets.tolist()) == list(range(300))
    assert torch.equal(inputs.long(), targets)


@pytest.mark.parametrize("zipf", [0.0, 1.0])
def test_token_frequencies(zipf):
    batches = drawn(dpkfc.RandomTokens(8, 50, zipf=zipf), 2000)
    ids = torch.cat([x["input_ids"][x["attention_mask"].bool()] for x, _ in batches])
    expected = torch.arange(1, 9) ** -zipf
    torch.testing.assert_close(
        ids.bincount() / len(ids), expected / expected.sum(), rtol=0.06, atol=0
    )
