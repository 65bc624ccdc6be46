"""`dataset=image_folder`: a folder of images for each class."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from dpkfc.data.examples import Classes, Examples, Labels, TestPath, TestShare, assemble, report
from dpkfc.data.source import Source
from dpkfc.data.spelling import column_name, listing, word
from dpkfc.data.storage import Array, locate, require_within, store
from dpkfc.data.tables.ids import keys_of_ids
from dpkfc.data.types import Data, DataRequest, Pixels
from dpkfc.errors import UsageError
from dpkfc.registry import datasets, option

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = {f".{name.lower()}" for name in (*_FORMATS, "jpg", "jfif", "tif", "pgm", "pbm")}
_TRAIN = ("train", "training", "train_set", "training_set", "trainset")
_TEST = ("test", "testing", "test_set", "testing_set", "testset")


@datasets.register("image_folder")
def image_folder(
    request: DataRequest,
    *,
    path: Annotated[str, option("holds CLASS/*, or train/CLASS/* and test/CLASS/*")],
    height: Annotated[int, option("every image is resized to this", gt=0)] = 32,
    width: Annotated[int, option("every image is resized to this", gt=0)] = 32,
    channels: Annotated[Literal[1, 3], option("1 for grey, 3 for colour")] = 3,
    white: Annotated[float | None, option("white's value in images of over 8 bits", gt=0)] = None,
    user: Annotated[
        Literal["folder", "prefix"] | None, option("CLASS/USER/*, or CLASS/USER_*")
    ] = None,
    test_path: TestPath = None,
    test_share: TestShare = 0.2,
    classes: Classes = None,
) -> Data:
    """Read a folder of images for each class."""
    shape = (channels, height, width)
    require_within("values an example", channels * height * width, f"an image of shape {shape}")
    strays: list[Path] = []
    brightest: list[float] = []

    def read(folder: Path) -> Examples:
        files, labels = labelled_files(folder, strays), Labels(folder)
        require_within("bytes", len(files) * channels * height * width, folder)

        def images() -> Iterator[Array]:
            for name, file in files:
                yield pixels_of(file, shape, white, brightest)
                labels.append(name, file.read_bytes())

        ids = [_user_of(file, folder, user) for _, file in files] if user else []
        users = keys_of_ids(ids, "the paths", folder) if user else None
        return Examples(store(images(), shape, np.uint8), labels, users)

    train, test = _splits(locate(path, folder=True), test_path is None, strays)
    if test_path is not None:
        test = locate(test_path, folder=True)
    data = assemble(read(train), read(test) if test else None, test_share, request, classes)
    if strays:
        report(f"not read, since they are no images of a class in use: {listing(strays)}")
    if white is None and 0 < max(brightest, default=0) < 2**14:
        report(
            f"no pixel of the 16-bit images is above {max(brightest):g} of 65,535, so they are all "
            "but black. Set dataset.white to the value of white, such as 4095 for 12-bit scans."
        )
    return replace(data, pixels=Pixels(), source=Source(white=white))


def _user_of(file: Path, root: Path, place: str) -> str:
    _, *below = file.relative_to(root).parts
    user, *rest = below if place == "folder" else file.name.split("_", 1)
    if not (user and rest):
        form = "USER/1.png" if place == "folder" else "USER_1.png"
        raise UsageError(
            f"{file} names no user. With dataset.user={place}, put it as CLASS/{form}."
        )
    return user


def _splits(root: Path, with_test: bool, strays: list[Path]) -> tuple[Path, Path | None]:
    folders = _folders(root)
    if len(folders) == 1 and _folders(only := next(iter(folders.values()))):
        strays += [entry for entry in _entries(root) if entry != only]
        return _splits(only, with_test, strays)  # one class would be of no use, so it is a wrapping
    train, test = (
        next((folders[x] for x in names if x in folders), None) for names in (_TRAIN, _TEST)
    )
    if not (train and _folders(train)):  # a folder of pictures of trains is a class
        return root, None
    test = test if with_test else None
    strays += [entry for entry in _entries(root) if entry not in (train, test)]
    return train, test


def _folders(root: Path) -> dict[str, Path]:
    return {
        column_name(x.name) or x.name: x for x in _entries(root) if x.is_dir() and not _is_hidden(x)
    }


def images_under(folder: Path, strays: list[Path]) -> Iterator[Path]:
    """List the image files in and below a folder, in order. All else is added to `strays`."""
    if not (entries := _entries(folder)):
        strays.append(folder)
    for entry in entries:
        if _is_hidden(entry):
            strays.append(entry)
        elif entry.is_dir() and not entry.is_symlink():  # a link could repeat examples
            yield from images_under(entry, strays)
        elif entry.suffix.lower() in _SUFFIXES:
            yield entry
        else:
            strays.append(entry)


def labelled_files(root: Path, strays: list[Path]) -> list[tuple[str, Path]]:
    """List each image with the name of its class's folder."""
    classes = _folders(root)
    for name, folder in classes.items():
        inner = _folders(folder).keys()
        if len(inner & classes.keys() - {name}) > 1 or (
            inner and name in (*_TEST, "val", "valid", "validation")
        ):
            raise UsageError(
                f"{folder} holds class folders itself ({listing(sorted(inner))}), so it is a "
                "copy or "
                "a split, and no class. Move it away, or name it as dataset.path or "
                "dataset.test_path."
            )
    files = []
    for entry in sorted(_entries(root), key=lambda entry: word(entry.name)):
        if entry.is_dir() and not _is_hidden(entry):
            files += [(word(entry.name), file) for file in images_under(entry, strays)]
        else:
            strays.append(entry)
    if not files:
        raise UsageError(
            f"{root} has no images in class folders, such as {root / 'cat' / '1.png'}. "
            f"The formats are {', '.join(_FORMATS)}."
        )
    return files


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}.") from None


def _is_hidden(entry: Path) -> bool:
    return entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir")


def pixels_of(
    file: Path, shape: Sequence[int], white: float | None, brightest: list[float]
) -> Array:
    """Read an image upright, on white, and stretched to `shape`, so that nothing is cropped away.

    If it has over 8 bits, its highest value is added to `brightest`.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    channels, height, width = shape
    image: Image.Image
    try:
        # From memory: Pillow maps an uncompressed file with its width and height already swapped.
        with Image.open(io.BytesIO(file.read_bytes()), formats=_FORMATS) as image:
            # A camera's MPO is a JPEG with previews.
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                raise ValueError("it has several frames")
            sixteen_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            brightest.append(float(np.asarray(image).max()))
            image = Image.fromarray(_eight_bits(np.asarray(image), white, sixteen_bits))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
    except UnidentifiedImageError:
        raise UsageError(f"{file} is no image in a known format. Mend or remove it.") from None
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise UsageError(f"{file} cannot be read: {error}. Mend or remove it.") from None
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)


def _eight_bits(values: Array, white: float | None, sixteen_bits: bool) -> Array:
    if white is None and not sixteen_bits:
        raise ValueError("its pixels have no fixed range unless dataset.white is set")
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are not finite")
    return (values * (255 / (white or 65535))).clip(0, 255).round().astype(np.uint8)
