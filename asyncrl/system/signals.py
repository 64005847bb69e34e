"""Turning signals into a request to stop or to save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asyncrl.core.errors import Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SAVE_SIGNAL = signal.SIGUSR1
RUN_SIGNALS = (*STOP_SIGNALS, SAVE_SIGNAL)


@contextmanager
def blocked_signals() -> Iterator[None]:
    """Block the run's signals. A process started in this block inherits the mask, so is safe until it has handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, RUN_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class StopRequest:
    """The first signal asks for a save and a stop. A second Ctrl-C forces the stop."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.forced = False
        self.save = False
        """A save was requested, without a stop."""
        self.finished = False
        """Set by the program itself, to end the run as a limit would."""
        self._should_raise: Callable[[], bool] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Install the handlers. Python delivers signals only to the main thread, so in any other this does nothing."""
        before = {}
        if threading.current_thread() is threading.main_thread():
            for number in RUN_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                    before[number] = signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def interrupting(self, only_if_forced: bool = False) -> Iterator[None]:
        """Make a signal raise immediately, for code that blocks the main loop."""
        if threading.current_thread() is threading.main_thread():
            self._should_raise = lambda: self.forced or not only_if_forced
        try:
            yield
        finally:
            self._should_raise = None

    def raise_if_signalled(self) -> None:
        if self.signal is not None:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else Stopped(self.signal)

    def _on_signal(self, number: int, _: Any) -> None:
        if number == SAVE_SIGNAL:
            self.save = True
            return
        self.forced |= self.signal is not None and number == signal.SIGINT
        self.signal = self.signal or number
        if self._should_raise and self._should_raise():
            self.raise_if_signalled()
