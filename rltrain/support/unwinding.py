"""Makes a signal that would kill the process raise instead, so that every plant gets its close().

A run that is training does better, and saves first: see signals.py.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rltrain.support.errors import Stopped
from rltrain.support.signals import STOPPING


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


def _forget_in_child() -> None:
    for number in STOPPING:
        if signal.getsignal(number) is _handler:
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_in_child)
