"""Starts child processes, talks to them, and sees that none is left behind.

Whatever may crash, hang or set up a whole process runs in a `Child`: an environment with
`env.subprocess`, an FMU, a tracker's library, the camera of a video, and a sweep's driver and runs.
"""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import psutil

from rltrain.support import startup
from rltrain.support.errors import RltrainError
from rltrain.support.signals import STOPPING

CLOSING_SECONDS = 5  # A process has this long to close its environment before it is killed.
POLL_SECONDS = 0.5  # A parent and its child look this often whether the other has died.


class ChildDied(Exception):
    """The child ended without an answer. A negative `code` is the signal that killed it."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class ChildRaised(Exception):
    """A request raised an error. The message is its traceback, since an error may not pickle."""


class Child:
    """The object `make(*arguments)`, in a process of its own, whose methods are called by name.

    The object's `close()` is called last. A `make` that ends with `sys.exit` is a whole program.

    The child leads a process group, so Ctrl-C does not reach it, and it can be killed together
    with all that it has started. It kills itself if its parent dies: see `when_orphaned`.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        *arguments: Any,
        fork: bool = False,
        ignores_signals: bool = False,
        variables: Mapping[str, str] | None = None,
        output: IO[str] | None = None,
        cwd: Path | None = None,
        own_session: bool = False,
    ) -> None:
        """Starts a new interpreter, which can import what this process can.

        `fork` starts it as `multiprocessing` does, which is faster but ignores the last 4 options.
        `ignores_signals` keeps it alive when a scheduler signals every process of a job.
        `variables` are added to its environment, unless the user has set them.
        """
        self.ignores_signals = ignores_signals
        self.is_busy = False
        self.pipe, theirs = multiprocessing.Pipe()
        self.process: Any
        order = (make, arguments, ignores_signals)
        if fork:
            # The process is no daemon, since a daemon may not start processes of its own.
            self.process = multiprocessing.Process(target=_serve_forked, args=(theirs, *order))
            with theirs:
                self.process.start()
        else:
            with theirs:
                self.process = _start_python(
                    theirs,
                    make.__module__,
                    variables or {},
                    stdout=output,
                    stderr=output,
                    cwd=cwd,
                    start_new_session=own_session,
                    process_group=None if own_session else 0,
                )
            self._send(order)
        self.pid: int = self.process.pid

    def call(self, method: str, *arguments: Any, timeout: float = math.inf) -> Any:
        self.request(method, *arguments)
        return self.answer(timeout)

    def request(self, method: str, *arguments: Any) -> None:
        """Returns at once, so that several children can work side by side."""
        self.is_busy = True
        self._send((method, arguments))

    def answer(self, timeout: float = math.inf) -> Any:
        """Returns the result of the last request.

        Raises the method's own `RltrainError`, or `ChildRaised`, `ChildDied` or `TimeoutError`.
        """
        deadline = time.monotonic() + timeout
        # A death need not close the pipe, since a process that the child forked may hold it open.
        while not self.pipe.poll(POLL_SECONDS):
            if self.wait(0) is not None and not self.pipe.poll():
                raise ChildDied(self.kill())
            if time.monotonic() > deadline:
                raise TimeoutError
        try:
            result = self.pipe.recv()
        except (EOFError, OSError):
            self.wait(CLOSING_SECONDS)
            raise ChildDied(self.kill()) from None
        self.is_busy = False
        if isinstance(result, RltrainError | ChildRaised):
            raise result
        return result

    def wait(self, timeout: float | None) -> int | None:
        """Returns the exit code, or None if the child is still running after `timeout` seconds."""
        if isinstance(self.process, subprocess.Popen):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout)
            return self.process.returncode
        self.process.join(timeout)
        return self.process.exitcode

    def terminate(self, patience: float) -> None:
        """Sends SIGTERM, and gives the child `patience` seconds to end."""
        self.process.terminate()
        self.wait(patience)

    def kill(self) -> int:
        """Kills the child and its process group, and returns its exit code."""
        kill_group(self.pid)
        self.process.kill()  # A child that has only just been forked has no group yet.
        return self.wait(None) or 0

    def close(self) -> None:
        """Gives the child some seconds to close its object, and then kills what is left."""
        if self.pipe.closed:
            return
        try:
            if not self.is_busy or self.pipe.poll(POLL_SECONDS):
                self._send(None)
                self.pipe.close()
                self.wait(CLOSING_SECONDS)
            elif not self.ignores_signals:
                self.terminate(CLOSING_SECONDS)
        finally:
            self.kill()
            self.pipe.close()

    def _send(self, message: Any) -> None:
        with suppress(OSError):  # The child has died, which `answer` or `wait` will report.
            self.pipe.send(message)


