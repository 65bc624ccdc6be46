"""What sites and their coordinator send: a line of JSON, and then numbers. It is never code."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

VERSION = 1
_BLOCK = 64  # numbers that share one scale


class Letter(NamedTuple):
    """Holds one message: its kind, its plain values, and its packed numbers."""

    kind: str
    values: dict[str, Any] = {}  # noqa: RUF012
    numbers: bytes = b""

    def encoded(self) -> bytes:
        """Write the bytes that are sent."""
        return json.dumps([VERSION, self.kind, self.values]).encode() + b"\n" + self.numbers

    @classmethod
    def decoded(cls, content: bytes) -> "Letter":
        """Read what has arrived. Whatever cannot be read is of the kind "unreadable"."""
        head, _, numbers = content.partition(b"\n")
        try:
            version, kind, values = json.loads(head)
        except (ValueError, TypeError, RecursionError):
            return cls("unreadable")
        is_known = version == VERSION and isinstance(kind, str) and isinstance(values, dict)
        return cls(kind, values, numbers) if is_known else cls("unreadable")


def packed(tensors: Iterable[Tensor], bits: int) -> bytes:
    """Write tensors end to end. Below 32 bits, each number is rounded on its block's own scale."""
    flat = torch.cat([x.detach().flatten().float().cpu() for x in tensors])
    if bits == 32:
        return flat.numpy().astype("<f4").tobytes()
    top, blocks = (
        2 ** (bits - 1) - 1,
        functional.pad(flat, (0, -len(flat) % _BLOCK)).view(-1, _BLOCK),
    )
    scales = blocks.abs().amax(1, keepdim=True) / top
    levels = ((blocks / scales).nan_to_num(0).round() + top).numpy().astype("<u2").ravel()
    if bits == 4:
        levels = levels[::2] << 4 | levels[1::2]
    return scales.numpy().astype("<f4").tobytes() + levels.astype(_level_type(bits)).tobytes()


def unpacked(numbers: bytes, like: Sequence[Tensor], bits: int) -> list[Tensor] | None:
    """Read tensors of these shapes, or return None if the numbers do not fit or are not finite."""
    widths = [x.numel() for x in like]
    count, blocks = sum(widths), -(-sum(widths) // _BLOCK)
    if len(numbers) != (4 * count if bits == 32 else blocks * (4 + _BLOCK * bits // 8)):
        return None
    values = np.frombuffer(numbers, "<f4", count if bits == 32 else blocks)
    if bits < 32:
        levels = np.frombuffer(numbers, _level_type(bits), offset=4 * blocks)
        if bits == 4:
            levels = np.stack([levels >> 4, levels & 15], 1)
        values = (levels.reshape(blocks, -1) - (2.0 ** (bits - 1) - 1)) * values[:, None]
    flat = torch.from_numpy(values.ravel()[:count].astype(np.float32))
    if not flat.isfinite().all():
        return None
    return [x.view(p.shape).to(p) for x, p in zip(flat.split(widths), like, strict=True)]


def _level_type(bits: int) -> str:
    return "<u2" if bits == 16 else "u1"
