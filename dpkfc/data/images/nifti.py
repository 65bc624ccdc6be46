"""Read and write NIfTI volumes, as [depth, height, width] along the axes S, A and R."""

import gzip
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpkfc.data.images.pictures import decoding
from dpkfc.data.images.scans import eight_bits, windowed
from dpkfc.data.source import Window
from dpkfc.data.storage import Array, require_within
from dpkfc.errors import UsageError
from dpkfc.extras import require

SUFFIXES = (".nii", ".nii.gz")
_SAME_GRID = 0.01  # millimetres


def volume_of(file: Path, shape: Sequence[int], window: Window | None) -> Array:
    """Read a volume, stretched to `shape`. A fourth axis holds channels, each on its own scale."""
    with decoding(file):
        values = _values(_opened(file))
        if len(values) != shape[0]:
            raise UsageError(
                f"{file} has {len(values)} channels along its fourth axis, where {shape[0]} fit. "
                "Give all files as many, and train with that number as dataset.channels."
            )
        return eight_bits(np.stack([windowed(x, window) for x in values]), shape)


def size_of(file: Path) -> tuple[int, ...]:
    """Find a volume's depth, height and width."""
    with decoding(file):
        return _grid(_opened(file))[0][::-1]


def mask_of(file: Path, scan: Path) -> Array:
    """Read a mask's labels, which must lie on the grid of its scan."""
    with decoding(file):
        (size, affine), theirs = _grid(image := _opened(file)), _grid(_opened(scan))
        if size != theirs[0] or not np.allclose(affine, theirs[1], atol=_SAME_GRID):
            raise UsageError(f"{file} has another size or affine than {scan}. Resample it to that.")
        (labels, *others) = _values(image)
    if others:
        raise UsageError(f"{file} has several channels. Save one label for each voxel.")
    return labels


def mask_bytes(labels: Array, scan: Path) -> bytes:
    """Make a .nii.gz of a mask's labels, with the axes and the affine of its scan."""
    nibabel = require("nibabel", "medical")
    axes, image = nibabel.orientations, _opened(scan)
    back = axes.ornt_transform(axes.axcodes2ornt("RAS"), axes.io_orientation(image.affine))
    mask = nibabel.Nifti1Image(axes.apply_orientation(labels.T, back), image.affine)
    return gzip.compress(mask.to_bytes())


def _opened(file: Path) -> Any:
    image = require("nibabel", "medical").load(file, mmap=False)
    require_within("values a scan", math.prod(image.shape), file)
    if image.ndim not in (3, 4):
        raise ValueError(f"it has shape {image.shape}, and a volume has 3 or 4 dimensions")
    return image


def _grid(image: Any) -> tuple[tuple[int, ...], Array]:
    """Its size and its affine once its axes point right, forwards and up. No voxel is read."""
    axes = require("nibabel", "medical").orientations
    turn = axes.io_orientation(image.affine)
    size = tuple(image.shape[axis] for axis in turn[:, 0].argsort())
    return size, image.affine @ axes.inv_ornt_aff(turn, image.shape)


def _values(image: Any) -> Array:
    """[channels, depth, height, width]"""
    axes = require("nibabel", "medical").orientations
    turn = axes.io_orientation(image.affine)
    values = axes.apply_orientation(image.get_fdata(dtype=np.float32), turn)
    return values.reshape(*values.shape[:3], -1).T
