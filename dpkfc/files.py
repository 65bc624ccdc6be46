"""Paths, and writes that either happen whole or not at all."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dpkfc.errors import UsageError


def expanded(path: str) -> Path:
    """Expand a leading ~. Unlike pathlib's method, it does not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextlib.contextmanager
def writing(path: Path, key: str = "output_root") -> Iterator[None]:
    """Turn a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror or error}. Free some space, or set {key} "
            "to a folder that you can write, and run the command again. Earlier files are intact."
        ) from error


@contextlib.contextmanager
def private_files(wanted: bool = True) -> Iterator[None]:
    """Make the files and folders that are created inside it readable by their owner alone."""
    with contextlib.ExitStack() as afterwards:
        if wanted:
            afterwards.callback(os.umask, os.umask(0o077))
        yield


def write_atomically(path: Path, content: bytes, keep_previous_as: Path | None = None) -> None:
    """Replace a file whole or not at all, and sync it to disk before returning.

    The caller must be the path's only writer.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if keep_previous_as and path.exists():
            path.replace(keep_previous_as)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str, key: str = "output_root") -> None:
    """Write text atomically. On failure, the message suggests changing the config key `key`."""
    with writing(path, key):
        write_atomically(path, text.encode())


def write_json(path: Path, value: Any, key: str = "output_root") -> None:
    """Write a value atomically as indented JSON, which allows no NaN or infinity."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n", key)


def read_versioned(path: Path, newest_version: int, schema: Any = Any) -> dict[str, Any]:
    """Read a JSON object of ours, and check its `format_version` and, with pydantic, its keys."""
    try:
        value = json.loads(path.read_bytes())
        require_known_version(path, int(value["format_version"]), newest_version)
        TypeAdapter(schema).validate_python(value)
    except NewerFormatError:
        raise
    except ValidationError as error:
        key, problem = error.errors()[0]["loc"][0], error.errors()[0]["msg"].lower()
        raise UsageError(f"{path} has a bad {key} ({problem}).") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is truncated or damaged"
        raise UsageError(f"{path} cannot be read ({reason}).") from None
    return dict(value)


class NewerFormatError(UsageError):
    """A newer version of dpkfc wrote this file. It is not damaged, and must not be replaced."""


def require_known_version(path: object, version: int, newest_version: int) -> None:
    """Raise a NewerFormatError if a file's format is newer than this code can read."""
    if version > newest_version:
        raise NewerFormatError(f"{path} has format version {version}. Upgrade dpkfc to read it.")
