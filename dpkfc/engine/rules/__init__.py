"""How each torch operation adds to its parameters' gradients; one file a family of layers.

Rules attach to operations such as `F.linear`, not to modules, so they hold for subclasses, keyword
calls and weights that are read outside their module. Importing a file registers its rules.
"""

from dpkfc.engine.rules import (
    attention,
    broadcast,
    convolution,
    embedding,
    linear,
    normalization,
    recurrent,
)

__all__ = [
    "attention",
    "broadcast",
    "convolution",
    "embedding",
    "linear",
    "normalization",
    "recurrent",
]
