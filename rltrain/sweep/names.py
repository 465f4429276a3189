"""Names a sweep's folder, and each run's folder in it."""

import json
import os
import zlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from rltrain.runs.folder import safe_name
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path

LONGEST_NAME = 80  # A longer name of a run's folder is cut, and ends in a checksum.


class Wish(NamedTuple):
    """What one run's settings say about its folder."""

    out: str | None
    subdir: str  # This is hydra.sweep.subdir, or empty.
    varied: list[str]  # These arguments differ between the runs.


def folders(wishes: Sequence[Wish]) -> tuple[str | None, list[str]]:
    """Returns the sweep's folder, and the path of each run inside it.

    Where `out` differs from run to run, the sweep's folder is the one that holds them all.
    """
    top = wishes[0].out
    paths = [Path(wish.subdir) for wish in wishes]
    if all(wish.out for wish in wishes) and len({wish.out for wish in wishes}) > 1:
        outs = [user_path(str(wish.out)).absolute() for wish in wishes]
        top = os.path.commonpath([out.parent for out in outs])
        paths = [out.relative_to(top) / path for out, path in zip(outs, paths, strict=True)]
    are_distinct = len({str(path).lower() for path in paths}) == len(paths)
    names: dict[str, str] = {}  # The key is the name in lower case, as some disks see it.
    for wish, path in zip(wishes, paths, strict=True):
        if path.is_absolute() or any(part.startswith(".") for part in path.parts):
            raise BadInput(f"A run's folder would be {path}. Name a plain one inside the sweep's.")
        name = str(path)
        if not (path.parts and (are_distinct or wish.subdir)):
            name = _named_for(wish.varied, path, taken=names)
        if name.lower() in names:
            raise BadInput(
                f"hydra.sweep.subdir is {name} for several runs. Put each key that varies in it, "
                "as in ${algo.name}_${seed}."
            )
        names[name.lower()] = name
    return top, list(names.values())


def _named_for(varied: list[str], parent: Path, taken: Container[str]) -> str:
    """Names a run's folder for the arguments that vary, as in gamma-0.9_seed-1."""
    words = []
    for argument in varied:
        key, _, value = argument.lstrip("+").partition("=")
        sign = "-" if value.startswith("-") else ""
        words.append(f"{key.rpartition('.')[2]}-{sign}{safe_name(value.replace(',', 'x'))}")
    name = safe_name("_".join(words) or "run", longest=1000)
    if len(name) > LONGEST_NAME or str(parent / name).lower() in taken:
        name = f"{name[:LONGEST_NAME]}_{zlib.crc32(json.dumps(varied).encode()):08x}"
    return str(parent / name)
