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
    """Give the commands that add an extra, and remove none."""
    return f'In the checkout, run `uv sync --inexact --extra {extra}` or `pip install ".[{extra}]"`'
