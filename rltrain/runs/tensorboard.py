"""The sink for TensorBoard. Events are written at once, so a checkpoint knows each file's size."""

import os
import struct
import textwrap
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c

# TensorBoard's own writers would import its stand-in for TensorFlow, and with that boto3.
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from rltrain.runs.folder import RunFolder
from rltrain.support.files import writing
from rltrain.support.state import Stateful

PREFIX = "events.out.tfevents."
CRC_MASK = 0xA282EAD8  # The format TFRecord adds this to each rotated checksum.


class Board(Stateful):
    """Writes one event file for each process that works on the run."""

    SAVED = ("sizes",)

    def __init__(self, folder: RunFolder, notes: str) -> None:
        self.folder = folder
        self.notes = notes
        self.sizes: dict[str, int] = {}  # of the event files, by name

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
        self._write(step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))
        if step == 0:
            self._write(0, summary=_hparams(settings))
        if self.notes:  # They are indented, so that they are not read as Markdown.
            from tensorboard.plugins.text.summary_v2 import text_pb

            self._write(step, summary=text_pb("notes", textwrap.indent(self.notes, "    ")))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step, summary=Summary(value=entries))

    def gif(self, step: int, tag: str, data: bytes) -> None:
        width, height = struct.unpack_from("<HH", data, offset=6)  # from the GIF's header
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=data)
        self._write(step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def close(self, summary: object) -> None:
        """No file is held open."""

    def _write(self, step: int, **content: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **content)
        path = self.folder.path / self.name
        with writing(path), path.open("ab") as file:
            file.write(_record(event.SerializeToString()))
            self.sizes[self.name] = file.tell()


def read(folder: RunFolder) -> dict[str, list[tuple[int, float]]]:
    """Returns the steps and values of each tag."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    curves: dict[str, list[tuple[int, float]]] = {}
    for file in sorted(folder.path.glob(f"{PREFIX}*.rltrain")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves.setdefault(value.tag, []).append((event.step, value.simple_value))
    return curves


def _record(data: bytes) -> bytes:
    """Returns a TFRecord: the length and the data, each with a masked checksum."""
    record = b""
    for part in (struct.pack("<Q", len(data)), data):
        crc = google_crc32c.value(part)
        record += part + struct.pack("<I", ((crc >> 15 | crc << 17) + CRC_MASK) % 2**32)
    return record


def _hparams(settings: Mapping[str, Any]) -> Summary:
    """Returns the settings for the HParams tab, which shows a nameless session as its folder."""
    data: Any = HParamsPluginData()
    data.session_start_info.start_time_secs = time.time()
    for key, value in settings.items():
        entry = data.session_start_info.hparams[key]
        if isinstance(value, bool):
            entry.bool_value = value
        elif isinstance(value, int | float):
            entry.number_value = value
        else:
            entry.string_value = str(value)
    metadata = {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}}
    nothing = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 0}]}}
    tag = "_hparams_/session_start_info"
    return Summary(value=[{"tag": tag, "metadata": metadata, "tensor": nothing}])
