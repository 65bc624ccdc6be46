"""ChaCha20 as a source of random integers: OpenSSL's on the CPU, and ours on any other device."""

import functools
from collections.abc import Callable

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor

from dpkfc.engine.batches import send
from dpkfc.engine.fusion import fused

_BLOCK_BYTES = 64
_ZEROS = memoryview(bytes(2**18))


class Keystream:
    """Reads random integers from the ChaCha20 stream of a key with a zero nonce.

    Each draw starts at a fresh block.
    """

    def __init__(self, key: bytes) -> None:
        self._key, self._block = key, 0

    def integers(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Draw `count` integers, uniform over all values of `dtype`, which is int32 or int64."""
        blocks = -(-count * dtype.itemsize // _BLOCK_BYTES)
        if device.type == "cpu":
            words = _host_blocks(self._key, self._advance(blocks), blocks)
        else:
            words = _blocks_on(device)(*self.next_blocks(blocks, device)).flatten()
        return words.view(dtype)[:count]

    def next_blocks(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Take `count` blocks as the arguments of `chacha20`, for a caller that fuses it."""
        first, text = self._advance(count), b"expand 32-byte k" + self._key + bytes(16)
        fixed = torch.frombuffer(bytearray(text), dtype=torch.int32)
        return send(fixed, device), torch.arange(first, first + count, device=device)

    def _advance(self, blocks: int) -> int:
        self._block += blocks
        return self._block - blocks


def _host_blocks(key: bytes, first: int, count: int) -> Tensor:
    cipher = Cipher(algorithms.ChaCha20(key, first.to_bytes(16, "little")), None).encryptor()
    stream = torch.empty(count * _BLOCK_BYTES, dtype=torch.uint8, device="cpu")
    buffer = stream.numpy().data
    for start in range(0, len(buffer), len(_ZEROS)):
        cipher.update_into(_ZEROS[: len(buffer) - start], buffer[start:])
    return stream.view(torch.int32)


def chacha20(fixed: Tensor, counters: Tensor) -> list[Tensor]:
    """Compute the 16 words of the blocks with these counters, by elementwise operations alone.

    They are the same words as OpenSSL's (RFC 8439, with a 64-bit counter).
    """
    start = [word.expand(counters.shape) for word in fixed.unbind()]
    start[12:14] = counters.int(), (counters >> 32).int()
    x = [*start]
    for slant in (0, 1) * 10:  # a round on the columns, then one on the diagonals
        for column in range(4):
            a, b, c, d = (4 * row + (column + slant * row) % 4 for row in range(4))
            for total, addend, mixed, bits in (
                (a, b, d, 16),
                (c, d, b, 12),
                (a, b, d, 8),
                (c, d, b, 7),
            ):
                x[total] = x[total] + x[addend]
                x[mixed] = _rotate(x[mixed] ^ x[total], bits)
    return [word + first for word, first in zip(x, start, strict=True)]


def trial_blocks() -> tuple[Tensor, Tensor]:
    """Make public arguments on which to check a compiled `chacha20`. The counter has a carry."""
    fixed, counters = Keystream(bytes(range(32))).next_blocks(4099, torch.device("cpu"))
    return fixed, counters + (2**32 - 2000)


@functools.cache
def _blocks_on(device: torch.device) -> Callable[..., Tensor]:
    return fused(lambda *blocks: torch.stack(chacha20(*blocks), 1), trial_blocks(), device)


def _rotate(words: Tensor, bits: int) -> Tensor:
    return (words << bits) | ((words >> (32 - bits)) & (2**bits - 1))
