"""How each format's files become stored examples, alike in training and in prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeAlias

import numpy as np

from dpkfc.data.examples import report
from dpkfc.data.images import dicom, nifti, pictures, sounds
from dpkfc.data.source import Format, Source
from dpkfc.data.spelling import listing
from dpkfc.data.storage import Array
from dpkfc.errors import UsageError

Files: TypeAlias = tuple[Path, ...]  # of one example


@dataclass
class Decoder(ABC):
    """Reads examples of one format at a stored `shape`, each from its own content and `source`."""

    source: Source
    shape: tuple[int, ...]
    suffixes: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]]  # those of the folder's reader that apply to it
    dtype: ClassVar[type] = np.uint8

    def examples(self, files: Sequence[Path]) -> list[Files]:
        """Group files into examples."""
        return [(file,) for file in files]

    @abstractmethod
    def read(self, files: Files) -> Array:
        """Read one example."""

    def warn(self) -> None:  # noqa: B027
        """Report what was doubtful about the examples read so far."""


class Maskable(Decoder):
    """A format whose examples can have masks. Those of a slice are pictures.

    Attributes:
        foreground: the label that it writes for a foreground whose own was not stated.
    """

    mask_format: ClassVar[Format] = "picture"
    mask_suffix: ClassVar[str] = ".png"
    mask_axes: ClassVar[int] = 2
    foreground: ClassVar[int] = 255

    @abstractmethod
    def size_of(self, file: Path) -> tuple[int, ...]:
        """Find an example's size in its file, along the stored axes."""

    def mask_of(self, mask: Path, file: Path) -> Array:
        """Read the labels of a file's mask, at their own size."""
        if (labels := pictures.mask_of(mask)).shape != (size := self.size_of(file)):
            raise UsageError(
                f"{mask} has the size {labels.shape}, and {file} {size}. Resize it to that."
            )
        return labels

    def mask_bytes(self, labels: Array, file: Path) -> bytes:
        """Make the file of a mask whose labels have the size of this example."""
        return pictures.mask_bytes(labels)


@dataclass
class Pictures(Maskable):
    """PNG, JPEG and their like."""

    suffixes = pictures.SUFFIXES
    options = ("height", "width", "white")
    _brightest: list[float] = field(default_factory=list)

    def read(self, files: Files) -> Array:
        return pictures.pixels_of(files[0], self.shape, self.source.white, self._brightest)

    def size_of(self, file: Path) -> tuple[int, ...]:
        return pictures.size_of(file)

    def warn(self) -> None:
        if self.source.white is None and 0 < (most := max(self._brightest, default=0)) < 2**14:
            report(
                f"no pixel of the 16-bit images is above {most:g} of 65,535, so they are all but "
                "black. Set dataset.white to the value of white, such as 4095 for 12-bit scans."
            )


class Dicom(Maskable):
    """DICOM slices or, if the shape has a depth, whole series."""

    suffixes = dicom.SUFFIXES
    options = ("depth", "height", "width", "window", "unit")

    def examples(self, files: Sequence[Path]) -> list[Files]:
        return dicom.series_of(files) if len(self.shape) == 4 else super().examples(files)

    def read(self, files: Files) -> Array:
        return dicom.scan_of(files, self.shape, self.source.window)

    def size_of(self, file: Path) -> tuple[int, ...]:
        return dicom.size_of(file)


class Nifti(Maskable):
    """NIfTI volumes."""

    suffixes = nifti.SUFFIXES
    options = ("depth", "height", "width", "window")
    mask_format, mask_suffix, mask_axes, foreground = "nifti", ".nii.gz", 3, 1

    def read(self, files: Files) -> Array:
        return nifti.volume_of(files[0], self.shape, self.source.window)

    def size_of(self, file: Path) -> tuple[int, ...]:
        return nifti.size_of(file)

    def mask_of(self, mask: Path, file: Path) -> Array:
        return nifti.mask_of(mask, file)

    def mask_bytes(self, labels: Array, file: Path) -> bytes:
        return nifti.mask_bytes(labels, file)


@dataclass
class Sounds(Decoder):
    """WAV and FLAC."""

    suffixes = sounds.SUFFIXES
    options = ("rate", "seconds", "window")
    dtype = np.float32
    _cut: list[Path] = field(default_factory=list)

    def read(self, files: Files) -> Array:
        return sounds.signal_of(files[0], self.shape, self._rate, self.source.window, self._cut)

    def warn(self) -> None:
        if self._cut:
            report(
                f"read only the first {self.shape[1] / self._rate:g} s (dataset.seconds) of "
                f"{len(self._cut):,} longer recordings: {listing(self._cut)}"
            )

    @property
    def _rate(self) -> int:
        assert self.source.rate
        return self.source.rate


DECODERS: dict[Format, type[Decoder]] = {
    "picture": Pictures,
    "dicom": Dicom,
    "nifti": Nifti,
    "sound": Sounds,
}


def format_of(file: Path) -> Format | None:
    """Tell a file's format, if it has one that is read."""
    named = (key for key, kind in DECODERS.items() if file.name.lower().endswith(kind.suffixes))
    return next(named, None) or ("dicom" if dicom.is_image(file) else None)


def stem_of(file: Path) -> Path:
    """Drop a format's suffix. A DICOM file's name may be all numbers and dots, and have none."""
    known = (x for kind in DECODERS.values() for x in kind.suffixes)
    suffix = next((x for x in known if file.name.lower().endswith(x)), "")
    return file.with_name(file.name[: len(file.name) - len(suffix)])
