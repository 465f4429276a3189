"""The errors that are shown as one message, without a traceback."""

import difflib
import errno
import os
import select
import shlex
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

MOST_CHOICES = 25  # A message lists no more names than this.


class RltrainError(Exception):
    """An error whose message names the cause and the remedy."""

    exit_code = 1


class BadInput(RltrainError):
    """A setting, a file or an environment cannot be used."""

    exit_code = 2


class RunFailed(RltrainError):
    """A run that had started cannot go on."""


class FailsTask(RltrainError):
    """A controller does not do what its task asks."""

    exit_code = 3


class Stopped(BaseException):
    """A signal other than Ctrl-C's has come. Like an interrupt, this passes `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence with the nearest known name, or else with the choices if they are few."""
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    if close:
        return f"Did you mean {by_lower[close[0]]}?"
    if 0 < len(by_lower) <= MOST_CHOICES:
        return f"Choose from: {', '.join(sorted(by_lower.values()))}."
    return ""


def missing_extra(what: str, extra: str) -> BadInput:
    """Says how to install an extra. rltrain is not on PyPI, so its packages are named."""
    from importlib import metadata

    try:
        requirements = metadata.requires("rltrain") or []
    except metadata.PackageNotFoundError:
        requirements = []
    packages = [r.split(";")[0] for r in requirements if r.endswith(f'extra == "{extra}"')]
    message = (
        f'{what} needs the {extra} extra. In a clone of rltrain, run: pip install ".[{extra}]"'
    )
    if packages:
        command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
        message += f"\nor from any folder: {command}"
    return BadInput(message)


def reporting_errors(command: Callable[[], int]) -> int:
    """Runs a whole command, and turns these errors into a message and an exit code."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A user's text may not fit the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    try:
        return command()
    except OSError as error:
        if not is_closed_output(error):
            raise
        return 128 + signal.SIGPIPE
    except RltrainError as error:
        print(f"rltrain: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("rltrain: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except Stopped as stop:
        with suppress(OSError):  # After a hang-up there is no terminal.
            print(f"rltrain: stopped by {signal.Signals(stop.number).name}.", file=sys.stderr)
        return 128 + stop.number
    finally:
        drop_closed_output()


def drop_closed_output() -> bool:
    """Redirects output whose pipe or terminal has closed to /dev/null. Returns whether any had."""
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLERR | select.POLLHUP)
    closed = [descriptor for descriptor, event in poller.poll(0) if event != select.POLLNVAL]
    for descriptor in closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return bool(closed)


def is_closed_output(error: BaseException) -> bool:
    """Tells whether printing caused the error. A simulator's socket can break in the same way."""
    is_broken = isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.EIO)
    return is_broken and drop_closed_output()


def placed(error: BaseException, where: str) -> None:
    """Adds where the error happened: to rltrain's message, or under the user's traceback."""
    if isinstance(error, RltrainError):
        error.args = (f"{where} {error}",)
    else:
        error.add_note(f"rltrain: {where.rstrip(',:')}.")
