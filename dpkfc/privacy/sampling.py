"""Poisson sampling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dpkfc.privacy.streams import Streams

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class PoissonSampler:
    """Every example joins every batch independently, with probability `rate`."""

    dataset_size: int
    rate: float
    streams: Streams

    def draw(self, step: int) -> Tensor:
        """Sorted indices. The gaps between them are geometric, so the cost is that of a batch."""
        if self.rate == 1:
            return torch.arange(self.dataset_size)
        keystream = self.streams.keystream("sampling", step)
        expected = self.dataset_size * self.rate
        count = int(expected + 2 * math.sqrt(expected)) + 1
        found, position = [], -1.0
        while position < self.dataset_size:
            bits = keystream.integers(count, torch.int64, _CPU).double()
            uniform = (bits.abs() + 0.5) / 2**63
            gaps = (uniform.log() / math.log1p(-self.rate)).floor() + 1
            found.append(position + gaps.cumsum(0))
            position = float(found[-1][-1])
        positions = torch.cat(found)
        return positions[positions < self.dataset_size].long()
