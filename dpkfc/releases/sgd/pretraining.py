"""Contrastive pre-training on synthetic images, which reads no data and so costs no privacy.

After Baradad et al., "Learning to See by Looking at Noise", and DP-RandP (arXiv 2306.06076).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.engine.batches import device_of, trainable_parameters
from dpkfc.engine.numerics import seeded
from dpkfc.precondition.probes import PinkNoise
from dpkfc.training.augment import Augment

_IMAGES, _LR, _TEMPERATURE = 128, 1e-3, 0.2


def pretrain(
    model: nn.Module,
    head: nn.Module,
    shape: Sequence[int],
    scale: Callable[[Tensor], Tensor],
    steps: int,
    seed: int,
) -> list[float]:
    """Train the layers before `head` to match two views of a synthetic image; return the losses.

    `scale` takes pixels in [0, 1] to the model's input.
    """
    device, features, losses = device_of(model), [], []
    optimizer = torch.optim.Adam(trainable_parameters(model).values(), _LR)
    move = Augment(shift=min(shape[1:]) // 7)
    generator = torch.Generator().manual_seed(seed)
    partners = torch.arange(2 * _IMAGES).roll(_IMAGES)
    with (
        seeded(seed, device),
        head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])),
    ):
        for _ in range(steps):
            images = _shapes(shape, generator).to(device).repeat(2, 1, 1, 1)
            contrast = 0.6 + 0.4 * torch.rand(len(images), 1, 1, 1, device=device)
            model(scale(move(images) * contrast))
            vectors = functional.normalize(features.pop().flatten(1))
            likeness = (vectors @ vectors.T / _TEMPERATURE).fill_diagonal_(-torch.inf)
            loss = functional.cross_entropy(likeness, partners.to(device))
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    return torch.stack(losses).tolist()


def _shapes(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Smooth noise cut at a random level, which gives edges, and filled with rougher noise."""
    outline, texture = (
        next(PinkNoise(size, alpha, deviation=1).draw(_IMAGES, generator))[0]
        for size, alpha in (((1, *shape[1:]), 2.0), (shape, 1.0))
    )
    assert isinstance(outline, Tensor)
    assert isinstance(texture, Tensor)
    level = torch.rand(_IMAGES, 1, 1, 1, generator=generator)
    return (torch.sigmoid(8 * (outline - level)) * (0.7 + 0.2 * texture)).clamp(0, 1)
