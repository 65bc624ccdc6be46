"""Bring a scan to a stored size and range, by its own values and public settings alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from dpkfc.data.source import Window
from dpkfc.data.storage import Array

_TAILS = (0.5, 99.5)  # percentiles, so that an implant or a scanner's padding sets no scale


def windowed(values: Array, window: Window | None) -> Array:
    """Map the window to [0, 1], and clamp to it. Without one, the scan's own range serves."""
    if not np.isfinite(values).all():
        raise ValueError("it has values that are not finite")
    low, high = window or np.percentile(values, _TAILS)
    if low == high:  # nearly all of it is background
        low, high = values.min(), values.max()
    return ((values.clip(low, high) - low) / ((high - low) or 1)).astype(np.float32)


def eight_bits(shades: Array, shape: Sequence[int]) -> Array:
    """Stretch shades [channels, *space] in [0, 1] to `shape`. A lone channel is repeated."""
    stretched = torch.from_numpy(np.ascontiguousarray(shades))
    for axis, size in enumerate(shape[1:], 1):  # one by one, since torch smooths only planes
        before, after = stretched.shape[:axis], stretched.shape[axis + 1 :]
        planes = stretched.reshape(math.prod(before), 1, -1, math.prod(after))
        wanted = size, planes.shape[3]
        planes = functional.interpolate(planes, wanted, mode="bilinear", antialias=True)
        stretched = planes.view(*before, size, *after)
    return (255 * stretched).round().to(torch.uint8).expand(*shape).numpy()
