"""Read the nodes of autograd's graph."""

import re
from typing import Any

import torch


def kind_of(node: Any) -> str:
    """Name a node's operation, such as Mul."""
    return re.sub(r"Backward\d*$", "", node.name())


def shape_of(node: Any, output: int = 0) -> torch.Size:
    """Give the shape of one of its results."""
    return torch.Size(node._input_metadata[output].shape)
