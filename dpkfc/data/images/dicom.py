"""Read DICOM files: one slice each, or a series as a volume."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpkfc.data.images.pictures import decoding
from dpkfc.data.images.scans import eight_bits, windowed
from dpkfc.data.source import Window
from dpkfc.data.storage import Array, require_within
from dpkfc.errors import UsageError
from dpkfc.extras import require

SUFFIXES = (".dcm", ".dicom", ".ima")
_PREAMBLE = 128  # bytes before the letters DICM
_PARALLEL = 0.01  # the most by which two slices' normals differ


def is_image(file: Path) -> bool:
    """Recognise a file by its first bytes, since scanners often give it no suffix.

    This needs no extra, as it also meets the stray files among pictures.
    """
    with contextlib.suppress(OSError):
        if file.is_file() and file.name.upper() != "DICOMDIR":
            with file.open("rb") as content:
                return content.read(_PREAMBLE + 4)[_PREAMBLE:] == b"DICM"
    return False


def patient_of(file: Path) -> str:
    """Read whose a file is."""
    with decoding(file):
        patient = str(_header(file).get("PatientID") or "").strip()
    if not patient:
        raise UsageError(
            f"{file} has no PatientID, so its patient's other files are unknown. Name the patients "
            "with dataset.user=folder or prefix. If each example is another person, set "
            "dataset.unit=row."
        )
    return patient


def series_of(files: Iterable[Path]) -> list[tuple[Path, ...]]:
    """Group the slices that share a folder, a patient and a series, and put them in order.

    A file of several frames is a volume by itself.
    """
    groups = defaultdict[object, list[Path]](list)
    for file in files:
        with decoding(file):
            if _frames(header := _header(file)) > 1:
                groups[file].append(file)
            elif series := header.get("SeriesInstanceUID"):
                groups[file.parent, header.get("PatientID"), series].append(file)
            else:
                raise ValueError("it has no SeriesInstanceUID, and so belongs to no volume")
    return [_in_order(slices) if len(slices) > 1 else (*slices,) for slices in groups.values()]


def size_of(file: Path) -> tuple[int, ...]:
    """Find a slice's height and width."""
    with decoding(file):
        return (header := _header(file)).Rows, header.Columns


def scan_of(files: Sequence[Path], shape: Sequence[int], window: Window | None) -> Array:
    """Read a slice or the slices of a volume, in the modality's units, stretched to `shape`."""
    frames: list[Array] = []
    for file in files:
        with decoding(file):
            header = _header(file)
            size = _frames(header), header.Rows, header.Columns, header.SamplesPerPixel
            require_within("values a scan", len(files) * math.prod(size), file)
            if size[0] > 1 and len(shape) == 3:
                raise UsageError(
                    f"{file} has {size[0]} frames. Train with dataset.depth to read volumes."
                )
            if window and "SharedFunctionalGroupsSequence" in header:
                raise UsageError(
                    f"{file} scales each frame in its own way, so dataset.window cannot be "
                    "applied. Leave it out, or convert the file to NIfTI."
                )
            frames.append(_values(file).reshape(*size[:3], -1))
            if frames[-1].shape[1:] != frames[0].shape[1:]:
                raise ValueError(f"it has another size than {files[0].name}, in the same series")
    with decoding(files[0]):
        shades = np.moveaxis(windowed(np.concatenate(frames), window), -1, 0)
    if header.PhotometricInterpretation == "MONOCHROME1":  # its lowest value is white
        shades = 1 - shades
    shades = shades.mean(0, keepdims=True) if shape[0] == 1 else shades
    return eight_bits(shades if len(shape) == 4 else shades[:, 0], shape)


def _header(file: Path) -> Any:
    return require("pydicom", "medical").dcmread(file, stop_before_pixels=True)


def _frames(header: Any) -> int:
    if "Rows" not in header:
        raise ValueError("it holds no image")
    return int(header.get("NumberOfFrames") or 1)


def _in_order(files: list[Path]) -> tuple[Path, ...]:
    slices = sorted(((*_place(file), file) for file in files), key=lambda x: x[0])
    for (place, normal, file), (following, theirs, other) in itertools.pairwise(slices):
        if place == following or not np.allclose(normal, theirs, atol=_PARALLEL):
            raise UsageError(
                f"{file} and {other} lie at the same place in one series, or are not parallel. "
                "Put each echo, time or plane in a folder of its own."
            )
    return tuple(file for *_, file in slices)


def _place(file: Path) -> tuple[float, Array]:
    """How far a slice lies along its normal, and that. Without a position, its number stands in."""
    with decoding(file):
        header = _header(file)
        if header.get("ImagePositionPatient") and header.get("ImageOrientationPatient"):
            normal = np.cross(*np.array(header.ImageOrientationPatient, float).reshape(2, 3))
            return float(normal @ np.array(header.ImagePositionPatient, float)), normal
        if (number := header.get("InstanceNumber")) is None:
            raise ValueError("it has neither a position nor an InstanceNumber in its series")
        return float(number), np.zeros(3)


def _values(file: Path) -> Array:
    pydicom = require("pydicom", "medical")
    content = pydicom.dcmread(file)
    is_palette = content.PhotometricInterpretation == "PALETTE COLOR"
    look_up = pydicom.pixels.apply_color_lut if is_palette else pydicom.pixels.apply_modality_lut
    return look_up(content.pixel_array, content).astype(np.float32)
