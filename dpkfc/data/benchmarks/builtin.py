"""Data that comes with scikit-learn."""

import torch

from dpkfc.data.types import Data, DataRequest, Pixels, Split
from dpkfc.registry import datasets


@datasets.register("digits")
def digits(request: DataRequest) -> Data:
    """Load Alpaydin and Kaynak's 8 x 8 digits, with a fifth of the rows as the test set."""
    from sklearn.datasets import load_digits

    loaded = load_digits()
    rows = Split(
        torch.tensor(loaded.images, dtype=torch.uint8)[:, None], torch.tensor(loaded.target).long()
    )
    splits = rows.hold_out(0.2, request.split_seed, "test", by_position=True)
    return Data(*splits, classes=10, pixels=Pixels(top=16))


@datasets.register("photo_patches")
def photo_patches(request: DataRequest) -> Data:
    """Cut two photographs into 32 x 32 patches, labelled by photograph.

    They serve as a public set that needs no download.
    """
    from sklearn.datasets import load_sample_images

    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    patches = photos.unfold(1, 32, 16).unfold(2, 32, 16).flatten(1, 2)  # [2, n, 3, 32, 32]
    rows = Split(patches.flatten(0, 1), torch.arange(2).repeat_interleave(patches.shape[1]))
    splits = rows.hold_out(0.1, request.split_seed, "test", by_position=True)
    return Data(*splits, classes=2, pixels=Pixels())
