"""Makes a signal that would kill the process raise instead, so that every plant gets its close().

A run that is training does better, and saves first: see signals.py.

Turns the signals that ask a process to stop into a flag, so that it can save first.

The loop reads the flag between steps, which a simulator that hangs never lets it do. So a thread
watches: after some seconds it raises `GaveUp` inside the simulator. If the simulator does not let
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

NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
STOPPING = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
NOTICE_SECONDS, PATIENCE_SECONDS, LAST_SECONDS = 1.0, 5.0, 2.0


class GaveUp(BaseException):
    """The simulator did not answer in time. Like an interrupt, it passes `except Exception`."""


class _Waiting:
    """Marks the time spent on a simulator. The run's state is whole then, so it can be saved."""

    def __init__(self) -> None:
        self.depth, self.is_abandoned = 0, False

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.depth -= 1
        if error is not None:
            blame_simulator(error)
        while self.is_abandoned:  # the watching thread is saving, and will end the process
            time.sleep(1)


waiting = _Waiting()


def blame_simulator(error: BaseException) -> BaseException:
    """Marks an error that leaves the run's state whole, so that the run is saved."""
    vars(error)["from_simulator"] = True
    return error


def is_from_simulator(error: BaseException) -> bool:
    return "from_simulator" in vars(error)


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self.is_overdue = self.was_interrupted = False
        self.previous: dict[int, Any] = {}

    def __call__(self) -> bool:
        return self.signal is not None

    def _receive(self, number: int, frame: object) -> None:
        is_second = number == signal.SIGINT and self.was_interrupted
        self.signal = number
        self.was_interrupted |= number == signal.SIGINT
        if waiting.depth and (self.is_overdue or is_second):
            raise GaveUp
        if is_second and not self.is_overdue:
            raise KeyboardInterrupt  # a second Ctrl-C leaves at once

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING:
                under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self.previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Watchdog:
    """The watching thread. Python's handlers wait for C code to return, but its pipe does not."""

    def __init__(
        self, stop: StopRequest, say: Callable[[str], None], rescue: Callable[[], None]
    ) -> None:
        self.stop, self.say, self.rescue = stop, say, rescue
        self.over = threading.Event()

    def __enter__(self) -> None:
        if self.stop.previous:  # only the main thread gets signals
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
        self.stop.is_overdue, stuck = True, 0
        while stuck < 2:
            stuck = stuck + 1 if waiting.depth else 0
            if stuck:
                signal.pthread_kill(threading.main_thread().ident or 0, number)
            if self.over.wait(LAST_SECONDS):
                return
            if not waiting.depth:
                stuck = 0
        waiting.is_abandoned, self.stop.signal = True, number
        try:
            self.rescue()
        finally:
            os._exit(128 + number)


def _forget_in_child() -> None:
    """A process that a simulator forks must die of its own signals, and not report them here."""
    for number in STOPPING:
        if isinstance(getattr(signal.getsignal(number), "__self__", None), StopRequest):
            signal.signal(number, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_forget_in_child)


class _Handler:
    def __init__(self) -> None:
        self.is_holding = False
        self.held: int | None = None

    def __call__(self, number: int, frame: object) -> None:
        if self.is_holding and self.held is None:
            self.held = number
            return
        self.held = None  # a second signal does not wait
        raise KeyboardInterrupt if number == signal.SIGINT else Stopped(number)

    def hold(self, is_holding: bool) -> None:
        self.is_holding = is_holding
        if self.held and not is_holding:
            self(self.held, None)


_handler = _Handler()


@contextmanager
def raising_signals() -> Iterator[None]:
    """Signals that the program ignores, or has a handler of its own for, are left alone."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOPPING:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                previous[number] = signal.signal(number, _handler)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def passing_signals_on() -> Iterator[None]:
    """For a call from Python: once all is closed, the signal does what it would have done."""
    try:
        with raising_signals():
            yield
    except Stopped as stop:
        signal.raise_signal(stop.number)
        raise


@contextmanager
def signals_held(is_held: bool = True) -> Iterator[None]:
    """A signal that comes meanwhile is raised afterwards."""
    before = _handler.is_holding
    try:
        _handler.hold(is_held)
        yield
    finally:
        _handler.hold(before)


def _forget_holds_in_child() -> None:
    for number in STOPPING:
        if signal.getsignal(number) is _handler:
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_holds_in_child)
