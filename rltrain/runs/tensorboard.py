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
            self._write(0, summary=_hparams(settings))
        if self.notes:  # indented, so that it is not read as Markdown
            from tensorboard.plugins.text.summary_v2 import text_pb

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
            file.write(_record(event.SerializeToString()))
            self.sizes[self.name] = file.tell()

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": self.sizes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sizes = state["sizes"]


def _record(data: bytes) -> bytes:
    """In the format TFRecord: the length and the data, each with a masked checksum."""
    record = b""
    for part in (struct.pack("<Q", len(data)), data):
        crc = google_crc32c.value(part)
        record += part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
    return record


def _hparams(settings: Mapping[str, Any]) -> Summary:
    """For the HParams tab. A session without a group's name is shown as its folder."""
    data: Any = HParamsPluginData()
    data.session_start_info.start_time_secs = time.time()
    shown = {k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()}
    for key, value in shown.items():
        kind = {bool: "bool_value", str: "string_value"}.get(type(value), "number_value")
        setattr(data.session_start_info.hparams[key], kind, value)
    metadata = {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}}
    nothing = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 0}]}}
    tag = "_hparams_/session_start_info"
    return Summary(value=[{"tag": tag, "metadata": metadata, "tensor": nothing}])
