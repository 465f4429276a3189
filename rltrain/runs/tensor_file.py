"""Stores nested tensors and plain data in one safetensors file, with a version and a checksum.

The structure is a JSON tree in the file's metadata, which names the arrays. Nothing is pickled, so
loading a file runs no code.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from rltrain.config.stored import refuse_later
from rltrain.runs.folder import refuse_foreign_model
from rltrain.runs.migrations import FORMATS, upgrade
from rltrain.support.errors import BadInput
from rltrain.support.files import replacing

State = dict[str, Any]
# safetensors limits its header, which lists every array. So small arrays go into the tree, and a
# large tree becomes an array itself. Both sizes are in bytes.
LARGEST_INLINE = 2**16
LARGEST_HEADER = 2**20


def save(path: Path, kind: str, state: State) -> None:
    """Writes a "policy" or a "checkpoint", as `kind` says, in one atomic step."""
    arrays: dict[str, np.ndarray] = {}
    tree = json.dumps(_pack(state, "", arrays))
    if len(tree) > LARGEST_HEADER:
        arrays["tree"] = np.frombuffer(tree.encode(), np.uint8)
        tree = ""
    header = {"kind": kind, "format": FORMATS[kind], "crc32": _crc(tree, arrays), "tree": tree}
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            # The metadata is one entry, because safetensors orders several at random and equal
            # runs should give equal files.
            safetensors.numpy.save_file(arrays, partial, {"rltrain": json.dumps(header)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(mode)  # safetensors makes its files private.


def load(path: Path, kind: str) -> State:
    """Returns the state in today's format. Its tensors map the file, so none is held twice."""
    if not path.is_file():
        raise BadInput(f"{path} does not exist. Give a run folder, or a file in one.")
    damaged = f"{path} is damaged or is not an rltrain {kind} ({{}}). Restore it from a copy."
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if not metadata.keys() - {"format"}:
                raise BadInput(f"{path} holds another program's tensors. Give an rltrain {kind}.")
            header = json.loads(metadata["rltrain"])
            if header["kind"] != kind:
                raise BadInput(f"{path} is a {header['kind']}. Give a {kind} file.")
            # A later format is refused before its contents can look damaged.
            refuse_later(header["format"], FORMATS[kind], path)
            arrays = {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118
        if _crc(header["tree"], arrays) != header["crc32"]:
            raise BadInput(damaged.format("its checksum does not match"))
        tree = json.loads(header["tree"] or arrays["tree"].tobytes())
        return upgrade(kind, header["format"], _unpack(tree, arrays), path)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        refuse_foreign_model(path)
        raise BadInput(damaged.format(error)) from None


def _crc(tree: str, arrays: Mapping[str, np.ndarray]) -> int:
    crc = zlib.crc32(tree.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return crc


def _pack(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Returns the value as JSON, with each tensor and large array moved to `arrays`."""
    if isinstance(value, torch.Tensor):
        arrays[name[1:]] = np.asarray(value.detach().cpu().numpy(), order="C")
        return {"tensor": name[1:]}
    if isinstance(value, np.ndarray):
        if value.nbytes <= LARGEST_INLINE:
            content = base64.b64encode(value.tobytes()).decode()
            return {"base64": content, "type": value.dtype.str, "shape": value.shape}
        name = f"array {len(arrays)}"  # The keys above it may be the user's, and may collide.
        arrays[name] = np.asarray(value, order="C")
        return {"array": name}
    if isinstance(value, Mapping):
        return {"items": [[k, _pack(v, f"{name}/{k}", arrays)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        return [_pack(item, f"{name}/{i}", arrays) for i, item in enumerate(value)]
    return value


def _unpack(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match value:
        case {"tensor": name}:
            return torch.from_numpy(arrays[name])
        case {"array": name}:
            return arrays[name].copy()
        case {"base64": content, "type": dtype, "shape": shape}:
            return np.frombuffer(base64.b64decode(content), dtype).reshape(shape).copy()
        case {"items": items}:
            return {key: _unpack(item, arrays) for key, item in items}
        case list():
            return [_unpack(item, arrays) for item in value]
    return value
