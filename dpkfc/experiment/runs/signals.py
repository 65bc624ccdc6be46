"""Turn a request to stop into a flag, so that a run can save at the next step boundary."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

# SLURM sends USR2 before a time limit and on preemption, and TERM on a cancel or a requeue.
_NUMBERS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, x)]


class Interrupted(KeyboardInterrupt):
    """The run stopped on request, and is saved."""

    def __init__(self, signals: set[int]) -> None:
        super().__init__()
        self.signals = signals


@contextlib.contextmanager
def deferring_signals() -> Iterator[set[int]]:
    """Collect stop signals inside this block, and yield the set of those received so far.

    A second Ctrl-C stops at once.
    """
    received: set[int] = set()

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    with _handled_by(note):
        yield received


def restore_default_signals() -> None:
    """Undo `deferring_signals` in a process that was forked inside it."""
    for number in _NUMBERS:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, default)


def interrupted_by_signals() -> contextlib.AbstractContextManager[None]:
    """Make any stop signal inside this block act as Ctrl-C does."""
    return _handled_by(signal.default_int_handler)


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _NUMBERS:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
