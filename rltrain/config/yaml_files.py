"""Reads and writes YAML so that it means what it looks like, and the same to Hydra and to PyYAML.

A file may come from anyone, so one that is too large to handle is refused before it is loaded.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from rltrain.support.errors import BadInput

HEADER = "# rltrain run settings, format "  # A run's config.yaml starts so.
# These limits lie far above any real config, and keep loading quick and off the recursion limit.
MOST_BYTES = 1_000_000
MOST_VALUES = 20_000
DEEPEST = 20
# Hydra reads 1e6 as a number and PyYAML as text, unless PyYAML is given this pattern.
EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
# YAML 1.1 reads -.5 and .5e3 as text, too.
LEADING_POINT = re.compile(r"[-+]?\.\d+([eE][-+]?\d+)?$")
WITH_COMMA = r"[-+]?\d[\d.]*(,\d+)+(\.\d*)?([eE][-+]?\d+)?"
# Between braces, YAML splits `delay: 0,04` into `delay: 0` and a key 04 without a value.
SPLIT_AT_COMMA = re.compile(rf"({WITH_COMMA})(?![\w.]|\s*:)")
# Text that is pasted from a page has no-break spaces, which YAML does not take for spaces.
PASTED_SPACES = re.compile(r"(?m)(?:^|(?<=[:,])) *\xa0[ \xa0]*")
TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads an unquoted value that matches one of these otherwise than its author meant.
TRAPS = {
    r"[-+]?0[0_]*[1-7]_*[0-7][0-7_]*": "is an octal number to YAML. Drop the leading zero",
    r"[-+]?([1-9][\d_]*(:[0-5]?\d)+|\d[\d_]*(:[0-5]?\d)+\.[\d_]*)": (
        "is a number in base 60 to YAML. Write a plain number"
    ),
    WITH_COMMA: (
        "is text to YAML, because of its comma. Write a number as 0.5 or 10_000, and a list in "
        "[brackets]"
    ),
    r"[\u2212\u2013]\s?\d[\d._eE+-]*": "starts with a dash, not a minus sign. Type a plain -",
    r"[-+]?\d[\d._eE+-]*\s*#.*": "is text to YAML. Put a space before the #",
}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Refuses a repeated key, where PyYAML would let the later value win."""
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(names)) < len(names):
            raise ValueError(f"it has the key {max(names, key=names.count)} twice")
        return super().construct_mapping(node, deep)


class _TolerantLoader(yaml.SafeLoader):
    def check_plain(self) -> bool:
        """Lets text start with a percent sign, as in `unit: %`."""
        return self.peek() == "%" or super().check_plain()


class _TypedLoader(_TolerantLoader):
    """Reads a file that a person has typed, in which a word is text unless it is a plain value."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        return f"{TAG}str" if tag in (f"{TAG}timestamp", f"{TAG}value") else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keeps a key such as `on` or `no` as text, and refuses a repeated key."""
        node = super().compose_mapping_node(anchor)
        names = set()
        for key, _ in node.value:
            if key.tag in (f"{TAG}bool", f"{TAG}null"):
                key.tag = f"{TAG}str"
            if str(key.value) in names:
                problem = f"found duplicate key {key.value}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            names.add(str(key.value))
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes text that starts like a number, so that no reader takes it for one."""
        style = "'" if re.match(r"\W?\s?\d", text) else None
        return self.represent_scalar(f"{TAG}str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)

for _kind in (_Loader, _TypedLoader, _Dumper):
    _kind.add_implicit_resolver(f"{TAG}float", EXPONENT, list("-+0123456789"))
for _kind in (_TypedLoader, _Dumper):
    _kind.add_implicit_resolver(f"{TAG}float", LEADING_POINT, list("-+."))


@dataclass
class _Size:
    """How many values a YAML node holds, counting each use of an alias, and how deep it nests."""

    values: int = 0
    depth: int = 0
    anchor: str | None = None


def version(text: str) -> int | None:
    """Returns the format that a run's config.yaml names in its first line."""
    header = re.match(rf"{HEADER}(\d+)", text)
    return int(header[1]) if header else None


