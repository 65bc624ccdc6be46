"""MNIST, QMNIST and Fashion-MNIST, from their publishers' IDX files."""

import gzip
import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dpkfc.data.benchmarks.download import damaged, download, reading
from dpkfc.data.types import Data, DataRequest, Pixels, Split
from dpkfc.registry import datasets

_CLASSES = 10


@dataclass(frozen=True)
class Publisher:
    """Lists where a data set's IDX files can be downloaded, and their checksums."""

    mirrors: Sequence[str]
    sha256: Mapping[str, str]  # of the unpacked bytes, since mirrors recompress


MNIST = Publisher(
    ["https://ossci-datasets.s3.amazonaws.com/mnist/", "http://yann.lecun.com/exdb/mnist/"],
    {
        "t10k-images": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "t10k-labels": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        "train-images": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "train-labels": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    },
)
QMNIST = Publisher(
    ["https://raw.githubusercontent.com/facebookresearch/qmnist/master/"],
    {
        "qmnist-train-labels": "bb1b6e1ec7b04fd5696f1ed50b5f58f8ef195118edd5c93c81783df9740b8ac5",
        "qmnist-test-labels": "92d0ccb8c25f9c6534270fb4be7e1d24a1c6d315edfc8a638bfbd31c70f362dd",
    },
)
FASHION_MNIST = Publisher(
    ["http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"],
    {
        "t10k-images": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "t10k-labels": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        "train-images": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "train-labels": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    },
)


@datasets.register("mnist")
def mnist(request: DataRequest) -> Data:
    """Load MNIST, normalised by the customary, published mean and deviation."""
    return load(request.folder, MNIST, Pixels(mean=0.1307, deviation=0.3081))


@datasets.register("qmnist")
def qmnist(request: DataRequest) -> Data:
    """Load MNIST with the writer of each digit as its user, from QMNIST's extended labels."""
    data = mnist(replace(request, folder=request.folder.with_name("mnist")))

    def by_writer(split: Split, name: str) -> Split:
        path = _find(request.folder, f"qmnist-{name}-labels-idx2-int", QMNIST)
        columns = _read(path, 2, ">i4")[: len(split)]  # its test set goes on past MNIST's
        if columns.shape[1] != 8 or not torch.equal(columns[:, 0].long(), split.targets):
            raise damaged(path, "its digits are not MNIST's")
        return replace(split, users=columns[:, 2].numpy().astype(np.uint64))

    return replace(data, train=by_writer(data.train, "train"), test=by_writer(data.test, "test"))


@datasets.register("fashion_mnist")
def fashion_mnist(request: DataRequest) -> Data:
    """Load Fashion-MNIST, and download it if it is missing."""
    return load(request.folder, FASHION_MNIST, Pixels())


def load(folder: Path, publisher: Publisher, pixels: Pixels) -> Data:
    """Read the four IDX files in a folder, and download those that are missing."""

    def split(prefix: str) -> Split:
        images = _read(_find(folder, f"{prefix}-images-idx3-ubyte", publisher), dims=3)
        labels = _read(path := _find(folder, f"{prefix}-labels-idx1-ubyte", publisher), dims=1)
        if len(images) != len(labels):
            raise damaged(path, f"it has {len(labels)} labels for {len(images)} images")
        if labels.max() >= _CLASSES:
            raise damaged(path, f"it has labels above {_CLASSES - 1}")
        return Split(images[:, None], labels.long())

    return Data(split("train"), split("t10k"), _CLASSES, pixels)


def _find(folder: Path, name: str, publisher: Publisher) -> Path:
    # Some unpacking tools name the file as its gzip header does, with a dot before "idx".
    for spelling in (f"{name}.gz", name, name.replace("-idx", ".idx")):
        if (folder / spelling).is_file():
            return folder / spelling
    path, checksum = folder / f"{name}.gz", publisher.sha256[name.partition("-idx")[0]]
    urls = [mirror + path.name for mirror in publisher.mirrors]
    download(path, urls, lambda content: hashlib.sha256(_unpack(content)).hexdigest() == checksum)
    return path


def _unpack(content: bytes) -> bytes:
    """By content, not by name: browsers unpack downloads and keep the .gz."""
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def _read(path: Path, dims: int, kind: str = "u1") -> Tensor:
    with reading(path):
        content = _unpack(path.read_bytes())
    header, dtype = 4 + 4 * dims, np.dtype(kind)
    code, what = (8, "bytes") if kind == "u1" else (12, "integers")
    if len(content) <= header or content[:4] != bytes([0, 0, code, dims]):
        raise damaged(path, f"it is no IDX file of {dims}-dimensional {what}")
    shape = struct.unpack(f">{dims}I", content[4:header])
    if len(content) != header + math.prod(shape) * dtype.itemsize:
        raise damaged(path, f"its length does not match its shape {shape}")
    values = np.frombuffer(content, dtype, offset=header).astype(dtype.newbyteorder("="))
    return torch.from_numpy(values).view(shape)
