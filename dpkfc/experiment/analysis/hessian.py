"""The Hessian of the mean loss, seen through its products with vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dpkfc.engine.batches import (
    Batch,
    LossFn,
    count_examples,
    device_of,
    example_losses,
    trainable_parameters,
)
from dpkfc.engine.devices import in_float64
from dpkfc.engine.independence import evaluating


@dataclass(frozen=True)
class Hessian:
    """Multiplies vectors by the Hessian of the mean loss over `batches`, without forming it."""

    model: nn.Module
    loss_fn: LossFn
    batches: Sequence[tuple[Batch, Batch]]

    def random_signs(self, generator: torch.Generator) -> Tensor:
        """Draw a Rademacher vector with one entry for each trainable weight."""
        size = sum(p.numel() for p in trainable_parameters(self.model).values())
        signs = 2.0 * torch.randint(2, (size,), generator=generator) - 1
        return in_float64(signs.to(device_of(self.model)))

    def gradient(self) -> Tensor:
        """Compute the gradient of the mean loss, as one flat vector."""
        parameters = list(trainable_parameters(self.model).values())
        with evaluating(self.model):
            losses = (example_losses(self.model, self.loss_fn, *b).sum() for b in self.batches)
            total = sum(
                (in_float64(_flat_gradient(loss, parameters)) for loss in losses), torch.zeros(())
            )
        return total / sum(count_examples(*batch) for batch in self.batches)

    def times(self, vector: Tensor) -> Tensor:
        """Compute the Hessian-vector product with a flat vector."""
        parameters = list(trainable_parameters(self.model).values())
        total = torch.zeros_like(vector)
        # The fused attention kernels have no second derivative.
        with evaluating(self.model), sdpa_kernel(SDPBackend.MATH):
            for batch in self.batches:
                loss = example_losses(self.model, self.loss_fn, *batch).sum()
                gradient = _flat_gradient(loss, parameters, create_graph=True)
                total += in_float64(_flat_gradient(gradient @ vector.to(gradient), parameters))
        return total / sum(count_examples(*batch) for batch in self.batches)


def lanczos_quadrature(
    times: Callable[[Tensor], Tensor], start: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Estimate a symmetric operator's spectral density by Lanczos iteration from `start`.

    Returns the nodes, which approximate eigenvalues, and their weights, which sum to 1.
    """
    basis, diagonal, beside = [start / start.norm()], [], []
    while True:
        following = times(basis[-1])
        diagonal.append(following @ basis[-1])
        size, known = following.norm(), torch.stack(basis)
        for _ in range(2):  # once leaves rounding that comes back as false eigenvalues
            following = following - (known @ following) @ known
        if len(basis) == steps or not following.norm() > 1e-6 * size:
            break
        beside.append(following.norm())
        basis.append(following / beside[-1])
    lower = torch.stack(diagonal).diag() + start.new_tensor(beside).diag(-1)
    nodes, vectors = torch.linalg.eigh(lower)
    return nodes, vectors[0].square()


def _flat_gradient(
    value: Tensor, parameters: Sequence[Tensor], create_graph: bool = False
) -> Tensor:
    parts = torch.autograd.grad(
        value, parameters, create_graph=create_graph, materialize_grads=True
    )
    return torch.cat([part.flatten() for part in parts])
