"""Key torch's own generators, from which dropout and augmentation draw.

Masks go by an example's place in the batch, which a further example shifts. So they have to be as
secret as the noise, where `manual_seed` keeps only 32 bits on a CPU.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from dpkfc.engine.devices import drawing_from, has_own_generator
from dpkfc.engine.numerics import seeded
from dpkfc.privacy.streams import Streams

_TWISTER = slice(3, 3 + 624)  # its words in a CPU generator's state, read as int64


@contextlib.contextmanager
def keyed(streams: Streams, purpose: str, step: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for one step, inside this block. Secure streams fill their state."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded(streams.seed(purpose, step), device))
        if streams.secure:
            bits = streams.keystream(purpose, step).integers(626, torch.int64, torch.device("cpu"))
            state = torch.get_rng_state()
            state.view(torch.int64)[_TWISTER] = bits[2:] & 0xFFFFFFFF
            torch.set_rng_state(state)
            if has_own_generator(device):  # Philox has a key and a counter, in steps of four
                generator = torch.Generator(device).manual_seed(int(bits[0]))
                generator.set_offset(int(bits[1]) % 2**60 * 4)
                stack.enter_context(drawing_from(generator, device))
            elif torch.backends.mkl.is_available():
                stack.enter_context(_masks_without_mkl())
        yield


@contextlib.contextmanager
def _masks_without_mkl() -> Iterator[None]:
    """Some builds draw each mask from an MKL stream of its own, which has a 31-bit seed."""

    def bernoulli(
        mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None
    ) -> Tensor:
        return mask.copy_(torch.rand(mask.shape, generator=generator, device=mask.device) < p)

    library = torch.library.Library("aten", "IMPL")
    library.impl("bernoulli_.float", bernoulli, "BackendSelect")
    try:
        yield
    finally:
        library._destroy()
