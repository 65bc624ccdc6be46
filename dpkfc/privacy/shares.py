"""One Gaussian budget, spent in shares on sums that each depend on those before."""

import math

import torch
from torch import Tensor

from dpkfc.privacy.guarantee import NoisySum


class Shares:
    """Splits the mu^2 of one Gaussian release of sensitivity 1.

    Gaussian releases whose mu^2 add up to that cost the same together, even if each share is chosen
    from the earlier results (Smith and Thakurta, arXiv 2210.17520).

    Attributes:
        left: the share that is not spent yet.
    """

    def __init__(self, noisy: NoisySum) -> None:
        self._noise, self._made, self.left = noisy.noise, 0, 1.0

    def deviation(self, sensitivity: float, share: float) -> float:
        """Compute the noise in each entry of such a release."""
        return self._noise.deviation * sensitivity / math.sqrt(share)

    def release(self, sums: Tensor, sensitivity: float, share: float) -> Tensor:
        """Add noise to sums, which one unit moves by at most `sensitivity` in the L2 norm."""
        if not 0 < share <= self.left + 1e-12:
            raise RuntimeError(f"a share of {share:g} is asked for, and {self.left:g} is left")
        scale = math.sqrt(share * (1 - 1e-9)) / sensitivity  # with a margin for rounding
        scaled = (sums.to("cpu", torch.float64) * scale).contiguous()
        self._noise.add_to([scaled], self._made)
        self._made, self.left = self._made + 1, self.left - share
        return scaled / scale
