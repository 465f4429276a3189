"""Reads and writes scores.json: the returns that `rltrain eval SWEEP` got from a final policy."""

import hashlib
import json

from rltrain.config.stored import refuse_later
from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.support.files import write_text

FORMAT = 1


def write(folder: RunFolder, first_seed: int, returns: list[float]) -> None:
    content = {"policy": _checksum(folder), "first_seed": first_seed, "returns": returns}
    write_text(folder.scores, json.dumps({"format": FORMAT} | content) + "\n")


def read(folder: RunFolder) -> list[float]:
    """Returns the episodes' returns, or none if the run has gone on since they were played."""
    if not (folder.scores.exists() and folder.policy("latest").exists()):
        return []
    try:
        content = json.loads(folder.scores.read_bytes())
        refuse_later(content["format"], FORMAT, folder.scores)
        if content["policy"] != _checksum(folder):
            return []
        return [float(total) for total in content["returns"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{folder.scores} is damaged ({error!r}). Delete it.") from None


def _checksum(folder: RunFolder) -> str:
    return hashlib.sha256(folder.policy("latest").read_bytes()).hexdigest()
