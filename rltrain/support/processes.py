"""Starts one of rltrain's modules as a process, with orders on standard input, and ends others."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import psutil

CLOSING_SECONDS = 5


def start(
    module: str, order: Any, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[str]:
    """The child imports what this process can. `variables` yield to those that the user has set."""
    environment = {**(variables or {}), **os.environ, "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(p) for p in sys.path)  # noqa: PTH100
    command = [sys.executable, "-P", "-m", module]
    child = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, text=True, **options)
    assert child.stdin
    with suppress(OSError):  # it has ended, which waiting for it will show
        child.stdin.write(json.dumps(order) + "\n")
        child.stdin.flush()
    return child


def read_order() -> Any:
    return json.loads(sys.stdin.readline())


def when_orphaned(action: Callable[[], None]) -> None:
    """Calls `action` once the parent has died, even by `kill -9`."""

    def wait() -> None:
        os.read(0, 1)  # not sys.stdin, whose lock exit and fork need
        action()

    threading.Thread(target=wait, daemon=True).start()


def leave_with(parent: int, leave: Callable[[], object] = lambda: os._exit(1)) -> None:
    """For a child that has no pipe to watch: calls `leave` soon after the parent has died."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        leave()

    threading.Thread(target=wait, daemon=True).start()


def descendants(pid: int | None = None) -> set[psutil.Process]:
    """Those of a process, or of this one."""
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def started_since(earlier: set[psutil.Process]) -> set[psutil.Process]:
    """This process's descendants, less the `earlier` ones and all that those have started."""
    others = earlier.union(*(descendants(process.pid) for process in earlier))
    return descendants() - others


def end(family: set[psutil.Process]) -> None:
    """Gives each some seconds to close its plant, and then kills it."""
    workers = [process for process in family if not _is_pythons_own(process)]
    for process in workers:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + CLOSING_SECONDS
    # psutil's own waiting would collect the exit codes that the processes' owners wait for.
    while any(map(_is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.02)
    kill(workers)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_pythons_own(process: psutil.Process) -> bool:
    """Python's helper for multiprocessing leaves with its parent."""
    with suppress(psutil.Error):
        return "resource_tracker" in " ".join(process.cmdline())
    return False


def kill(family: Iterable[psutil.Process]) -> None:
    for process in family:
        with suppress(psutil.Error):
            if not _is_pythons_own(process):
                process.kill()


def kill_group(leader: int) -> None:
    """Ends a process that was started with `process_group=0`, and all that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
