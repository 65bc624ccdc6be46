"""Optional dependencies."""

import importlib
from typing import Any

from dpkfc.errors import UsageError


def require(module: str, extra: str) -> Any:
    """Import an optional module, or raise a UsageError that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise UsageError(
            f"this needs {error.name}, which is not installed. {how_to_install(extra)}."
        ) from None


def how_to_install(extra: str) -> str:
    """Say how to add an extra, without removing another or changing the build of torch."""
    return (
        f'In the checkout, repeat your pip install command with ".[{extra}]" in place of the dot. '
        f"If you use `uv run`, run `uv sync --inexact --extra {extra}`"
    )
