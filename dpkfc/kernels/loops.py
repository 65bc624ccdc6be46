"""The kernels as functions of tensors. A result of None means that torch should do the work.

A small job is left to torch, since it would not repay the compiler's fifth of a second.
"""

import functools

import torch
from torch import Tensor

from dpkfc.kernels.compiler import compiled

Axes = tuple[tuple[int, int], ...]  # a size and a stride for each axis of a strided view
# For one example, so that the engine's self-check takes the same path as a whole batch.
_LEAST_GRAM_PRODUCTS, _LEAST_PATCH_PRODUCTS = 16_000, 100_000
_LEAST_DRAWS = 2**16


def gram_sums(d: Tensor, a: Tensor) -> tuple[Tensor, Tensor] | None:
    """Compute |sum_t d_t a_t'|^2, [B], and sum_t |d_t| |a_t|, [B, G], in float64.

    The rows d and a are [B, G, T, width].
    """
    examples, groups, positions, outputs = d.shape
    is_worthwhile = positions**2 * (outputs + a.shape[3]) >= _LEAST_GRAM_PRODUCTS
    # Each example takes one thread. The self-check's three must come here on any machine.
    is_parallel = examples == 3 or 2 * examples * groups >= torch.get_num_threads()
    if not (is_worthwhile and is_parallel and _are_plain(d, a) and d.shape[:3] == a.shape[:3]):
        return None
    if not (kernel := compiled("gram_sums")):
        return None
    sums = d.new_empty(examples, groups, 2, dtype=torch.float64)
    kernel(d.contiguous(), a.contiguous(), sums, examples * groups, positions, outputs, a.shape[3])
    return sums[..., 0].sum(1), sums[..., 1]


def takes_patches(d: Tensor, images: Tensor, inputs: int) -> bool:
    """Tell whether `patch_products` should run, for d [B, T, O] and patches of this width."""
    _, positions, outputs = d.shape
    is_worthwhile = positions * outputs * inputs >= _LEAST_PATCH_PRODUCTS
    is_suited = is_worthwhile and outputs % 16 == 0 and _are_plain(d, images)
    return is_suited and compiled("patch_products") is not None


def patch_products(d: Tensor, images: Tensor, places: Axes, taps: Axes) -> Tensor:
    """Compute sum_t d_t patch_t' for each example, [B, O, I], from d [B, T, O].

    An example's patches [T, I] are the view of its contiguous image that has these axes.
    """
    (examples, positions, outputs), size = d.shape, images.shape[1:].numel()
    starts, steps, kernel = _offsets(places), _offsets(taps), compiled("patch_products")
    inputs = len(steps)
    assert kernel is not None
    assert takes_patches(d, images, inputs)
    if (examples, positions) != (len(images), len(starts)) or _last(places + taps) >= size:
        raise IndexError("the patches do not lie inside their images")
    results, sizes = d.new_empty(examples, outputs, inputs), (*d.shape, inputs, size)
    kernel(d.contiguous(), images.contiguous(), starts, steps, results, *sizes)
    return results


def box_muller(bits: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Turn an even number of random integers into standard normal values, in their own memory."""
    is_suited = bits.is_cpu and bits.is_contiguous() and len(bits) >= _LEAST_DRAWS
    if not (is_suited and (kernel := compiled("box_muller"))):
        return None
    kernel(bits, len(bits) // 2, 8 * bits.itemsize)
    return bits.view(dtype)


def add_noise(sums: Tensor, noise: Tensor, scale: float) -> None:
    """Add scale x noise to a flat tensor. Float64 noise is added in float64, and rounded once."""
    is_suited = _are_plain(sums) and _are_plain(noise, dtype=torch.float64)
    is_long = len(noise) == len(sums) >= _LEAST_DRAWS and sums.stride() == noise.stride() == (1,)
    if is_suited and is_long and (kernel := compiled("add_rounded")):
        kernel(sums, noise, float(scale), len(sums))
    else:  # torch does the same, through two copies
        sums.add_(noise, alpha=scale)


def _are_plain(*tensors: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether their memory holds their values. Autograd has zero tensors that own no memory."""
    return all(
        type(x) is Tensor and x.is_cpu and x.dtype == dtype and x.data_ptr() and not x.is_neg()
        for x in tensors
    )


@functools.lru_cache(maxsize=256)
def _offsets(axes: Axes) -> Tensor:
    sizes, strides = zip(*axes, strict=True)
    view = torch.arange(_last(axes) + 1, device="cpu").as_strided(sizes, strides)
    return view.contiguous().view(-1)


def _last(axes: Axes) -> int:
    return sum((size - 1) * stride for size, stride in axes)
