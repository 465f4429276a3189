"""The files through which a sweep's processes talk, since they may be on several machines."""

import itertools
import json
import platform
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from filelock import FileLock, Timeout

from rltrain.support.files import write_text


class Order(NamedTuple):
    """One run that is to be trained."""

    name: str  # of its folder
    overrides: list[str]
    settings: dict[str, Any]
    preset: str  # as a run's first lines describe it


class News(NamedTuple):
    """What a job last said about its run."""

    status: str
    error: str = ""


class Mailbox:
    """A folder where each job posts its run's status. The file `stop` asks all to save and end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stop = path / "stop"

    def news(self, name: str) -> Path:
        """Returns the file of a run's status, which a live job touches as its heartbeat."""
        return self._file(name, "news")

    def prune(self, name: str) -> Path:
        """Returns the file whose existence asks one job to give its run up."""
        return self._file(name, "prune")

    def _file(self, name: str, kind: str) -> Path:
        """A run's name is its path inside the sweep's folder, so it may hold a slash."""
        return self.path / f"{quote(name, safe='=,')}.{kind}"

    def post(self, name: str, status: str, error: str = "") -> None:
        write_text(self.news(name), json.dumps([status, error]))

    def read(self, apart_from: Container[str] = ()) -> dict[str, News]:
        names = (unquote(file.stem) for file in sorted(self.path.glob("*.news")))
        wanted = [name for name in names if name not in apart_from]
        return {name: News(*json.loads(self.news(name).read_text())) for name in wanted}

    def has_live_runs(self) -> bool:
        return any(news.status == "running" for news in self.read().values())

    def heartbeats(self) -> list[int]:
        """Returns the time at which each job last gave a sign of life."""
        return sorted(file.stat().st_mtime_ns for file in self.path.glob("*.news"))

    def post_warnings(self, name: str, messages: list[str]) -> None:
        """`messages` are all the warnings that the run has given so far."""
        write_text(self._file(name, "warnings"), json.dumps(messages))

    def warnings(self, name: str) -> list[str]:
        file = self._file(name, "warnings")
        return json.loads(file.read_text()) if file.exists() else []

    @contextmanager
    def slot(self) -> Iterator[int]:
        """Holds the lowest number that no live run on this machine has, which picks the GPU."""
        for number in itertools.count():
            lock = FileLock(self.path / f"{platform.node()}-{number}.slot", blocking=False)
            with suppress(Timeout):
                lock.acquire()
                break
        try:
            yield number
        finally:
            lock.release()
