"""Random data of any size, to time training on."""

from typing import Annotated

import torch

from dpkfc.data.types import Data, DataRequest, Pixels, Split, Tokens
from dpkfc.registry import datasets, option

Size = Annotated[int, option("training examples", gt=0)]
_TEST_SIZE = 64


@datasets.register("random_images")
def random_images(
    request: DataRequest,
    *,
    size: Size = 60_000,
    channels: Annotated[int, option("of an image", gt=0)] = 1,
    side: Annotated[int, option("height and width", gt=1)] = 28,
) -> Data:
    """Make images of uniformly random pixels, with ten random labels."""
    generator = torch.Generator().manual_seed(request.split_seed)

    def split(count: int) -> Split:
        shape = (count, channels, side, side)
        images = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
        return Split(images, torch.randint(10, (count,), generator=generator))

    return Data(split(size), split(_TEST_SIZE), classes=10, pixels=Pixels())


@datasets.register("random_tokens")
def random_tokens(
    request: DataRequest,
    *,
    size: Size = 60_000,
    length: Annotated[int, option("tokens in a text", gt=2)] = 64,
    vocabulary: Annotated[int, option("distinct tokens", gt=1)] = 30_522,
    next_token: Annotated[bool, option("predict the next token, not one of two labels")] = False,
) -> Data:
    """Make texts of uniformly random tokens, with two random labels or next-token targets."""
    generator = torch.Generator().manual_seed(request.split_seed)

    def split(count: int) -> Split:
        ids = torch.randint(vocabulary, (count, length), generator=generator)
        targets = ids if next_token else torch.randint(2, (count,), generator=generator)
        return Split({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, targets)

    tokens = Tokens(vocabulary, next_token=next_token)
    return Data(split(size), split(_TEST_SIZE), vocabulary if next_token else 2, tokens=tokens)
