"""FLAIR (Song et al., arXiv 2207.08869): Flickr photos with several labels each, by user."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import BaseModel, StringConstraints, TypeAdapter, ValidationError
from torch import Tensor

from dpkfc.data.examples import require_separate_users
from dpkfc.data.images.pictures import pixels_of
from dpkfc.data.tables.ids import keys_of_ids
from dpkfc.data.types import Data, DataRequest, Split
from dpkfc.errors import UsageError
from dpkfc.registry import datasets, option

_FILE, _IMAGES = "labels_and_metadata.json", "small_images"
_HOME = "https://github.com/apple/ml-flair"


class _Photo(BaseModel, coerce_numbers_to_str=True):
    user_id: str
    image_id: Annotated[str, StringConstraints(pattern=r"^[\w-]+$")]
    labels: list[str]
    fine_grained_labels: list[str]
    partition: Literal["train", "val", "dev", "test"]


@datasets.register("flair")
def flair(
    request: DataRequest,
    *,
    fine: Annotated[bool, option("the 1,628 fine labels, and not the 17 coarse ones")] = False,
    side: Annotated[int, option("images are resized to this", gt=0, le=1024)] = 224,
    test_split: Annotated[Literal["test", "val"], option("the users to score on")] = "test",
) -> Data:
    """Read FLAIR's own files. An image stays on disk until a batch needs it."""
    photos, folder = _photos(request.folder / _FILE), request.folder / _IMAGES
    labels = [photo.fine_grained_labels if fine else photo.labels for photo in photos]
    classes = {name: n for n, name in enumerate(sorted({x for own in labels for x in own}))}
    users = keys_of_ids([photo.user_id for photo in photos], "user_id", request.folder / _FILE)
    there = {path.stem for path in folder.glob("*.jpg")}

    def split(*partitions: str) -> Split:
        rows = [n for n, photo in enumerate(photos) if photo.partition in partitions]
        if absent := next(
            (photos[n].image_id for n in rows if photos[n].image_id not in there), None
        ):
            raise UsageError(f"{folder / absent}.jpg is missing. Download the images from {_HOME}.")
        targets = np.zeros((len(rows), len(classes)), np.float32)
        for target, row in zip(targets, rows, strict=True):
            target[[classes[name] for name in labels[row]]] = 1
        numbers = torch.tensor(rows, dtype=torch.int64)[:, None]
        return Split(numbers, torch.from_numpy(targets), users=users[rows])

    def decode(numbers: Tensor) -> Tensor:
        images = np.empty((len(numbers), 3, side, side), np.float32)
        for image, number in zip(images, numbers[:, 0].tolist(), strict=True):
            image[:] = pixels_of(folder / f"{photos[number].image_id}.jpg", image.shape, None, [])
        return torch.from_numpy(images).to(numbers.device) / 255

    train, test = split("train"), split(*(("test",) if test_split == "test" else ("val", "dev")))
    require_separate_users(train.users, test.users, "FLAIR's train", f"its {test_split} partition")
    return Data(train, test, len(classes), decode=decode, class_names=tuple(classes))


def _photos(path: Path) -> list[_Photo]:
    try:
        return TypeAdapter(list[_Photo]).validate_json(
            path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        )
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read ({error.strerror}). Download FLAIR into that folder with the "
            f"script at {_HOME}, or set data_root."
        ) from None
    except ValidationError as error:
        fault = error.errors()[0]
        where = ", ".join(map(str, fault["loc"])) or "its text"
        raise UsageError(
            f"{path} is damaged at {where}: {fault['msg']}. Download it again."
        ) from None
