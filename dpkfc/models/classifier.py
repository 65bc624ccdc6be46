"""A backbone with a head of its own."""

from typing import TypeGuard

from torch import Tensor, nn

from dpkfc.engine.batches import Batch


class Classifier(nn.Module):
    """`backbone` takes a whole batch as its one argument. If it is frozen, its output is cached."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor | None = None, **tokens: Tensor) -> Tensor:
        batch: Batch = tokens if images is None else images
        return self.head(self.backbone(batch))

    def get_classifier(self) -> nn.Module:
        return self.head


def with_frozen_backbone(model: nn.Module) -> TypeGuard[Classifier]:
    return isinstance(model, Classifier) and not any(
        parameter.requires_grad for parameter in model.backbone.parameters()
    )
