"""Differentially private deep learning with data-free Kronecker preconditioning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpkfc.engine.rules.table import register_rule
    from dpkfc.errors import UnsupportedModelError, UsageError
    from dpkfc.models.trainable import set_trainable
    from dpkfc.precondition.adadps import AdaDps
    from dpkfc.precondition.kfac import Kfac
    from dpkfc.precondition.private import PrivateKfac
    from dpkfc.precondition.probes import PinkNoise, PublicData, RandomTokens, WhiteNoise
    from dpkfc.privacy.mechanisms import Bisr, Individual, Plrv, Shuffle, Tree
    from dpkfc.training.api import clipped_sum, make_private
    from dpkfc.training.augment import Augment
    from dpkfc.training.optimizers import AdamBC, DiSK

__all__ = [
    "AdaDps",
    "AdamBC",
    "Augment",
    "Bisr",
    "DiSK",
    "Individual",
    "Kfac",
    "PinkNoise",
    "Plrv",
    "PrivateKfac",
    "PublicData",
    "RandomTokens",
    "Shuffle",
    "Tree",
    "UnsupportedModelError",
    "UsageError",
    "WhiteNoise",
    "clipped_sum",
    "make_private",
    "register_rule",
    "set_trainable",
]

# Imported on first use, so that `dpkfc --help` and reports do not wait for torch.
_HOMES = {
    "errors": ("UnsupportedModelError", "UsageError"),
    "engine.rules.table": ("register_rule",),
    "models.trainable": ("set_trainable",),
    "precondition.adadps": ("AdaDps",),
    "precondition.kfac": ("Kfac",),
    "precondition.probes": ("PinkNoise", "PublicData", "RandomTokens", "WhiteNoise"),
    "precondition.private": ("PrivateKfac",),
    "privacy.mechanisms": ("Bisr", "Individual", "Plrv", "Shuffle", "Tree"),
    "training.augment": ("Augment",),
    "training.optimizers": ("AdamBC", "DiSK"),
    "training.api": ("clipped_sum", "make_private"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"dpkfc.{module}"), name)
    raise AttributeError(f"module 'dpkfc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
