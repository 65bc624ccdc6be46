"""Opacus's interface, on dpkfc's engine. docs/opacus.md lists every difference."""

from typing import Any

from dpkfc.extras import require
from dpkfc.integrations.opacus.engine import PrivacyEngine
from dpkfc.integrations.opacus.validator import ModuleValidator
from dpkfc.integrations.opacus.wrappers import BatchMemoryManager, wrap_data_loader

__all__ = ["BatchMemoryManager", "ModuleValidator", "PrivacyEngine", "wrap_data_loader"]


def __getattr__(name: str) -> Any:
    """Opacus's own schedulers, such as ExponentialNoise, work here as they are."""
    if not name.endswith(("Noise", "GradClip")):
        raise AttributeError(name)
    return getattr(require("opacus.schedulers", "opacus"), name)
