"""Refuses YAML that is too large to handle, or that YAML would read otherwise than it looks."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rltrain.support.errors import BadInput

MOST_BYTES, MOST_VALUES, DEEPEST = 1_000_000, 20_000, 20
# Unquoted values, and what YAML 1.1 makes of them.
TRAPS = {
    r"[-+]?0+[1-7][0-7]+": "is an octal number to YAML. Drop the leading zero",
    r"[-+]?[1-9]\d*(:[0-5]?\d)+(\.\d*)?": "is a number in base 60 to YAML. Write a plain number",
    r"[-+]?\d[\d.]*(,\d+)+(\.\d*)?([eE][-+]?\d+)?": (
        "is text to YAML. Write a number as 0.5 or 10_000, and a list in [brackets]"
    ),
    r"[\u2212\u2013]\s?\d[\d._eE+-]*": "starts with a dash that is no minus sign. Type a plain -",
    r"[-+]?\d[\d._eE+-]*\s*#.*": "is text to YAML. Put a space before the #",
}


def read(file: Path) -> str:
    """The text of a file that passes the checks."""
    with file.open("rb") as stream:
        data = stream.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise BadInput(f"{file} is larger than {MOST_BYTES:,} bytes. Keep data in another file.")
    text = data.decode(yaml.reader.Reader(data).encoding or "utf-8").removeprefix("\ufeff")
    _check_size(text, file)
    return text


def _check_size(text: str, file: Path) -> None:
    """It goes through the parser's events, so that no alias is expanded and nothing recurses."""
    anchors: dict[str | None, tuple[int, int]] = {}  # each one's values, and its depth
    stack: list[list] = [[None, 0, 0]]  # likewise for the open collections, after their anchor
    for event, where in _events(text, file):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            stack.append([event.anchor, 1, 0])
            size = 0, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, depth = stack.pop()
            size = anchors[anchor] = values, depth + 1
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in stack):
                raise BadInput(f"{where}: *{event.anchor} refers to what holds it. Remove it.")
            size = anchors.get(event.anchor, (1, 0))
        else:
            size = int(isinstance(event, yaml.ScalarEvent)), 0
        top = stack[-1]
        top[1], top[2] = top[1] + size[0], max(top[2], size[1])
        if len(stack) - 1 + size[1] > DEEPEST:
            raise BadInput(f"{where}: it nests more than {DEEPEST} levels deep. Flatten it.")
        if sum(values for _, values, _ in stack) > MOST_VALUES:
            raise BadInput(
                f"{where}: it holds more than {MOST_VALUES:,} values, counting each use of an "
                "alias. Keep data in another file."
            )


def refuse_traps(text: str, file: Path) -> None:
    """For a file that someone has typed."""
    for event, where in _events(text, file):
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            for pattern, problem in TRAPS.items():
                if re.fullmatch(pattern, event.value):
                    raise BadInput(f"{where}: {event.value} {problem}, or quote it if it is text.")


def _events(text: str, file: Path) -> Iterator[tuple[Any, str]]:
    event: Any
    for event in yaml.parse(text, yaml.SafeLoader):
        yield event, f"{file}, line {event.start_mark.line + 1}"
