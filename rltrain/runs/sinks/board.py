"""The sink for TensorBoard. Events are written at once, so a checkpoint knows each file's size."""

import os
import textwrap
import time
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from rltrain.runs.folder import RunFolder
from rltrain.support.files import writing

PREFIX = "events.out.tfevents."


def read(folder: RunFolder) -> dict[str, list[tuple[int, float]]]:
    """The steps and values of each tag."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    curves: dict[str, list[tuple[int, float]]] = {}
    for file in sorted(folder.path.glob(f"{PREFIX}*.rltrain")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves.setdefault(value.tag, []).append((event.step, value.simple_value))
    return curves


class Board:
    def __init__(self, folder: RunFolder, notes: str) -> None:
        self.folder, self.notes = folder, notes
        self.sizes: dict[str, int] = {}

    def open(self, step: int, settings: Mapping[str, Any]) -> None:
        """Drops what was written after the loaded state, so that no curve doubles back."""
        files = sorted(self.folder.path.glob(f"{PREFIX}*.rltrain"))
        number = int(files[-1].name.split(".")[3]) + 1 if files else 1
        self.name = f"{PREFIX}{number:06d}.rltrain"
        with writing(self.folder.path / self.name):
            for file in files:
                if file.name in self.sizes:
                    os.truncate(file, min(self.sizes[file.name], file.stat().st_size))
                else:
                    file.unlink()
        self._write(0, file_version="brain.Event:2")
        # This tells a TensorBoard that is already running to forget the dropped points too.
        self._write(step and step + 1, session_log=SessionLog(status=SessionLog.START))
        if step == 0:
            shown = {
                k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()
            }
            self._write(0, summary=hparams_pb(shown, trial_id=""))  # shown as the folder
        if self.notes:  # indented, so that it is not read as Markdown
            self._write(step, summary=text_pb("notes", textwrap.indent(self.notes, "    ")))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step, summary=Summary(value=entries))

    def gif(self, step: int, tag: str, data: bytes) -> None:
        width, height = (int.from_bytes(data[i : i + 2], "little") for i in (6, 8))
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=data)
        self._write(step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def close(self, summary: object) -> None:
        """No file is held open."""

    def _write(self, step: int, **content: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **content)
        path = self.folder.path / self.name
        with writing(path), path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
            self.sizes[self.name] = file.tell()

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": self.sizes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sizes = state["sizes"]
