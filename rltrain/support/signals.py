"""What the signals that ask a process to stop do, so that no work is lost and all is closed.

Outside training, a signal raises an exception (`raising_signals`), so that every environment gets
its close().

In training, a signal only sets a flag (`StopRequest`), which the loop reads between steps so that
it can save first. A simulator that hangs never lets it do that, so a thread watches (`Watchdog`).
After some seconds the thread raises `GaveUp` inside the simulator. If the simulator does not let
that out either, the thread saves the run itself and ends the process.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from rltrain.support.errors import Stopped

STOPPING = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP]
NOTICE_SECONDS = 1.0  # A stop that takes longer than this is announced.
PATIENCE_SECONDS = 5.0  # The simulator then has this long to finish its step.
RETRY_SECONDS = 2.0  # The simulator has this long to let each `GaveUp` out.
TRIES = 2  # After this many `GaveUp`s in vain, the watchdog saves the run itself.


class GaveUp(BaseException):
    """The simulator did not answer in time. Like an interrupt, this passes `except Exception`."""


class StopRequest:
    """Turns the signals into a flag while it is entered. Calling it tells whether one has come."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.is_overdue = False  # whether the watchdog has lost its patience
        self.was_interrupted = False
        self.previous: dict[int, Any] = {}  # the handlers that were replaced

    def __call__(self) -> bool:
        return self.signal is not None

    def __enter__(self) -> Self:
        if _is_main_thread():
            for number in STOPPING:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self.previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self.was_interrupted
        self.signal = number
        self.was_interrupted |= number == signal.SIGINT
        if waiting.depth and (self.is_overdue or is_second_ctrl_c):
            raise GaveUp
        if is_second_ctrl_c and not self.is_overdue:
            raise KeyboardInterrupt


class Watchdog:
    """A thread that stops a run whose simulator hangs. As a last resort, it calls `rescue`.

    Python's handlers wait for C code to return, so the thread reads signals from the wake-up pipe.
    """

    def __init__(
        self, stop: StopRequest, say: Callable[[str], None], rescue: Callable[[], None]
    ) -> None:
        self.stop = stop
        self.say = say
        self.rescue = rescue
        self.over = threading.Event()

    def __enter__(self) -> None:
        if self.stop.previous:  # Only a run in the main thread gets signals.
            self.reader, self.writer = os.pipe()
            os.set_blocking(self.writer, False)
            self.previous = signal.set_wakeup_fd(self.writer, warn_on_full_buffer=False)
            self.thread = threading.Thread(target=self._watch, daemon=True)
            self.thread.start()

    def __exit__(self, *exception: object) -> None:
        if self.stop.previous:
            self.over.set()
            signal.set_wakeup_fd(self.previous)
            os.write(self.writer, b"\0")
            self.thread.join()
            os.close(self.reader)
            os.close(self.writer)

    def _watch(self) -> None:
        number = 0
        while number not in self.stop.previous:
            number = os.read(self.reader, 1)[0]
            if self.over.is_set():
                return
        if self.over.wait(NOTICE_SECONDS):
            return
        self.say("Stopping: the run is being saved.")
        if self.over.wait(PATIENCE_SECONDS):
            return
        self.stop.is_overdue = True
        tries = 0  # in a row. A run that is slow to save is not stuck, and may take its time.
        while tries < TRIES:
            tries = tries + 1 if waiting.depth else 0
            if tries:
                signal.pthread_kill(threading.main_thread().ident or 0, number)
            if self.over.wait(RETRY_SECONDS):
                return
            if not waiting.depth:
                tries = 0
        waiting.is_abandoned = True
        self.stop.signal = number
        try:
            self.rescue()
        finally:
            os._exit(128 + number)


class _Waiting:
    """Marks the time spent on a simulator. The run's state is whole then, so it can be saved."""

    def __init__(self) -> None:
        self.depth = 0
        self.is_abandoned = False

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.depth -= 1
        if error is not None:
            blame_simulator(error)
        while self.is_abandoned:  # The watchdog is saving, and will end the process.
            time.sleep(1)


waiting = _Waiting()


def blame_simulator(error: BaseException) -> BaseException:
    """Marks an error that leaves the run's state whole, so that the run is saved."""
    vars(error)["from_simulator"] = True
    return error


def is_from_simulator(error: BaseException) -> bool:
    return "from_simulator" in vars(error)


class _Raiser:
    """The handler that turns a signal into an exception, at once or when a hold ends."""

    def __init__(self) -> None:
        self.is_holding = False
        self.held: int | None = None

    def __call__(self, number: int, frame: object) -> None:
        if self.is_holding and self.held is None:
            self.held = number
            return
        self.held = None  # A second signal does not wait.
        raise KeyboardInterrupt if number == signal.SIGINT else Stopped(number)

    def hold(self, is_holding: bool) -> None:
        self.is_holding = is_holding
        if self.held and not is_holding:
            self(self.held, None)


_raiser = _Raiser()


@contextmanager
def raising_signals() -> Iterator[None]:
    """Makes the signals raise, except those that the program ignores or has a handler for."""
    previous = {}
    if _is_main_thread():
        for number in STOPPING:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                previous[number] = signal.signal(number, _raiser)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def passing_signals_on() -> Iterator[None]:
    """Makes the signals raise. Once all is closed, a signal does what it would have done."""
    try:
        with raising_signals():
            yield
    except Stopped as stop:
        signal.raise_signal(stop.number)
        raise


@contextmanager
def signals_held(is_held: bool = True) -> Iterator[None]:
    """Puts off the exception of a signal until the block has ended."""
    before = _raiser.is_holding
    try:
        _raiser.hold(is_held)
        yield
    finally:
        _raiser.hold(before)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_in_child() -> None:
    """A process that a simulator forks must die of its own signals, and not report them here."""
    for number in STOPPING:
        handler = signal.getsignal(number)
        if handler is _raiser:
            signal.signal(number, signal.SIG_DFL)
        elif isinstance(getattr(handler, "__self__", None), StopRequest):
            signal.signal(number, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_forget_in_child)
