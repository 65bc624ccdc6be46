"""What the user sees. Names and messages are printed as text, never read as markup."""

import contextlib
import contextvars
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dpkfc.errors import RunsFailedError, UsageError

_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc")
is_quiet = contextvars.ContextVar("is_quiet", default=False)


def say(*lines: object) -> None:
    """Print what a run is doing, unless it was started `quietly`."""
    if not is_quiet.get():
        print(*lines, sep="\n", flush=True)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep a run inside this block from printing. Its warnings still show."""
    token = is_quiet.set(True)
    try:
        yield
    finally:
        is_quiet.reset(token)


def warn(message: object) -> None:
    """Print a warning to standard error."""
    print(f"warning: {message}", file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in plain columns. Nothing is cut or wrapped, so ids and paths can be copied."""
    cells = [[str(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Exit with a line, not a traceback, for whatever the user can mend."""

    shown: set[str] = set()

    def show(message: Any, *details: Any, **more: Any) -> None:
        if str(message) not in shown:  # the runs of one command repeat themselves
            shown.add(str(message))
            warn(message)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None
        except (UsageError, RunsFailedError) as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            raise SystemExit(2 if isinstance(error, UsageError) else 1) from None
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
                raise
            print(
                "error: the memory ran out. Lower physical_batch_size, or the width of the inputs "
                "(dataset.buckets, text.features, an image's size), or allow the job more memory.",
                file=sys.stderr,
            )
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            print("interrupted; the same command, without rerun=true, resumes", file=sys.stderr)
            raise SystemExit(130) from None
