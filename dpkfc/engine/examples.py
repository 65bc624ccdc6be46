"""Synthetic examples for the self-check. They take only shapes and types from real ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from dpkfc.engine.batches import IGNORED, Batch, batch_like, items_of

CHECK_EXAMPLES = 3
# Unlike in scale, offset and length, and in no order. Otherwise a maximum over the batch, or a sort
# by length, would look like no mixing at all.
_SCALES, _OFFSETS, _LENGTHS = (1.0, 0.3, 2.5), (0.0, 0.4, -1.0), (0.7, 1.0, 0.4)


def signature(batch: Batch) -> tuple[object, ...]:
    """Describe a batch by its keys, shapes and types, without its size or values."""
    return tuple((key, tensor.shape[1:], tensor.dtype) for key, tensor in items_of(batch))


def synthetic_like(
    inputs: Batch, targets: Batch, varied: bool, ignores: bool = False
) -> tuple[Batch, Batch]:
    """Make three synthetic examples with the shapes and types of these inputs and targets.

    Unless `varied`, they keep to values that any model takes: [0, 1], and no padding. With
    `ignores`, the targets at padded positions are `IGNORED`.
    """
    generator = torch.Generator().manual_seed(0)
    has_sequences = any(x.ndim > 1 for _, x in items_of(inputs))

    def plain(like: Tensor) -> Tensor:
        shape = (CHECK_EXAMPLES, *like.shape[1:])
        if like.is_floating_point() or like.is_complex():
            return torch.rand(shape, generator=generator)
        # 0 and 1 are valid in any vocabulary or label set. Neighbours are made to differ.
        values = torch.randint(2, shape, generator=generator)
        values.view(CHECK_EXAMPLES, -1)[:, 0] = torch.arange(CHECK_EXAMPLES) % 2
        return values

    def present(like: Tensor) -> Tensor:
        """False at padded positions."""
        if like.ndim < 2 or not varied:
            return torch.ones(CHECK_EXAMPLES, *like.shape[1:], dtype=torch.bool)
        kept = torch.arange(like.shape[-1]) < (_each(_LENGTHS, like) * like.shape[-1]).ceil()
        return kept.expand(CHECK_EXAMPLES, *like.shape[1:])

    def an_input(key: str, like: Tensor) -> Tensor:
        if "mask" in key:  # torch's padding masks are true where Hugging Face's are false
            return ~present(like) if "padding" in key else present(like)
        if key == "token_type_ids":
            return 0 * plain(like)
        if not (varied or like.is_floating_point()) and like.ndim == 1 and has_sequences:
            return torch.ones(CHECK_EXAMPLES)  # it may hold lengths, of which none can be 0
        if varied and like.is_floating_point():
            return plain(like) * _each(_SCALES, like) + _each(_OFFSETS, like)
        return plain(like)

    def a_target(key: str, like: Tensor) -> Tensor:
        if "mask" in key:
            return an_input(key, like)
        if varied and like.is_floating_point():
            return plain(like) * _each(_LENGTHS, like)
        if ignores and like.dtype == torch.int64:
            return plain(like).where(present(like), IGNORED)
        return plain(like)

    return _fill(an_input, inputs), _fill(a_target, targets)


def _each(values: tuple[float, ...], like: Tensor) -> Tensor:
    return torch.tensor(values).view(-1, *[1] * (like.ndim - 1))


def _fill(make: Callable[[str, Tensor], Tensor], batch: Batch) -> Batch:
    return batch_like(batch, [make(key, x).to(x).contiguous() for key, x in items_of(batch)])
