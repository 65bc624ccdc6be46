"""Several processes as one, through torch.distributed. With one process, all of this is a no-op."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dpkfc.engine.batches import local_part
from dpkfc.engine.devices import moved
from dpkfc.errors import UsageError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    """Holds this process's place in a distributed run, and communicates with the others."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        """Read the default process group, or describe a single process if there is none."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    @property
    def leads(self) -> bool:
        """Whether this process is rank 0."""
        return self.rank == 0

    def shard(self, indices: Tensor) -> Tensor:
        """Take this rank's share of the indices, as a view."""
        return indices[self.rank :: self.size]

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.size > 1:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def gather(self, value: _T) -> list[_T]:
        """Collect every rank's value on all ranks, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, compute: Callable[[], _T], device: torch.device | None = None) -> _T:
        """Run `compute` on rank 0 alone. All ranks get its result, or its UsageError."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None]
        if self.leads:
            try:
                box[0] = tree_map_only(Tensor, Tensor.cpu, compute())
            except UsageError as error:
                box[0] = error
        dist.broadcast_object_list(box, src=0)
        if isinstance(box[0], UsageError):
            raise box[0]
        return box[0] if device is None else moved(box[0], device)

    def copy_leader(self, model: nn.Module) -> None:
        """Overwrite the model's parameters and buffers with those of rank 0, apart from shards."""
        if self.size > 1:
            for tensor in (
                *(x for x in model.parameters() if local_part(x) is x),
                *model.buffers(),
            ):
                values = tensor.detach().contiguous()
                dist.broadcast(values, src=0)
                tensor.detach().copy_(values)
