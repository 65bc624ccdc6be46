"""`dataset=image_folder`: pictures, scans or recordings, by class or with their masks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from dpkfc.data.examples import (
    Classes,
    Examples,
    Labels,
    TestPath,
    TestShare,
    Unit,
    assemble,
)
from dpkfc.data.holdout import Keys, key_of
from dpkfc.data.images import dicom
from dpkfc.data.images.formats import DECODERS, Decoder, Files, Maskable
from dpkfc.data.images.masks import MaskClasses, MaskedRows, masked_data, resized
from dpkfc.data.images.sounds import HIGHEST_RATE
from dpkfc.data.images.walking import Walk, class_folders, mask_folders, only_format
from dpkfc.data.marks import rows_group
from dpkfc.data.source import Format, Source
from dpkfc.data.storage import Array, locate, require_within, store
from dpkfc.data.tables.ids import keys_of_ids
from dpkfc.data.tables.roles import checked_ends
from dpkfc.data.types import Data, DataRequest, Pixels
from dpkfc.errors import UsageError
from dpkfc.registry import datasets, option

_SIDE, _MASKED_SIDE = 32, 64  # the second is for slices, which cost less than volumes
_RATE, _SECONDS = 8000, 1.0
Side = Annotated[int | None, option("null is a backbone's own, or 32; with 2-D masks 64", gt=0)]
Place = Literal["folder", "prefix"]


@datasets.register("image_folder")
def image_folder(
    request: DataRequest,
    *,
    path: Annotated[str, option("holds CLASS/*, or train/CLASS/* and test/CLASS/*")],
    objective: Annotated[
        Literal["classification", "segmentation"], option("the latter reads images/* and masks/*")
    ] = "classification",
    format: Annotated[Format | None, option("which files to read, if there are several")] = None,
    height: Side = None,
    width: Side = None,
    depth: Annotated[int | None, option("null is 32, or single DICOM slices", gt=0)] = None,
    channels: Annotated[int | None, option("null is 3 for pictures, and else 1", gt=0)] = None,
    white: Annotated[float | None, option("white's value in images of over 8 bits", gt=0)] = None,
    window: Annotated[
        list[float] | None, option("[LOW,HIGH] of scans or sounds; null is each file's own")
    ] = None,
    rate: Annotated[
        int | None, option("of sounds, in hertz; null is 8000", gt=0, le=HIGHEST_RATE)
    ] = None,
    seconds: Annotated[float | None, option("read of each sound; null is 1", gt=0)] = None,
    user: Annotated[Place | None, option("CLASS/USER/*, or CLASS/USER_*")] = None,
    unit: Unit = None,
    test_path: TestPath = None,
    test_share: TestShare = 0.2,
    classes: Classes = None,
) -> Data:
    """Read pictures, DICOM, NIfTI or sounds: a folder for each class, or a mask for each file."""
    walk, has_masks = Walk(), objective == "segmentation"
    train, test = walk.splits(locate(path, folder=True), test_path is None)
    if test_path is not None:
        test = locate(test_path, folder=True)
    form = format or only_format([mask_folders(train)[0]] if has_masks else class_folders(train))
    stated = {"height": height, "width": width, "depth": depth, "white": white, "window": window}
    for name, value in (stated | {"rate": rate, "seconds": seconds, "unit": unit}).items():
        if value is not None and name not in DECODERS[form].options:
            raise UsageError(f"dataset.{name} does not apply to {form} files. Leave it out.")
    if form in ("picture", "dicom") and channels not in (None, 1, 3):
        raise UsageError("dataset.channels must be 1 for grey, or 3 for colour.")
    ends = None if window is None else checked_ends(window, "window")
    source = Source(format=form, white=white, window=ends)
    if form == "sound":
        source = replace(source, rate=(rate := rate or _RATE))
        space = [max(1, round(rate * (seconds or _SECONDS)))]
    elif depth or form == "nifti":
        space = [size or _SIDE for size in (depth, height, width)]
    else:
        side = _MASKED_SIDE if has_masks else request.side or _SIDE
        space = [height or side, width or side]
    shape = (channels or (3 if form == "picture" else 1), *space)
    require_within("values an example", math.prod(shape), f"an example of shape {shape}")
    decoder = DECODERS[form](source, shape)
    reader = FolderReader(walk, decoder, user, by_patient=form == "dicom" and unit is None)
    if has_masks:
        labels = MaskClasses.stated(classes)
        rows = reader.masked(train, labels), reader.masked(test, labels) if test else None
        data = masked_data(*rows, labels, test_share, request)
    else:
        examples = reader.labelled(train), reader.labelled(test) if test else None
        data = assemble(*examples, test_share, request, classes)
        # By these it is found among arrays too, which have no files' bytes.
        stored = (
            np.array([key_of(x.tobytes()) for x in y.inputs], np.uint64) for y in examples if y
        )
        data = replace(data, marks=[*data.marks, *(rows_group([keys]) for keys in stored)])
    reader.warn()
    return replace(data, pixels=Pixels() if decoder.dtype is np.uint8 else None, source=source)


@dataclass(frozen=True)
class FolderReader:
    """Stores a folder's examples.

    Attributes:
        user: where a path names its user.
        by_patient: without that, DICOM's PatientID does.
    """

    walk: Walk
    decoder: Decoder
    user: Place | None = None
    by_patient: bool = False

    def labelled(self, folder: Path) -> Examples:
        """Read the examples in a folder for each class."""
        names, examples = zip(*self.walk.labelled(folder, self.decoder), strict=True)
        users, labels = self._users(examples, folder), Labels(folder)
        inputs = self.stored(examples, folder)
        for name, files in zip(names, examples, strict=True):
            labels.append(name, _content(files))
        return Examples(inputs, labels, users)

    def masked(self, folder: Path, classes: MaskClasses) -> MaskedRows:
        """Read examples with their masks."""
        decoder = self.decoder
        if not (isinstance(decoder, Maskable) and len(decoder.shape) == decoder.mask_axes + 1):
            raise UsageError(
                "masks go with pictures, single DICOM slices and NIfTI volumes. Convert a series "
                "to NIfTI, or leave dataset.depth out."
            )
        pairs, size = self.walk.masked(folder, decoder), decoder.shape[1:]
        examples = [(file,) for file, _ in pairs]
        users, inputs = self._users(examples, folder), self.stored(examples, folder)

        def masks() -> Iterator[Array]:
            for file, mask in pairs:
                yield resized(classes.places(decoder.mask_of(mask, file), mask), size)

        originals = ((file.read_bytes(), mask.read_bytes()) for file, mask in pairs)
        rows = MaskedRows.of(folder, inputs, store(masks(), size, np.int8), originals)
        return replace(rows, users=users)

    def stored(self, examples: Sequence[Files], folder: Path) -> Array:
        """Read the inputs alone."""
        shape, dtype = self.decoder.shape, np.dtype(self.decoder.dtype)
        require_within("bytes", len(examples) * math.prod(shape) * dtype.itemsize, folder)
        return store(map(self.decoder.read, examples), shape, dtype)

    def warn(self) -> None:
        """Report what it has passed over, or has doubts about."""
        self.walk.warn()
        self.decoder.warn()

    def _users(self, examples: Sequence[Files], folder: Path) -> Keys | None:
        if self.user:
            ids = [_user_of(files, folder, self.user) for files in examples]
            return keys_of_ids(ids, "the paths", folder)
        if self.by_patient:
            return keys_of_ids([dicom.patient_of(x[0]) for x in examples], "PatientID", folder)
        return None


def _content(files: Files) -> object:
    """What decides an example's side of a split."""
    return files[0].read_bytes() if len(files) == 1 else [key_of(x.read_bytes()) for x in files]


def _user_of(files: Files, root: Path, place: Place) -> str:
    users = set()
    for file in files:
        _, *below = file.relative_to(root).parts
        user, *rest = below if place == "folder" else file.name.split("_", 1)
        users.add(user)
        if not (user and rest) or len(users) > 1:
            form = "USER/1.png" if place == "folder" else "USER_1.png"
            fault = "another user than the rest of its series" if user and rest else "no user"
            raise UsageError(
                f"{file} names {fault}. With dataset.user={place}, put it as CLASS/{form}."
            )
    return users.pop()