def _start_python(
    pipe: Connection, label: str, variables: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Starts an interpreter that runs `main`. The `label` only names the process in `ps`."""
    environment = {**variables, **os.environ, "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(p) for p in sys.path)  # noqa: PTH100
    program = f"from {__name__} import main; main({pipe.fileno()}, {os.getpid()})"
    # The child inherits the blocked signals, so none can end it before it has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", program, label],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[pipe.fileno()],
            **options,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


# The child's side


def main(descriptor: int, parent: int) -> None:
    """The entry point of a child that is a new interpreter."""
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    startup.own_the_process()
    leave_with(parent, act_as_orphan)
    with startup.importing():  # Unpickling the order imports the module of its `make`.
        order = pipe.recv()
    _serve(pipe, *order)


def _serve_forked(pipe: Connection, *order: Any) -> None:
    os.setpgrp()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # The new group may still print to the terminal.
    leave_with(os.getppid(), lambda: kill_group(os.getpid()))
    _serve(pipe, *order)


def _serve(
    pipe: Connection, make: Callable[..., Any], arguments: tuple[Any, ...], ignores_signals: bool
) -> None:
    """Makes the object, and answers requests until the parent sends None or closes the pipe."""
    if ignores_signals:
        for number in STOPPING:  # Programs that the child starts would inherit a SIG_IGN.
            signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
    served = make(*arguments)
    with suppress(EOFError, OSError):
        for method, arguments in iter(pipe.recv, None):
            try:
                result = getattr(served, method)(*arguments)
            except RltrainError as error:
                result = error
            except Exception:
                result = ChildRaised(traceback.format_exc().rstrip())
            pipe.send(result)
    served.close()


_orphan_action: Callable[[], object] | None = None


def when_orphaned(action: Callable[[], object]) -> None:
    """Makes this child, a new interpreter, call `action` and live on if its parent dies."""
    global _orphan_action
    _orphan_action = action


def act_as_orphan() -> None:
    """Does what `when_orphaned` has asked for, or else kills this process's group."""
    if _orphan_action:
        _orphan_action()
    else:
        kill_group(os.getpid())


def leave_with(parent: int, leave: Callable[[], object] = lambda: os._exit(1)) -> None:
    """Calls `leave` from a thread soon after the parent has died, even by `kill -9`."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        leave()

    threading.Thread(target=watch, daemon=True).start()


# Processes that a simulator or a library has started


def descendants(pid: int | None = None) -> set[psutil.Process]:
    """Returns the descendants of a process, by default of this one."""
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def started_since(earlier: set[psutil.Process]) -> set[psutil.Process]:
    """Returns this process's descendants, less the `earlier` ones and their descendants."""
    others = earlier.union(*(descendants(process.pid) for process in earlier))
    return descendants() - others


def end(family: set[psutil.Process]) -> None:
    """Gives each process some seconds to close its environment, and then kills it."""
    workers = [process for process in family if not _is_resource_tracker(process)]
    for process in workers:
        with suppress(psutil.Error):
            process.terminate()
    await_end(workers, CLOSING_SECONDS)
    kill(workers)


def await_end(family: Collection[psutil.Process], timeout: float) -> None:
    """psutil's own waiting would collect the exit codes that the processes' owners wait for."""
    deadline = time.monotonic() + timeout
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.02)


def kill(family: Iterable[psutil.Process]) -> None:
    for process in family:
        with suppress(psutil.Error):
            if not _is_resource_tracker(process):
                process.kill()


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_resource_tracker(process: psutil.Process) -> bool:
    """Python's helper for multiprocessing is spared, since it leaves with its parent."""
    with suppress(psutil.Error):
        return "resource_tracker" in " ".join(process.cmdline())
    return False
