"""Starts the workers of a local sweep as forks of one process, which has imported torch once.

That template never trains, and runs none of the user's code. So each fork starts as a new
interpreter would after its imports, and a run has the same bits as it has alone.
"""

import atexit
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from rltrain.runs.provenance import versions
from rltrain.support import processes, startup
from rltrain.support.errors import RunFailed
from rltrain.support.processes import Child, ChildDied
from rltrain.support.signals import STOPPING
from rltrain.sweep import worker

PRELOADED = ("rltrain.training.session", "rltrain.compiler.backends.native.backend")

# This process has one template, with the environment variables that it was started with.
_template: tuple[dict[str, str], Child] | None = None


class Fork:
    """A worker, as its job sees it. The methods are those of a `Child`."""

    def __init__(
        self, arguments: tuple[Any, ...], variables: Mapping[str, str], log: Path, cwd: Path
    ) -> None:
        self.template = _template_with({**variables, **os.environ})
        self.code: int | None = None
        try:
            self.pid = self.template.call("fork", arguments, log, cwd)
        except ChildDied as death:
            raise RunFailed(f"Its process ended with code {death.code}. See sweep.log.") from None
        self.template.request("wait")

    def wait(self, timeout: float | None) -> int | None:
        if self.code is None and self.template.pipe.poll(timeout):
            try:
                self.code = self.template.answer()
            except ChildDied:
                self.code = -signal.SIGKILL  # The worker cannot be followed, so it will be killed.
        return self.code

    def terminate(self, patience: float) -> None:
        if self.wait(0) is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
            self.wait(patience)

    def kill(self) -> int:
        processes.kill_group(self.pid)
        return self.wait(None) or 0

    def close(self) -> None:
        self.kill()


def _end_template() -> None:
    global _template
    if _template:
        _template[1].kill()
        _template[1].close()
    _template = None


def _template_with(variables: dict[str, str]) -> Child:
    """Libraries read variables as they are imported, so other variables need another template."""
    global _template
    if _template and (_template[0] != variables or _template[1].wait(0) is not None):
        _end_template()
    if not _template:
        _template = variables, Child(_Template, variables=variables, ignores_signals=True)
        atexit.register(_end_template)
    return _template[1]


class _Template:
    """The template's own side."""

    def __init__(self) -> None:
        with startup.importing():
            for module in PRELOADED:
                import_module(module)
            versions()  # Its answers are cached, and slow to find.

    def fork(self, arguments: tuple[Any, ...], log: Path, cwd: Path) -> int:
        """Returns the worker's id. The worker leaves by SystemExit, so its files are flushed."""
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid:
            with suppress(OSError):  # Both sides make the group, so that neither waits for it.
                os.setpgid(self.pid, self.pid)
            return self.pid
        try:
            _become_worker(parent, log, cwd)
            worker.main(*arguments)
        except Exception:
            traceback.print_exc()
        sys.exit(1)

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def close(self) -> None:
        """A template holds nothing."""


def _become_worker(parent: int, log: Path, cwd: Path) -> None:
    os.setpgrp()
    for number in STOPPING:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    processes.leave_with(parent, processes.act_as_orphan)
