"""A tracker's process. It delivers the run's messages in order, and tries again when one fails.

The run's end of a tracker, such as Weights & Biases.

A tracker's library runs in a process of its own, and the run only puts messages in a queue for it.
So a tracker that is down, slow or broken cannot stop or stall training.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any

from rltrain.runs.folder import RunFolder, Summary
from rltrain.support import processes
from rltrain.support.errors import missing_extra
from rltrain.support.signals import STOPPING

PATIENCE = 30  # seconds that a run which has ended waits for its tracker


def refuse_missing(name: str) -> None:
    if not find_spec(name):
        raise missing_extra(f"log.to=[{name}]", name)


@contextmanager
def _signals_held_back() -> Iterator[None]:
    """A new process inherits this, so no signal ends it before it can ignore them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Tracker:
    def __init__(
        self,
        name: str,
        folder: RunFolder,
        sweep: str | None,
        notes: str,
        warn: Callable[[str], None],
    ) -> None:
        refuse_missing(name)
        self.name, self.folder, self.notes, self.warn = name, folder, notes, warn
        self.id, self.sweep = uuid.uuid4().hex, sweep
        self.log = f"{name}.log"
        self.queue: SimpleQueue[list[Any] | None] = SimpleQueue()
        self.process: subprocess.Popen[str] | None = None

    def open(self, step: int, settings: Mapping[str, Any]) -> None:
        folder = self.folder.path
        start = {"id": self.id, "sweep": self.sweep, "notes": self.notes, "folder": str(folder)}
        with (folder / self.log).open("a") as log, _signals_held_back():
            options: Any = {"stdout": log, "stderr": log, "process_group": 0}
            self.process = processes.start(f"{__package__}.tracker_process", self.name, **options)
        self.queue.put(["open", start | {"settings": settings}])
        threading.Thread(target=self._send, args=(self.process.stdin,), daemon=True).start()

    def _send(self, pipe: Any) -> None:
        with suppress(OSError), pipe:  # if the process has died, `close` says so
            for message in iter(self.queue.get, None):
                print(json.dumps(message), file=pipe, flush=True)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.queue.put(["scalars", step, {tag: float(value) for tag, value in values.items()}])

    def gif(self, step: int, tag: str, data: bytes) -> None:
        """Videos go to TensorBoard alone."""

    def close(self, summary: Summary | None) -> None:
        if not self.process:
            return
        self.queue.put(["close", summary or {"status": "failed"}])
        self.queue.put(None)
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(PATIENCE)
        finally:
            has_arrived = self.process.returncode == 0
            processes.kill(
                processes.descendants(self.process.pid) if self.process.poll() is None else ()
            )
            processes.kill_group(self.process.pid)
            self.process.wait()
        if not has_arrived and summary:
            self.warn(
                f"{self.name} has not received all of this run; {self.folder.path / self.log} says "
                "why. The run itself is whole, and so are its curves in TensorBoard."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id, "sweep": self.sweep}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.id, self.sweep = state["id"], state["sweep"]


CLIENTS = {"wandb": "weights_and_biases:Client", "mlflow": "ml_flow:Client"}
LONGEST_PAUSE, AFTER_A_KILL = 10, 60  # seconds


def main() -> None:
    for number in STOPPING:  # a scheduler signals every process, but the run has more to send
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)  # they were held back until now
    name = processes.read_order()
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    client = resolve_name(f"{__package__}.{CLIENTS[name]}")()
    method = None
    while method != "close":
        method, *arguments = inbox.get()
        _insist(getattr(client, method), arguments)
    os._exit(0)  # past the libraries' own threads


def _listen(inbox: SimpleQueue[Any]) -> None:
    for line in sys.stdin:
        if line.endswith("\n"):
            inbox.put(json.loads(line))
    # If the run was killed, it has not said so, and nothing else will end this process.
    inbox.put(["close", {"status": "stopped"}])
    time.sleep(AFTER_A_KILL)
    processes.kill_group(os.getpid())


def _insist(action: Any, arguments: list[Any]) -> None:
    pause = 1
    while True:
        try:
            return action(*arguments)
        except Exception:
            if pause == 1:
                traceback.print_exc()
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)


if __name__ == "__main__":
    main()