def render(config: dict[str, Any]) -> str:
    """Writes settings as YAML that both `parse` and Hydra read back unchanged."""
    return yaml.dump(escaped(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse(text: str) -> Any:
    """Reads what `render` wrote, and so undoes `escaped`."""
    values = yaml.load(text, _Loader)
    return _map_text(values, lambda s: re.sub(r"(\\*)\1\\\$\{", r"\1${", s))


def parse_typed(text: str) -> dict[Any, Any]:
    """Reads a file that the user has written. Any ${...} is left for Hydra."""
    try:
        values = yaml.load(text, _TypedLoader)
    except (LookupError, AttributeError):  # PyYAML fails so on a tag such as `!!bool maybe`.
        raise ValueError("a value does not fit its !!tag. Remove the tag") from None
    if not isinstance(values, dict | None):
        raise ValueError("it must hold key: value lines")
    return values or {}


def with_sweeps_quoted(text: str) -> str:
    """Quotes each list of values under `hydra.sweeper.params`, such as the 0,1 of {seed: 0,1}."""
    if not re.search(r"\bparams\b", text):
        return text
    spans = set(_listed_values(yaml.compose(text, _TolerantLoader), ""))
    for start, end in sorted(spans, reverse=True):
        text = text[:start] + "'" + text[start:end].replace("'", "''") + "'" + text[end:]
    return text


def _listed_values(node: yaml.Node | None, path: str) -> Iterator[tuple[int, int]]:
    """Yields where each such list starts and ends in the text."""
    if not isinstance(node, yaml.MappingNode):
        return
    if not (path == ".params" or path.endswith(".sweeper.params")):
        for key, value in node.value:
            yield from _listed_values(value, f"{path}.{key.value}")
        return
    ends = {}
    start = None
    for key, value in node.value:
        is_plain = isinstance(value, yaml.ScalarNode) and not value.style
        if not is_plain:
            start = None
        elif value.value:
            start = value.start_mark.index
            if "," in value.value:
                ends[start] = value.end_mark.index
        elif start and node.flow_style:  # Between braces, each further value has become a key.
            ends[start] = key.end_mark.index
    yield from ends.items()


def escaped(value: Any) -> Any:
    """Returns the value with each ${ in its text protected from Hydra's interpolation."""
    return _map_text(value, lambda s: re.sub(r"(\\*)\$\{", r"\1\1\\${", s))


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def read(file: Path) -> str:
    """Returns a file's text, in an encoding that YAML allows. Raises if it is too large."""
    with file.open("rb") as stream:
        data = stream.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise BadInput(f"{file} is larger than {MOST_BYTES:,} bytes. Keep data in another file.")
    text = data.decode(yaml.reader.Reader(data).encoding or "utf-8").removeprefix("\ufeff")
    if not version(text):  # In a run's config.yaml, such a space is part of the user's text.
        text = PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    _check_size(text, file)
    return text


@lru_cache  # A command reads one config.yaml many times, and the parser is slow.
def _check_size(text: str, file: Path) -> None:
    """Goes through the parser's events, so that no alias is expanded and nothing recurses."""
    anchored: dict[str | None, _Size] = {}
    stack = [_Size()]  # The document is at the bottom, under the collections that are open.
    for event, where in _events(text, file):
        added = _Size()
        if isinstance(event, yaml.CollectionStartEvent):
            anchored.pop(event.anchor, None)
            stack.append(_Size(values=1, anchor=event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            added = stack.pop()
            added.depth += 1
            anchored[added.anchor] = added
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == holder.anchor for holder in stack):
                raise BadInput(
                    f"{where}: *{event.anchor} refers to the value that contains it. Remove the "
                    "alias."
                )
            added = anchored.get(event.anchor, _Size(values=1))
        elif isinstance(event, yaml.ScalarEvent):
            added = _Size(values=1)
        stack[-1].values += added.values
        stack[-1].depth = max(stack[-1].depth, added.depth)
        if len(stack) - 1 + added.depth > DEEPEST:
            raise BadInput(f"{where}: it nests more than {DEEPEST} levels deep. Flatten it.")
        if sum(holder.values for holder in stack) > MOST_VALUES:
            raise BadInput(
                f"{where}: it holds more than {MOST_VALUES:,} values, counting each use of an "
                "alias. Keep data in another file."
            )


@lru_cache
def refuse_traps(text: str, file: Path) -> None:
    """Raises for a typed value that YAML would read otherwise than it looks."""
    in_braces = [False]  # This has an entry for each collection that is open.
    for event, where in _events(text, file):
        if isinstance(event, yaml.CollectionStartEvent):
            in_braces.append(isinstance(event, yaml.MappingStartEvent) and bool(event.flow_style))
        elif isinstance(event, yaml.CollectionEndEvent):
            in_braces.pop()
        elif isinstance(event, yaml.ScalarEvent) and not event.style:
            split = SPLIT_AT_COMMA.match(text, event.start_mark.index)  # type: ignore[union-attr]
            value = split[1] if split and in_braces[-1] else event.value
            for pattern, problem in TRAPS.items():
                if re.fullmatch(pattern, value):
                    raise BadInput(f"{where}: {value} {problem}, or quote it if it is text.")


def _events(text: str, file: Path) -> Iterator[tuple[Any, str]]:
    event: Any
    for event in yaml.parse(text, _TypedLoader):
        yield event, f"{file}, line {event.start_mark.line + 1}"
