"""Synthetic examples for the self-check. They take only shapes and types from real ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dpkfc.engine.batches import Batch

CHECK_EXAMPLES = 3


def signature(batch: Batch) -> tuple[object, ...]:
    items = batch.items() if isinstance(batch, Mapping) else [("", batch)]
    return tuple((key, tensor.shape[1:], tensor.dtype) for key, tensor in items)


def synthetic_like(batch: Batch, seed: int) -> Batch:
    generator = torch.Generator().manual_seed(seed)

    def like(key: str, tensor: Tensor) -> Tensor:
        shape = (CHECK_EXAMPLES, *tensor.shape[1:])
        if "mask" in key:
            values = torch.ones(shape)
        elif key == "token_type_ids":
            values = torch.zeros(shape)
        elif tensor.is_floating_point():
            values = torch.rand(shape, generator=generator)
        else:
            # 0 and 1 are valid in any vocabulary or label set. Neighbours are made to differ.
            values = torch.randint(2, shape, generator=generator)
            values.view(CHECK_EXAMPLES, -1)[:, 0] = torch.arange(CHECK_EXAMPLES) % 2
        return values.to(tensor.device, tensor.dtype)

    if isinstance(batch, Mapping):
        return {key: like(key, tensor) for key, tensor in batch.items()}
    return like("", batch)
