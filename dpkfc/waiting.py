"""Show that long work is going on: a bar on a terminal, and elsewhere a line now and then."""

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator

from dpkfc.terminal import is_quiet, say

_PATIENCE, _PERIOD = 2.0, 30.0  # seconds of silence before a first word, and between lines


class TimeLeft:
    """Prints a line with the time left, whenever the work has been silent for long."""

    def __init__(self, what: str, total: int, done: int = 0) -> None:
        self._what, self._total, self._first = what, total, done
        self._began = self._spoke = time.monotonic()

    def reached(self, done: int) -> None:
        """Note that so much is done."""
        if (now := time.monotonic()) - self._spoke >= _PERIOD and done > self._first:
            left = (now - self._began) / (done - self._first) * (self._total - done)
            say(f"{self._what} {done}/{self._total}, {datetime.timedelta(0, round(left))} left")
            self._spoke = now


@contextlib.contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show work of a known size. It yields the function to tell of how much is done."""
    if is_quiet.get() or not sys.stdout.isatty():
        yield TimeLeft(what, total).reached
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(file=sys.stdout), transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """Say what is being done, if it takes long enough for anyone to wonder."""
    timer = threading.Timer(_PATIENCE, print, [f"{what} ..."], {"file": sys.stderr, "flush": True})
    if not is_quiet.get():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
