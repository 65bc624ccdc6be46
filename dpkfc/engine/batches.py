"""A batch is a tensor, or a dict or a tuple of tensors, batch first."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from dpkfc.engine.checkpointing import without_reentrancy
from dpkfc.errors import UsageError

Batch: TypeAlias = Tensor | Mapping[str, Tensor] | tuple[Tensor, ...] | list[Tensor]
IGNORED = -100  # a target that has no loss
Fetch: TypeAlias = Callable[[Tensor], tuple[Batch, Batch]]  # indices -> (inputs, targets)
LossFn: TypeAlias = Callable[[Any, Any], Tensor]
# For a sharded model, the whole parameters that its layers use. They hold values only meanwhile.
GATHERED: WeakKeyDictionary[nn.Module, dict[str, nn.Parameter]] = WeakKeyDictionary()


def items_of(batch: Batch) -> list[tuple[str, Tensor]]:
    """List a batch's tensors by their keys. Only those of a dict have any."""
    if isinstance(batch, Mapping):
        return [*batch.items()]
    return [("", tensor) for tensor in (batch if isinstance(batch, tuple | list) else [batch])]


def batch_like(batch: Batch, tensors: Sequence[Tensor]) -> Batch:
    """Put other tensors in the places of a batch's own."""
    if isinstance(batch, Mapping):
        return dict(zip(batch, tensors, strict=True))
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", tuple)(tensors)  # a named tuple keeps its names
    return tensors[0]


def tensors_of(*batches: Batch) -> list[Tensor]:
    """List the tensors of these batches, and raise unless each has a batch axis."""
    found = [tensor for batch in batches for _, tensor in items_of(batch)]
    for tensor in found:
        if not isinstance(tensor, Tensor) or tensor.ndim == 0:
            raise UsageError(
                "inputs and targets must be tensors or dicts of tensors, or tuples of them, "
                "batch first; got "
                f"{'a scalar' if isinstance(tensor, Tensor) else type(tensor).__name__}"
            )
    return found


def count_examples(*batches: Batch) -> int:
    """Count the examples, and raise unless all tensors have that many rows."""
    sizes = {len(tensor) for tensor in tensors_of(*batches)}
    if len(sizes) != 1:
        raise UsageError(
            f"inputs and targets need one row an example, but have {sorted(sizes)} rows"
        )
    return sizes.pop()


def map_batch(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    """Apply a function to each tensor of a batch."""
    return batch_like(batch, [function(tensor) for _, tensor in items_of(batch)])


def take(batch: Batch, rows: slice | Tensor | list[int]) -> Batch:
    """Select some rows of a batch."""
    return map_batch(lambda tensor: tensor[rows], batch)


def joined(batches: Sequence[Any]) -> Batch:
    """Concatenate batches along the batch axis."""
    if isinstance(batches[0], Mapping):
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    return torch.cat(list(batches))


def pinned(tensor: Tensor) -> Tensor:
    """Put a tensor into host memory from which a GPU can copy it by itself."""
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()  # an expanded one


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without making the host wait for the device."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return pinned(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Move a batch to a device.

    Autograd cannot use a tensor that was made in inference mode, so that is copied.
    """
    return map_batch(lambda x: send(x.clone() if x.is_inference() else x, device), batch)


def even_slices(count: int, limit: int) -> list[slice]:
    """Cut `count` rows into the fewest slices of at most `limit`, as equal as can be."""
    parts = -(-count // limit)
    return [slice(i * count // parts, (i + 1) * count // parts) for i in range(parts)]


def forward(model: Callable[..., Any], inputs: Batch) -> Any:
    """Call the model on a batch. A dict gives keyword arguments, and a tuple positional ones."""
    with without_reentrancy():
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def example_losses(
    model: Callable[..., Any], loss_fn: LossFn, inputs: Batch, targets: Batch
) -> Tensor:
    """Run the model and the loss, and raise unless that gives one loss an example."""
    of_model, count = getattr(loss_fn, "of_model", None), count_examples(inputs)  # a faster way
    losses = (
        of_model(model, inputs, targets) if of_model else loss_fn(forward(model, inputs), targets)
    )
    if not isinstance(losses, Tensor) or losses.shape != (count,):
        got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses)
        raise UsageError(
            f"loss_fn must return one loss an example, of shape ({count},), but returned {got}. "
            "Use reduction='none', and average over positions within each example."
        )
    return losses


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that require a gradient. Tied ones appear under their first name."""
    gathered = GATHERED.get(model, {})
    return {name: gathered.get(name, p) for name, p in model.named_parameters() if p.requires_grad}


def is_sharded(model: nn.Module) -> bool:
    """Tell whether FSDP2 has spread any of a model's parameters over the ranks."""
    return any(hasattr(layer, "set_reshard_after_forward") for layer in model.modules())


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a distributed tensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or else of its first buffer."""
    return next(itertools.chain(model.parameters(), model.buffers())).device


def logits_of(outputs: Any) -> Tensor:
    """Unwrap the output of a Hugging Face model. Any other is returned as it is."""
    return getattr(outputs, "logits", outputs)


def fetched(fetch: Fetch, rows: Tensor, limit: int) -> Iterator[tuple[Batch, Batch]]:
    """Load some rows in physical batches of at most `limit`."""
    return (fetch(rows[part]) for part in even_slices(len(rows), limit))
