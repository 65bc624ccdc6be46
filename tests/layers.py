"""Small models for tests."""

import torch
from torch import nn

from dpkfc.engine.batches import forward


class Custom(nn.Module):
    """`function(self, x)` over the given layers and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def random_targets(model, inputs):
    with torch.no_grad():
        return torch.randn_like(forward(model, inputs))


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 16, 3),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(64, 3),
    )


def small_images(count):
    return torch.randn(count, 1, 8, 8), torch.randint(3, (count,))
