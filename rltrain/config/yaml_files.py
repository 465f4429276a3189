"""Refuses YAML that is too large to handle, or that YAML would read otherwise than it looks.

Settings as YAML that Hydra and this module read back alike.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from rltrain.support.errors import BadInput

HEADER = "# rltrain run settings, format "


def version(text: str) -> int | None:
    """The format that a run's config.yaml names in its first line."""
    header = re.match(rf"{HEADER}(\d+)", text)
    return int(header[1]) if header else None


def render(config: dict[str, Any]) -> str:
    return yaml.dump(escaped(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse(text: str) -> Any:
    return _map_text(yaml.load(text, _Loader), lambda s: re.sub(r"(\\*)\1\\\$\{", r"\1${", s))


def escaped(value: Any) -> Any:
    """With its text protected from Hydra's interpolation."""
    return _map_text(value, lambda s: re.sub(r"(\\*)\$\{", r"\1\1\\${", s))


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would let the later of two equal keys win."""
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(names)) < len(names):
            raise ValueError(f"it has the key {max(names, key=names.count)} twice")
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quoted if it starts like a number, so that no reader takes it for a mistyped one."""
        style = "'" if re.match(r"\W?\s?\d", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)

# Hydra reads 1e6 as a number and PyYAML as text. With this they agree, and such text is quoted.
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_.]*[eE][-+]?\d+$"), list("-+0123456789")
    )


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
