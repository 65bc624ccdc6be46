"""Read PNG, JPEG and the other formats of Pillow."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dpkfc.data.storage import Array
from dpkfc.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = tuple(f".{name.lower()}" for name in (*FORMATS, "jpg", "jfif", "tif", "pgm", "pbm"))


@contextlib.contextmanager
def decoding(file: Path) -> Iterator[None]:
    """Name the file in whatever a decoder raises. Each fails in ways of its own."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise UsageError(f"{file} cannot be read: {reason}. Mend or remove it.") from None


def pixels_of(
    file: Path, shape: Sequence[int], white: float | None, brightest: list[float]
) -> Array:
    """Read an image upright, on white, and stretched to `shape`, so that nothing is cropped away.

    If it has over 8 bits, its highest value is added to `brightest`.
    """
    from PIL import Image

    channels, height, width = shape
    with decoding(file):
        image, form = _upright(file)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            sixteen_bits = image.mode.startswith("I;16") or form in ("PNG", "PPM")
            brightest.append(float(np.asarray(image).max()))
            image = Image.fromarray(_eight_bits(np.asarray(image), white, sixteen_bits))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)


def size_of(file: Path) -> tuple[int, ...]:
    """Find an upright image's height and width."""
    with decoding(file):
        return _upright(file)[0].size[::-1]


def mask_of(file: Path) -> Array:
    """Read a mask's labels, upright: its grey values, or its places in a palette."""
    with decoding(file):
        image, form = _upright(file)
        values = np.atleast_3d(np.asarray(image))
    if form in ("JPEG", "MPO"):
        raise UsageError(f"{file} is a JPEG, which blurs a mask's labels. Save masks as PNG.")
    colours = values[..., :3] if values.shape[2] > 2 else values[..., :1]  # without the alpha
    if (colours != colours[..., :1]).any():
        raise UsageError(f"{file} is in colour. Save masks in grey, or with a palette.")
    return colours[..., 0]


def mask_bytes(labels: Array) -> bytes:
    """Make a grey PNG of a mask's labels."""
    from PIL import Image

    Image.fromarray(labels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _upright(file: Path) -> "tuple[Image, str | None]":
    """The image, and the format of its file."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        # From memory: Pillow maps an uncompressed file with its width and height already swapped.
        with Image.open(io.BytesIO(file.read_bytes()), formats=FORMATS) as image:
            # A camera's MPO is a JPEG with previews.
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                raise ValueError("it has several frames")
            return ImageOps.exif_transpose(image), image.format
    except UnidentifiedImageError:
        raise UsageError(f"{file} is no image in a known format. Mend or remove it.") from None


def _eight_bits(values: Array, white: float | None, sixteen_bits: bool) -> Array:
    if white is None and not sixteen_bits:
        raise ValueError("its pixels have no fixed range unless dataset.white is set")
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are not finite")
    return (values * (255 / (white or 65535))).clip(0, 255).round().astype(np.uint8)
