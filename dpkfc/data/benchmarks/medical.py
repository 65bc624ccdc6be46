"""The images and volumes of MedMNIST v2 (Yang et al., 2023), in each published size."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
import yaml

from dpkfc.data.benchmarks.download import download, reading
from dpkfc.data.images.arrays import DAMAGE
from dpkfc.data.types import Data, DataRequest, Pixels, Split
from dpkfc.errors import UsageError
from dpkfc.registry import datasets, option

SETS = yaml.safe_load(Path(__file__).with_name("medmnist.yaml").read_bytes())
URL = "https://zenodo.org/records/10519652/files/{}.npz?download=1"
MIXED = ("pathmnist", "bloodmnist", "dermamnist", "octmnist", "tissuemnist", "organamnist")


def load(
    name: str,
    request: DataRequest,
    *,
    size: Annotated[Literal[28, 64, 128, 224], option("of each side; volumes have 28 or 64")] = 28,
) -> Data:
    """Read one MedMNIST set, and download it if it is missing."""
    info, ending = SETS[name], f"_{size}" * (size != 28)
    if not (md5 := info.get(f"md5{ending}")):
        raise UsageError(f"{name} is not published at dataset.size={size}. Choose 28 or 64.")
    file = f"{name}{ending}.npz"
    places = [request.folder.with_name(folder) / file for folder in (name, "medmnist")]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        path = places[0]
        download(path, [URL.format(path.stem)], lambda x: hashlib.md5(x).hexdigest() == md5)
    with reading(path, KeyError, TypeError, *DAMAGE), np.load(path, allow_pickle=False) as arrays:
        train, validation, test = (_split(arrays, x, name) for x in ("train", "val", "test"))
    names = tuple(info["labels"])
    return Data(train, test, len(names), Pixels(), validation=validation, class_names=names)


for _name in SETS:
    datasets.register(_name)(partial(load, _name))


@datasets.register("medmnist_mix")
def medmnist_mix(request: DataRequest) -> Data:
    """Join six MedMNIST sets in grey. Each keeps labels of its own, which makes 47 classes."""
    parts = {name: load(name, request) for name in MIXED}
    names = tuple(
        f"{name}: {label}" for name, data in parts.items() for label in data.class_names or ()
    )

    def joined(split: str) -> Split:
        images, labels, offset = [], [], 0
        for data in parts.values():
            rows = data.splits[split]
            assert isinstance(rows.inputs, torch.Tensor)
            images.append(rows.inputs.float().mean(1, keepdim=True).round().to(torch.uint8))
            labels.append(rows.targets + offset)
            offset += data.classes
        return Split(torch.cat(images), torch.cat(labels))

    train, validation, test = map(joined, ("train", "validation", "test"))
    return Data(train, test, len(names), Pixels(), validation=validation, class_names=names)


def _split(arrays: np.lib.npyio.NpzFile, part: str, name: str) -> Split:
    images, labels = arrays[f"{part}_images"], arrays[f"{part}_labels"]
    if images.dtype != np.uint8 or images.ndim not in (3, 4) or len(labels) != len(images):
        raise ValueError(f"its {part} images and labels do not match")
    stored = torch.from_numpy(images)
    is_grey = stored.ndim == 3 or name.endswith("3d")
    channels_first = stored[:, None] if is_grey else stored.movedim(3, 1).contiguous()
    targets = torch.from_numpy(labels).reshape(len(labels), -1)
    return Split(channels_first, targets.float() if targets.shape[1] > 1 else targets[:, 0].long())
