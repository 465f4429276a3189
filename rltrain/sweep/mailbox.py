"""The files through which a sweep's processes talk. They may be on several machines."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from rltrain.support.files import write_text


class Mailbox:
    """Each job posts its run's status here, and the file `stop` asks them all to save and end."""

    def __init__(self, path: Path) -> None:
        self.path, self.stop = path, path / "stop"

    def news(self, name: str) -> Path:
        """A live job touches it again and again."""
        return self.path / f"{name}.news"

    def prune(self, name: str) -> Path:
        """It asks one job to give its run up."""
        return self.path / f"{name}.prune"

    def post(self, name: str, status: str, error: str = "") -> None:
        write_text(self.news(name), json.dumps([status, error]))

    def read(self, apart_from: set[str]) -> dict[str, list[str]]:
        files = sorted(file for file in self.path.glob("*.news") if file.stem not in apart_from)
        return {file.stem: json.loads(file.read_text()) for file in files}

    def has_live_runs(self) -> bool:
        return any(status == "running" for status, _ in self.read(apart_from=set()).values())

    def post_warnings(self, name: str, messages: list[str]) -> None:
        """All that a run has given so far."""
        write_text(self.path / f"{name}.warnings", json.dumps(messages))

    def warnings(self, name: str) -> list[str]:
        file = self.path / f"{name}.warnings"
        return json.loads(file.read_text()) if file.exists() else []

    @contextmanager
    def slot(self) -> Iterator[int]:
        """The lowest number that no live run on this machine has. It picks the GPU."""
        for number in count():
            lock = FileLock(self.path / f"{platform.node()}-{number}.slot", blocking=False)
            with suppress(Timeout):
                lock.acquire()
                break
        try:
            yield number
        finally:
            lock.release()
