"""The sink for an experiment tracker: Weights & Biases (wandb.py) or MLflow (mlflow.py).

The tracker's library runs in a child process, and the run only puts messages in a queue for it.
So a tracker that is down, slow or broken cannot stop or stall training.
"""

import os
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

from rltrain.runs.folder import RunFolder, Summary
from rltrain.support import processes, startup
from rltrain.support.errors import missing_extra
from rltrain.support.processes import Child, ChildDied
from rltrain.support.state import Stateful

PATIENCE = 30  # A run that has ended waits this many seconds for its tracker.
ORPHAN_SECONDS = 60  # After the run was killed, the child has this long to deliver the rest.
LONGEST_PAUSE = 10  # The pause between two tries doubles, up to this many seconds.

Message = tuple[Any, ...]  # the name of a method of the tracker's `Client`, then its arguments


class Tracker(Stateful):
    """The run's end of a tracker. `name` is that of the library, and of rltrain's module for it."""

    SAVED = ("id", "sweep")

    def __init__(
        self,
        name: str,
        folder: RunFolder,
        sweep: str | None,
        notes: str,
        warn: Callable[[str], None],
    ) -> None:
        if not find_spec(name):
            raise missing_extra(f"log.to=[{name}]", name)
        self.name = name
        self.folder = folder
        self.sweep = sweep
        self.notes = notes
        self.warn = warn
        self.id = uuid.uuid4().hex
        self.log = f"{name}.log"
        self.queue: SimpleQueue[Message | None] = SimpleQueue()
        self.child: Child | None = None

    def open(self, step: int, settings: Mapping[str, Any]) -> None:
        with (self.folder.path / self.log).open("a") as log:
            self.child = Child(Courier, self.name, ignores_signals=True, output=log)
        start = {
            "id": self.id,
            "sweep": self.sweep,
            "notes": self.notes,
            "folder": str(self.folder.path),
            "settings": settings,
        }
        self.queue.put(("open", start))
        self.sender = threading.Thread(target=self._send, args=(self.child,), daemon=True)
        self.sender.start()

    def _send(self, child: Child) -> None:
        with suppress(ChildDied):  # `close` reports that.
            for message in iter(self.queue.get, None):
                child.call("accept", message)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.queue.put(("scalars", step, {tag: float(value) for tag, value in values.items()}))

    def gif(self, step: int, tag: str, data: bytes) -> None:
        """Videos go to TensorBoard alone."""

    def close(self, summary: Summary | None) -> None:
        if not self.child:
            return
        self.queue.put(("close", summary or {"status": "failed"}))
        self.queue.put(None)
        try:
            has_arrived = self.child.wait(PATIENCE) == 0
        finally:
            if self.child.wait(0) is None:  # A library's helper may have left the process group.
                processes.kill(processes.descendants(self.child.pid))
            self.child.kill()
            self.sender.join()
            self.child.close()
        if summary and not has_arrived:
            self.warn(
                f"{self.name} has not received all of this run; {self.folder.path / self.log} says "
                "why. The run itself is complete, and so are its curves in TensorBoard."
            )


class Courier:
    """The child's end. It takes messages at once, and delivers them in order from a thread.

    The process exits with 0 when the message "close" has been delivered.
    """

    def __init__(self, name: str) -> None:
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        processes.when_orphaned(self.close)
        threading.Thread(target=self._deliver_all, args=(name,), daemon=True).start()

    def accept(self, message: Message) -> None:
        self.inbox.put(message)

    def close(self) -> None:
        """Ends the tracker's run on behalf of a run that was killed."""
        self.inbox.put(("close", {"status": "stopped"}))
        time.sleep(ORPHAN_SECONDS)
        processes.kill_group(os.getpid())

    def _deliver_all(self, name: str) -> None:
        try:
            with startup.importing():
                client = import_module(f"{__package__}.{name}").Client()
            method = None
            while method != "close":
                method, *arguments = self.inbox.get()
                _insist(getattr(client, method), arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)  # An ordinary exit would wait for the libraries' own threads.


def _insist(action: Callable[..., None], arguments: list[Any]) -> None:
    """Repeats a call until it succeeds. Only its first error is logged."""
    pause = 1
    while True:
        try:
            action(*arguments)
        except Exception:
            if pause == 1:
                traceback.print_exc()
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
        else:
            return
