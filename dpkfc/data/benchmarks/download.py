"""Downloads that are checked, atomic, and safe when many jobs start at once."""

import contextlib
import csv
import http.client
import sys
import tarfile
import urllib.request
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.error import URLError

from filelock import FileLock
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from dpkfc.errors import UsageError
from dpkfc.files import write_atomically

_TIMEOUT_SECONDS = 30
_DAMAGE = (OSError, EOFError, ValueError, RecursionError, csv.Error, tarfile.TarError, zlib.error)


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


def _may_pass(error: BaseException) -> bool:
    """A download that never began has no network, or no such file."""
    return not (isinstance(error, URLError) and getattr(error, "code", 0) < 500)


@retry(
    stop=stop_after_attempt(3),
    wait=wait_exponential(0.5),
    retry=retry_if_exception(_may_pass),
    reraise=True,
)
def _get(url: str, is_intact: Callable[[bytes], bool]) -> bytes:
    print(f"downloading {url}", file=sys.stderr, flush=True)
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        content = response.read()
    with contextlib.suppress(*_DAMAGE):  # the check may have to unpack it or parse it
        if is_intact(content):
            return content
    raise OSError("wrong checksum")


def _fetch(target: Path, urls: Sequence[str], is_intact: Callable[[bytes], bool]) -> bytes:
    failures = []
    for url in urls:
        try:
            return _get(url, is_intact)
        except (OSError, http.client.HTTPException) as error:
            failures.append(str(getattr(error, "reason", error)))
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


@contextlib.contextmanager
def reading(path: Path, *further: type[Exception]) -> Iterator[None]:
    """Report the usual errors of unpacking and parsing, and `further` ones, as damage to a file."""
    try:
        yield
    except _DAMAGE + further as error:
        reason = f"KeyError: {error}" if isinstance(error, KeyError) else str(error)
        raise damaged(path, getattr(error, "strerror", None) or reason) from None
