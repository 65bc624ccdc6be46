"""Downloads that are checked, atomic, and safe when many jobs start at once."""

import http.client
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.error import URLError

from filelock import FileLock

from dpkfc.errors import UsageError
from dpkfc.files import write_atomically

_TIMEOUT_SECONDS = 30
_PAUSES = (0, 0.5, 2)  # seconds before each try


def download(target: Path, urls: Sequence[str], is_intact: Callable[[bytes], bool]) -> None:
    """Fetch `target` from the first URL that serves it intact, unless another job just has."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.exists():
                write_atomically(target, _fetch(target, urls, is_intact))
    except OSError as error:
        raise UsageError(
            f"{target} is missing, and cannot be downloaded there ({error.strerror}). Put the file "
            "in that folder, or set data_root to one that you can write."
        ) from None


def _fetch(target: Path, urls: Sequence[str], is_intact: Callable[[bytes], bool]) -> bytes:
    failures = []
    for url in urls:
        for pause in _PAUSES:
            time.sleep(pause)
            print(f"downloading {url}{' again' * bool(pause)}", file=sys.stderr, flush=True)
            try:
                with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                    content: bytes = response.read()
            except (OSError, http.client.HTTPException) as error:
                failures.append(str(getattr(error, "reason", error)))
                if isinstance(error, URLError) and getattr(error, "code", 0) < 500:
                    break  # it never began: there is no network, or no such file
                continue
            if is_intact(content):
                return content
            failures.append("wrong checksum")
    raise UsageError(
        f"{target} is missing, and its download failed ({'; '.join(dict.fromkeys(failures))}). "
        f"Fetch {urls[0]} into that folder, or set data_root to where the data is."
    )


def damaged(path: Path, reason: str) -> UsageError:
    """Make the error for a data file that cannot be read."""
    return UsageError(
        f"{path} cannot be read: {reason}. Delete it to download it again, or set data_root to a "
        "good copy."
    )
